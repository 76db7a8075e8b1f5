"""A user's functions and classes as module:name, which is how a run folder holds them."""

import importlib
import inspect
import pickle
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from typing import Any

from jaxrl.errors import InputError, require
from jaxrl.process.jax_settings import users_settings
from jaxrl.user_code.imports import allow_current_folder

ANONYMOUS = "<anonymous>:"

given: dict[str, Callable[..., Any]] = {}  # what this process has named, so that it needs no import


def name_of(code: Any) -> Any:
    """The name under which `resolve` finds a function or class. Anything else is returned as is.

    A lambda, a partial or a local function gets a fingerprint, which only a process that is given
    the same one can resolve.
    """
    if not callable(code):
        return code
    module, name = getattr(code, "__module__", ""), getattr(code, "__qualname__", "<>")
    if "<" in name or inspect.ismethod(code):
        # What it reads may have changed since it was first named.
        known = next((key for key, x in given.items() if x is code), None)
        full = known or f"{ANONYMOUS}{zlib.crc32(repr(_content(code)).encode()):08x}"
    else:
        full = f"{name_of_main() if module == '__main__' else module}:{name}"
    given[full] = code
    return full


def resolve(name: str, what: str) -> Any:
    """Imports module:name, which the user has typed or trusted. `what` says what it is for."""
    if name in given:
        return loaded(name)
    require(
        not name.startswith(ANONYMOUS),
        f"The {what} was a lambda, a partial or a local function or class, which no other process "
        "can import. From Python, give the same one again. One at the top level of a module "
        "needs no such care.",
    )
    module, _, attribute = name.partition(":")
    if module not in sys.modules:
        allow_current_folder()
    try:  # importing the running script would run it again
        with users_settings():
            found = importlib.import_module("__main__" if module == name_of_main() else module)
        return attrgetter(attribute)(found)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot import the {what} {name}: {error}. Its module must be installed, in the "
            "current folder or on PYTHONPATH, and define it at its top level."
        ) from error


def loaded(name: str) -> Any:
    """Returns what module:name stands for, or None if that would need an import."""
    module, _, attribute = name.partition(":")
    found, known = None, given.get(name)
    with suppress(KeyError, AttributeError):
        found = attrgetter(attribute)(
            sys.modules["__main__" if module == name_of_main() else module]
        )
    # A cell that ran again, or a reload, has put a newer one in the given one's place.
    is_newer = type(found) is type(known) and getattr(found, "__qualname__", None) == attribute
    return found if known is None or is_newer else known


def _content(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Returns what to hash of a value or a function, leaving out line numbers and addresses."""
    if id(value) in within or inspect.ismodule(value):
        return getattr(value, "__name__", None)
    parts: Any
    if isinstance(value, list | tuple | dict):
        parts = list(value.items() if isinstance(value, dict) else value)
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif inspect.ismethod(value):
        parts = value.__func__, value.__self__
    elif inspect.iscode(value):
        parts = value.co_code, value.co_consts, value.co_names
    elif inspect.isfunction(value) and "<" in value.__qualname__:
        reads = inspect.getclosurevars(value)
        named = sorted({**reads.globals, **reads.nonlocals}.items())
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, named
    else:
        with suppress(Exception):  # these bytes are only hashed. A module's classes go by name
            return pickle.dumps(value)
        own = value if isinstance(value, type) else type(value)
        attributes = getattr(value, "__dict__", {}).items()
        parts = (
            own.__qualname__,
            [x for x in attributes if not x[0].startswith("__") or callable(x[1])],
        )
    return [_content(part, (*within, id(value))) for part in parts]


def name_of_main() -> str:
    """Returns the importable module name of the running script.

    It is the same for `python ideas/mine.py` in a package as for `python -m ideas.mine`.
    """
    main = sys.modules["__main__"]
    if main.__spec__:
        return main.__spec__.name
    if not hasattr(main, "__file__"):  # a notebook
        return "__main__"
    script = Path(str(main.__file__)).absolute()
    packages = takewhile(lambda folder: (folder / "__init__.py").exists(), script.parents)
    return ".".join(reversed([script.stem, *(folder.name for folder in packages)]))
