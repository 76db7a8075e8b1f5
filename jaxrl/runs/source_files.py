"""Finds a user's modules without importing them, and hashes them without comments or layout."""

import ast
import hashlib
import importlib.util
import re
import sys
import sysconfig
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from jaxrl.machine import cache_folder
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
    shape, imports, texts, called, bound = list[object](), [], [], set(), Counter[str]()
    for node in (nodes := list[ast.AST]([tree])):
        if isinstance(node, _HAVE_DOCSTRINGS) and ast.get_docstring(node, clean=False) is not None:
            del node.body[0]
        nodes += ast.iter_child_nodes(node)
        # Empty fields are left out, since each version of Python adds some.
        fields = [(name, _outline(x)) for name, x in ast.iter_fields(node) if x not in (None, [])]
        shape.append((type(node).__name__, fields))
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = "." * node.level + (f"{node.module}." if node.module else "")
            imports += [parent + alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts.append(node.value)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound[node.id] += 1
        elif isinstance(node, ast.Call):
            called.add(name := getattr(node.func, "attr", getattr(node.func, "id", None)))
            first = getattr(node.args[0], "value", None) if node.args else None
            imports += [first] if name in _IMPORTS_BY_NAME and isinstance(first, str) else []
    constants = {}
    for statement in tree.body:
        if isinstance(statement, ast.Assign) and isinstance(own := statement.targets[0], ast.Name):
            with suppress(ValueError, TypeError):
                value = ast.literal_eval(statement.value)
                if bound[own.id] == 1 and isinstance(value, int | float | str):
                    constants[own.id] = repr(value)
    environments = tuple(filter(_ENVIRONMENT_ID.fullmatch, texts))
    by_name = bool(called & _IMPORTS_BY_NAME)
    return Source(digest_of(shape), tuple(imports), environments, by_name, constants)


def _outline(value: object) -> object:
    """A field of a node, without the nodes in it, which the walk reaches by itself."""
    if isinstance(value, list):
        return [*map(_outline, value)]
    return () if isinstance(value, ast.AST) else value
