"""Hashes of the user's code that a run uses: its environment's, and its agent's.

The modules are those that the config names, and whatever they import, directly or not. Imports are
read from the source, so one inside a function counts before it has run.
"""

import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path
from types import CodeType
from typing import Any, TypeAlias

import gymnasium

from jaxrl.config import Config
from jaxrl.envs.task import Task
from jaxrl.process.machine import process_start
from jaxrl.runs.durable import checksum
from jaxrl.runs.loaded_code import Reach, departures, is_importable, nested
from jaxrl.runs.source_files import Source, digest_of, read_source, users_file
from jaxrl.user_code import names
from jaxrl.version import VERSION

# By module, and then by the way in which it was hashed. Only hashes of one way can be compared.
Hashes: TypeAlias = dict[str, dict[str, str]]

LARGEST_FILE = 10**8  # bytes, of one that an option names
CLOCK_SKEW = 2  # seconds
_AS_LOADED = "python{}.{}".format(*sys.version_info)
_MATHEMATICS = "jaxrl.agents.", "jaxrl.networks.", "jaxrl.maths."  # which a checkout's owner edits

# A loaded module's file may be edited later, so its first reading stands until it is reloaded.
_first_read: dict[Path, tuple[object, Source, set[CodeType] | None]] = {}


@dataclass(frozen=True)
class Code:
    """The user's code at one start of a run."""

    environment: Hashes = field(default_factory=dict)
    agent: Hashes = field(default_factory=dict)

    def edits_since(self, earlier: "Code") -> list[str]:
        """Names the modules that differ."""
        pairs = (earlier.environment, self.environment), (earlier.agent, self.agent)
        return sorted({name for before, now in pairs for name in _edited(before, now)})


def _edited(before: Hashes, now: Hashes) -> Iterator[str]:
    """A script has two hashes, so an edit to the part that only drives the run does not count."""
    for name in before.keys() & now.keys():
        ways = before[name].keys() & now[name].keys()
        if ways and all(before[name][way] != now[name][way] for way in ways):
            yield name


def code_of(config: Config[Any], like: Code | None = None) -> Code:
    """Hashes the code of a resolved config, as this process would run it.

    A module that was the running script in `like` is hashed as a script again.
    """
    networks = (x for x in _texts(asdict(config.agent)) if ":" in x)
    agent = _hashes([type(config.agent), *networks], like.agent if like else {})
    return Code(environment_code(config, like), agent)


def environment_code(task: Task, like: Code | None = None) -> Hashes:
    """Hashes the code of a task's environment and wrapper, and the files that its options name."""
    roots = [name for name in (task.env, task.wrapper) if name and ":" in name]
    ids = [task.env] if task.backend == "gymnasium" else []
    hashes = _hashes([*roots, *_entry_points(ids)], like.environment if like else {})
    for spec in _specs(ids):
        if ":" in task.env or not str(spec.entry_point).startswith("gymnasium."):
            given = Reach(spec.kwargs, spec.max_episode_steps)
            hashes[f"the registration of {spec.id}"] = {_AS_LOADED: given.digest}
    for key, value in (task.options | task.parameters).items():
        with suppress(OSError, TypeError, ValueError, RuntimeError):  # most values are no path
            if (path := Path(value).expanduser()).is_file() and path.stat().st_size < LARGEST_FILE:
                hashes[f"the file of the option {key}"] = {"file": f"{checksum(path):08x}"}
    return hashes


def files_of(code: Code) -> dict[Path, str]:
    """The files of the modules in `code`, each with its digest as it now is."""
    files = (users_file(name) for name in code.environment | code.agent if ":" not in name)
    return {file: read_source(file).digest for file in files if file}


def edited_files(files: dict[Path, str]) -> list[Path]:
    """Those of `files_of` that say something else by now."""
    return [x for x, digest in files.items() if x.exists() and read_source(x).digest != digest]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (text for x in value.values() for text in _texts(x))
    elif isinstance(value, str):
        yield value


