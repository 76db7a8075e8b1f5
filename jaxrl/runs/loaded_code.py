"""Hashes code as this process holds it: a notebook has no file, and a file may have moved on."""

import dis
import inspect
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from gymnasium import Space

from jaxrl.runs.source_files import Source, digest_of, users_file

MOST_VALUES, MOST_BYTES = 50_000, 50_000_000  # that are hashed in all, and of one array
_PLAIN = str | bytes | int | float | complex | range | np.generic | PurePath | Enum | None
_CHANGING = {"append", "extend", "add", "update", "setdefault", "pop", "popleft", "clear"}
_FLAX_BOOKKEEPING = "flax.linen.module", "flax.ids"
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def is_importable(code: Any, script: str = "__main__") -> bool:
    """Whether a function or class is at the top level of a module other than the script."""
    name, module = getattr(code, "__qualname__", "<>"), getattr(code, "__module__", None)
    return "<" not in name and module != script and not inspect.ismethod(code)


class Reach:
    """All that functions and classes do and read, up to the modules that they use.

    It leaves out the counters, logs and caches that this code changes as it runs.
    """

    def __init__(self, *roots: Any, script: str = "__main__") -> None:
        self.modules: set[str] = set()
        self.is_whole = True  # nothing was left out, so an equal digest means equal code
        self._script, self._changed = script, set[object]()  # objects by id, and names
        self._walk(roots)  # to find what is changed
        self.digest = digest_of(self._walk(roots))

    def _walk(self, roots: tuple[Any, ...]) -> list[object]:
        found, waiting, places = list[object](), [*roots], dict[int, int]()
        for value in waiting:
            if len(found) == MOST_VALUES:
                self.is_whole = False
                break
            if isinstance(value, _PLAIN):
                found.append(value)
            elif id(value) in places:
                found.append([places[id(value)]])
            else:
                if not isinstance(value, tuple):  # whether two of those are one object is chance
                    places[id(value)] = len(places)
                parts = list(self._parts(value))
                found.append((len(parts),))
                waiting += parts
        return found

    def _parts(self, value: Any) -> Any:
        if inspect.ismodule(value):
            self.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, type):
            return self._of_class(value)
        if inspect.isfunction(value):
            return self._of_function(value)
        if id(value) in self._changed:
            return self._left_out()
        if isinstance(value, np.ndarray | jax.Array):
            return self._of_array(value)
        if isinstance(value, list | tuple | Mapping):
            return value.items() if isinstance(value, Mapping) else value
        if isinstance(value, set | frozenset) and all(isinstance(x, _PLAIN) for x in value):
            return sorted(map(repr, value))
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if inspect.ismethod(value):
            return value.__func__, value.__self__
        if isinstance(value, property | cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        kind = type(value)
        if kind.__module__ in _FLAX_BOOKKEEPING:
            return ()
        is_data = isinstance(value, SimpleNamespace | Namespace) or is_dataclass(value)
        if is_data or self._is_users(kind.__module__):
            slots = (x for base in kind.__mro__ for x in vars(base).get("__slots__", ()))
            own = {name: getattr(value, name, None) for name in slots if name[:2] != "__"}
            return kind, own | getattr(value, "__dict__", {})
        if callable(value) and hasattr(value, "__wrapped__"):  # under jit, or a cache
            return [value.__wrapped__]
        if isinstance(value, Space | np.dtype) or inspect.isroutine(value) or kind is np.ufunc:
            return [str(getattr(value, "__name__", value))]
        return kind, *self._left_out()  # a library's object may be a log or a generator

    def _of_array(self, value: Any) -> Any:
        with suppress(TypeError, ValueError, RuntimeError):  # a key, or an array that is used up
            if value.nbytes <= MOST_BYTES and value.dtype != object:
                return value.shape, zlib.crc32(np.asarray(value).tobytes())
        return value.shape, *self._left_out()

    def _of_class(self, kind: type) -> Any:
        if is_importable(kind, self._script) or not self._is_users(kind.__module__):
            self.modules.add(kind.__module__)
            return kind.__module__, kind.__qualname__
        own = {
            name: self._left_out() if name in self._changed else x
            for name, x in vars(kind).items()
            if inspect.isfunction(x)
            or not (name.startswith(("__", "_abc")) or inspect.ismemberdescriptor(x))
        }
        return kind.__name__, kind.__bases__, own

    def _of_function(self, function: Any) -> Any:
        code, module = function.__code__, str(function.__globals__.get("__name__"))
        if module != self._script and "<" not in code.co_qualname:
            self.modules.add(module)
            return module, code.co_qualname
        reads = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not yet set
                reads[name] = cell.cell_contents
        if not self._is_users(module):  # a library's wrapper, or its closure, such as a schedule
            wrapped = getattr(function, "__wrapped__", None)
            return [wrapped] if wrapped else (code.co_qualname, function.__defaults__, reads)
        steps = [step for inner in nested(code) for step in dis.get_instructions(inner)]
        self.modules |= {x.argval for x in steps if x.opname == "IMPORT_NAME"}
        named = (x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        reads |= {
            name: function.__globals__[name] for name in named if name in function.__globals__
        }
        self._note_changes(steps, reads)
        reads = {k: self._left_out() if k in self._changed else reads[k] for k in sorted(reads)}
        return instructions(code), function.__defaults__, function.__kwdefaults__, reads

    def _note_changes(self, steps: list[dis.Instruction], reads: dict[str, Any]) -> None:
        """A step that changes `a[i]` or `a.b` begins at the place in the source where `a` does."""
        loads = {_place(x): x for x in reversed(steps) if x.opname.startswith("LOAD")}
        for step in steps:
            stores = step.opname in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR")
            calls = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _CHANGING
            if step.opname == "STORE_GLOBAL":
                self._changed.add(step.argval)
            elif (stores or calls) and (base := loads.get(_place(step))):
                owner = reads.get(base.argval) if isinstance(base.argval, str) else None
                if step.opname == "STORE_ATTR" and (
                    isinstance(owner, type) or base.argval in ("cls", "type")
                ):
                    self._changed.add(step.argval)
                elif owner is not None and (stores or isinstance(owner, list | dict | set | deque)):
                    self._changed.add(id(owner))

    def _left_out(self) -> tuple[()]:
        self.is_whole = False
        return ()

    def _is_users(self, module: str) -> bool:
        return module == self._script or bool(users_file(module))


def _place(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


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
