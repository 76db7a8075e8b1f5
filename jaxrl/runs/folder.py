"""A run folder's config.json, and the claim on the folder."""

import fnmatch
import os
import platform
import subprocess
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from jaxrl.config import ReplayPlace
from jaxrl.errors import require
from jaxrl.runs.code import Code
from jaxrl.runs.files import as_json, read_versioned, write_atomically
from jaxrl.runs.locks import sole_use
from jaxrl.runs.migrations import upgrade_manifest
from jaxrl.version import VERSION

FORMAT_VERSION = 2
RESULT_VERSION = 1  # of what an evaluation writes
CONFIG_FILE = "config.json"
STAGE = ".fresh"  # where a run begins that is to replace the folder's
_PACKAGES = ["jax", "flax", "optax", "envpool", "gymnasium", "orbax-checkpoint", "numpy"]


@dataclass(frozen=True)
class Defaults:
    """The experiment's defaults that a run's command line was applied to."""

    name: str | None  # of the experiment, its preset and its algorithm; None if it is unknown
    config: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Start:
    """One start of a process in a run folder."""

    step: int = 0  # from which it trained
    total_steps: int | None = None
    device: str
    versions: dict[str, str]
    git_commit: str | None
    code: Code | None = None  # None if the release kept no hashes
    together: int = 1  # runs in its program
    group: str | None = None  # is the same for those


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of config.json."""

    format_version: int = FORMAT_VERSION
    agent: str
    config: dict[str, Any]
    defaults: Defaults | None = None  # None: a program gave the whole config
    spec: dict[str, Any]
    device: str
    cpu_kernel: bool = False  # whether the latest start computed with it
    replay_on: ReplayPlace = "host"  # where that start kept any replay
    versions: dict[str, str]
    git_commit: str | None
    chosen: dict[str, float | str] = field(default_factory=dict)  # for the agent's "auto" settings
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints of files that it reads
    interface: dict[str, str] | None = None  # the environment's own spaces, in words
    reference_scores: tuple[float, float] | None = None  # a data set's random and expert returns
    starts: tuple[Start, ...] = ()


def find_files(path: Path, *patterns: str) -> list[Path]:
    """The files under `path` whose names match a pattern. Runs' checkpoints are not searched."""
    found = []
    for place, folders, files in os.walk(path):
        if CONFIG_FILE in files and "checkpoints" in folders:  # which hold nearly all the files
            folders.remove("checkpoints")
        found += [Path(place, name) for x in patterns for name in fnmatch.filter(files, x)]
    return sorted(found)


def find_runs(path: Path) -> list[Path]:
    """The run folders at or under `path`."""
    found = [x.parent for x in find_files(path, "episodes.csv") if x.parent.name != STAGE]
    if not (runs := [run for run in found if (run / CONFIG_FILE).is_file()]):
        read_manifest(path)
    return runs or [path]


def read_manifest(run_dir: Path) -> Manifest:
    """Reads a run's config.json, and converts an earlier format to the current one."""
    path = run_dir / CONFIG_FILE
    require(
        path.is_file(),
        f"{run_dir} is not a run folder: it has no {CONFIG_FILE}. "
        "Runs are at runs/<experiment>/<env>/seed<N> by default.",
    )
    manifest = read_versioned(path, Manifest, FORMAT_VERSION)
    if manifest.starts and manifest.format_version == FORMAT_VERSION:
        return manifest
    return msgspec.convert(upgrade_manifest(msgspec.to_builtins(manifest)), Manifest)


def write_manifest(run_dir: Path, manifest: Manifest) -> None:
    """Writes a run's config.json atomically."""
    write_atomically(run_dir / CONFIG_FILE, as_json(manifest))


def claim(run_dir: Path) -> AbstractContextManager[None]:
    """Creates the run folder if needed, and locks it so that no other process trains there."""
    return sole_use(run_dir, "--run-dir", _require_run_or_empty)


def _require_run_or_empty(run_dir: Path) -> None:
    if (run_dir / CONFIG_FILE).exists():
        read_manifest(run_dir)  # another program's config.json is never overwritten
    else:
        require(
            not any(run_dir.glob("[!.]*")),
            f"{run_dir} holds files but no {CONFIG_FILE}. Choose a new or empty --run-dir.",
        )


@cache
def package_versions() -> dict[str, str]:
    """Returns the installed versions of Python, jaxrl and its main dependencies."""
    installed = {
        name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)
    }
    return {"python": platform.python_version(), "jaxrl": VERSION} | installed


def git_commit() -> str | None:
    """The commit checked out in the current folder, if there is one."""
    if Path(CONFIG_FILE).exists() and Path("checkpoints").is_dir():
        return None  # git runs programs that a repository names, and this may be a stranger's run
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
