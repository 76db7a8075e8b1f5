"""Finds a user's modules without importing them, and hashes them without comments or layout."""

import ast
import hashlib
import importlib.util
import re
import sys
import sysconfig
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from jaxrl.process.machine import cache_folder
from jaxrl.runs.files import write_atomically

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_IMPORTS_BY_NAME = {"import_module", "__import__", "resolve_name", "spec_from_file_location"}
_ENVIRONMENT_ID = re.compile(r"\S+-v\d+")
_HAVE_DOCSTRINGS = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef


@dataclass(frozen=True)
class Source:
    """What a module's file says."""

    digest: str
    imports: tuple[str, ...] = ()  # anywhere in it. Relative ones begin with their dots
    environments: tuple[str, ...] = ()  # texts that may be Gymnasium's ids
    imports_by_name: bool = False  # so `imports` is not all
    constants: dict[str, str] = field(default_factory=dict)  # the repr of each that is set once


def digest_of(value: object) -> str:
    """A short hash of a value's repr."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def users_file(module: str) -> Path | None:
    """The file of a module, unless it is Python's, an installed package's or not to be found."""
    file, _ = _locate(module)
    return Path(file) if file and not _is_installed(file) and Path(file).is_file() else None


def _is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or bool(re.search("/(site|dist)-packages/", path))


def _locate(name: str) -> tuple[str | None, list[str]]:
    """A module's file and, for a package, its folders."""
    if loaded := sys.modules.get(name):
        own = getattr(loaded, "__dict__", {})  # a lazy module answers any attribute
        return own.get("__file__"), list(own.get("__path__", ()))
    parent, _, last = name.rpartition(".")
    if not parent:
        if last and (spec := importlib.util.find_spec(name)):
            origin = spec.origin if spec.has_location else None
            return origin, list(spec.submodule_search_locations or ())
        return None, []
    # `find_spec` would import the parent.
    places = [Path(folder, last) for folder in _locate(parent)[1] if not _is_installed(folder)]
    files = (x for place in places for x in (place / "__init__.py", place.with_suffix(".py")))
    return next((str(x) for x in files if x.is_file()), None), [*map(str, places)]


def read_source(path: Path) -> Source:
    """Reads a file as it now is. Parsing is slow, so each content's result is kept in the cache."""
    content = path.read_bytes()
    name = hashlib.sha256(content).hexdigest()[:32]
    if path.suffix != ".py":
        return Source(name[:16])
    kept = cache_folder() / "sources" / f"{name}.json"
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(kept.read_bytes(), type=Source)
    try:
        source = _parsed(ast.parse(content))
    except (SyntaxError, ValueError):  # it is half written
        return Source(name[:16])
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(kept, msgspec.json.encode(source), durable=False)
    return source


def _parsed(tree: ast.Module) -> Source:
    shape, by_kind = _outline(tree)
    imports = [alias.name for node in by_kind[ast.Import] for alias in node.names]
    for node in by_kind[ast.ImportFrom]:
        parent = "." * node.level + (f"{node.module}." if node.module else "")
        imports += [parent + alias.name for alias in node.names]
    calls = [
        node
        for node in by_kind[ast.Call]
        if getattr(node.func, "attr", getattr(node.func, "id", None)) in _IMPORTS_BY_NAME
    ]
    firsts = (getattr(first, "value", None) for call in calls for first in call.args[:1])
    imports += [x for x in firsts if isinstance(x, str)]
    texts = (x.value for x in by_kind[ast.Constant] if isinstance(x.value, str))
    bound = Counter(x.id for x in by_kind[ast.Name] if isinstance(x.ctx, ast.Store))
    constants = {}
    for statement in tree.body:
        if isinstance(statement, ast.Assign) and isinstance(own := statement.targets[0], ast.Name):
            with suppress(ValueError, TypeError):
                value = ast.literal_eval(statement.value)
                if bound[own.id] == 1 and isinstance(value, int | float | str):
                    constants[own.id] = repr(value)
    environments = tuple(filter(_ENVIRONMENT_ID.fullmatch, texts))
    return Source(digest_of(shape), tuple(imports), environments, bool(calls), constants)


def _outline(tree: ast.Module) -> tuple[list[object], dict[type, list[Any]]]:
    """A tree without docstrings as a flat list, and its nodes by their kind.

    Empty fields are left out, since each version of Python adds some.
    """
    shape, by_kind, waiting = list[object](), defaultdict(list), list[Any]([tree])
    for node in waiting:
        if not isinstance(node, ast.AST):  # a name or a constant's value
            shape.append(node)
            continue
        if isinstance(node, _HAVE_DOCSTRINGS) and ast.get_docstring(node, clean=False) is not None:
            del node.body[0]
        by_kind[kind := type(node)].append(node)
        shape.append(kind.__name__)
        for name in node._fields:
            if name == "ctx" or (value := getattr(node, name, None)) is None or value == []:
                continue
            if isinstance(value, list):
                waiting += value
                shape += name, len(value)
            else:
                waiting.append(value)
                shape.append(name)
    return shape, by_kind