def _specs(ids: Iterable[str]) -> list[Any]:
    return [*filter(None, (gymnasium.registry.get(x.rpartition(":")[2]) for x in ids))]


def _entry_points(ids: Iterable[str]) -> list[Any]:
    return [x for spec in _specs(ids) for x in (spec.entry_point, spec.vector_entry_point) if x]


def _hashes(roots: list[Any], like: Hashes) -> Hashes:
    """`roots` are functions, classes, and their names as module:name."""
    hashes, modules, scripts = Hashes(), set[str](), dict[str, list[Any]]()
    main, file = names.name_of_main(), users_file("__main__")
    for root in roots:
        code = names.loaded(root) if isinstance(root, str) else root
        home = getattr(code, "__module__", "")
        if (file and home == "__main__") or _AS_LOADED in like.get(home, ()):
            scripts.setdefault(home, []).append(code)
        elif code is None or is_importable(code):
            modules |= {home, root.partition(":")[0] if isinstance(root, str) else home}
        else:
            reach = Reach(code)
            name = root if isinstance(root, str) else _name_of(code)
            hashes[name], modules = {_AS_LOADED: reach.digest}, modules | reach.modules
    reaches = {home: Reach(*own, script=home) for home, own in scripts.items()}
    modules = modules.union(*(reach.modules for reach in reaches.values()))
    hashes |= _with_imports(modules - {"__main__", main * ("__main__" in scripts)} | {*scripts})
    for home, reach in reaches.items():
        own = hashes.pop(home, {}) | ({_AS_LOADED: reach.digest} if reach.is_whole else {})
        hashes[main if home == "__main__" else home] = own
    return dict(sorted(hashes.items()))


def _name_of(code: Any) -> str:
    code = getattr(code, "func", code)  # of a partial
    return f"{code.__module__}:{getattr(code, '__qualname__', type(code).__qualname__)}"


def _with_imports(modules: set[str]) -> Hashes:
    hashes, seen, waiting = Hashes(), set[str](), list(modules)
    while waiting:
        # Importing a module runs each package above it.
        for name in {*accumulate(waiting.pop().split("."), "{}.{}".format)} - seen:
            seen.add(name)
            is_ours = name.partition(".")[0] == "jaxrl"
            if (is_ours and not name.startswith(_MATHEMATICS)) or not (file := users_file(name)):
                continue
            source, digest = _as_loaded(name, file)
            hashes[name] = {f"jaxrl {VERSION}" if is_ours else "file": digest}
            waiting += _imported_by(name, file, source)
    return hashes


def _imported_by(name: str, file: Path, source: Source) -> Iterator[str]:
    name = names.name_of_main() if name == "__main__" else name
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    for imported in source.imports:
        with suppress(ImportError):  # a relative import that leads nowhere
            yield importlib.util.resolve_name(imported.removesuffix("*"), package)
    for entry in _entry_points(source.environments):
        yield (
            entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")
        )
    if source.imports_by_name and not name.startswith("jaxrl."):  # then any may be meant
        yield from (x for x in [*sys.modules] if not x.startswith(("__m", "jaxrl.")))


def _as_loaded(name: str, file: Path) -> tuple[Source, str]:
    """A module's source, and a hash of the code that runs if it is used."""
    if not (module := sys.modules.get(name)):
        return (source := read_source(file)), source.digest
    loading = module.__spec__ or module
    if file not in _first_read or _first_read[file][0] is not loading:
        compiled = None
        if file.suffix == ".py" and file.stat().st_ctime > process_start() - CLOCK_SKEW:
            with suppress(SyntaxError, ValueError):  # it may have changed since it was imported
                compiled = {*nested(compile(file.read_bytes(), file, "exec", dont_inherit=True))}
        _first_read[file] = loading, read_source(file), compiled
    _, source, compiled = _first_read[file]
    others = departures(module, source, compiled)
    return source, digest_of((source.digest, others)) if others else source.digest
