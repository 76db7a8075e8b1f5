"""Hashes code as this process holds it: a notebook has no file, and a file may have moved on."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from types import CodeType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxrl.runs.source_files import Source, digest_of, users_file

_COLLECTING = {"append", "extend", "add"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def is_importable(code: Any) -> bool:
    """Whether a function or class is at the top level of a module other than the running script."""
    name, module = getattr(code, "__qualname__", "<>"), getattr(code, "__module__", None)
    return "<" not in name and module != "__main__" and not inspect.ismethod(code)


class Reach:
    """All that functions and classes do and read, up to the modules that they use."""

    def __init__(self, *roots: Any) -> None:
        self.modules: set[str] = set()
        self._seen: dict[int, Any] = {}
        self.digest = digest_of(self._content(roots))

    def _content(self, value: Any) -> Any:
        if isinstance(value, str | bytes | int | float | complex | range | np.generic | None):
            return value
        if isinstance(value, np.ndarray | jax.Array):
            with suppress(TypeError, RuntimeError):  # a random key, or an array that is used up
                return value.shape, digest_of(np.asarray(value).tobytes())
        if inspect.ismodule(value):
            self.modules.add(value.__name__)
            return value.__name__
        if isinstance(value, tuple):
            return [*map(self._content, value)]
        if id(value) in self._seen:
            return getattr(value, "__qualname__", None)
        self._seen[id(value)] = value
        if isinstance(value, set | frozenset):
            return sorted(repr(self._content(x)) for x in value)
        return [self._content(part) for part in self._parts(value)]

    def _parts(self, value: Any) -> Any:
        if isinstance(value, list | dict):
            return [*(value.items() if isinstance(value, dict) else value)]
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if inspect.ismethod(value):
            return value.__func__, value.__self__
        if isinstance(value, property | cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if not isinstance(value, type) and callable(value) and hasattr(value, "__wrapped__"):
            return [value.__wrapped__]  # under jit, Flax's wrappers or any decorator
        if isinstance(value, classmethod):
            return [value.__func__]
        if isinstance(value, type) or inspect.isfunction(value):
            return self._definition(value)
        # A library's object may be a log or a generator, which running changes.
        is_data = _is_users(type(value)) or hasattr(value, "__dataclass_fields__")
        is_space = type(value).__module__.startswith("gymnasium.spaces")
        return type(value), getattr(value, "__dict__", None) if is_data else is_space and str(value)

    def _definition(self, value: Any) -> Any:
        if is_importable(value) or not _is_users(value):
            self.modules.add(str(value.__module__))
            return value.__module__, value.__qualname__
        if isinstance(value, type):
            own = {k: x for k, x in vars(value).items() if k[:2] != "__" or inspect.isfunction(x)}
            return value.__name__, value.__bases__, own
        code, reads = value.__code__, {}
        steps = [step for inner in nested(code) for step in dis.get_instructions(inner)]
        self.modules |= {x.argval for x in steps if x.opname == "IMPORT_NAME"}
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not yet set
                reads[name] = cell.cell_contents
        named = (x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        reads |= {name: value.__globals__[name] for name in named if name in value.__globals__}
        # Counters and logs that the code keeps itself are no part of it.
        for step, following in zip(steps, steps[1:], strict=False):  # noqa: RUF007
            collects = isinstance(following.argval, str) and following.argval in _COLLECTING
            if step.opname == "STORE_GLOBAL" or (collects and isinstance(step.argval, str)):
                reads.pop(step.argval, None)
        return instructions(code), value.__defaults__, value.__kwdefaults__, sorted(reads.items())


def _is_users(code: Any) -> bool:
    return code.__module__ == "__main__" or bool(users_file(str(code.__module__)))


def nested(code: CodeType) -> Iterator[CodeType]:
    """A code object, and those of the functions and classes within it."""
    yield code
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from nested(constant)


def instructions(code: CodeType) -> str:
    """A hash of what a function does, whatever its lines and its docstring."""
    steps = [x for x in dis.get_instructions(code) if x.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> object:
        if step.opcode in _JUMPS:
            return int(np.searchsorted(offsets, step.argval))
        if step.opcode not in dis.hasconst:
            return step.argval
        value = code.co_consts[step.arg or 0]
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return instructions(value) if inspect.iscode(value) else value

    return digest_of([(step.opname, argument(step)) for step in steps])


def departures(module: ModuleType, source: Source, compiled: set[CodeType] | None) -> list[object]:
    """A loaded module's constants that are not as in its file, and functions not in `compiled`."""
    own = vars(module)
    constants = {k: x for k in source.constants if isinstance(x := own.get(k), int | float | str)}
    found: list[object] = [x for x in constants.items() if repr(x[1]) != source.constants[x[0]]]
    if compiled is None:
        return found
    classes = (x for x in own.values() if isinstance(x, type) and x.__module__ == module.__name__)
    members = [*own.values(), *(x for kind in classes for x in vars(kind).values())]
    functions = (x for x in members if isinstance(x, staticmethod) or inspect.isfunction(x))
    codes = (getattr(inspect.unwrap(x), "__code__", None) for x in functions)
    moved = {x for x in codes if x and x.co_filename == module.__file__} - compiled
    return [*found, *sorted(moved and {*map(instructions, moved)} - {*map(instructions, compiled)})]
