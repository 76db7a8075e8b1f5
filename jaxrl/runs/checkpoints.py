"""Checkpoints: `checkpoints/<step>/` holds record.json and the Orbax items policy and learner.

An item is a flat mapping from a leaf's path to a host array, so it opens on any device, and
does not depend on the classes that a library builds its state from.
"""

import logging
import os
import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeAlias

import jax
import msgspec
import numpy as np

from jaxrl.core import PyTree, State
from jaxrl.errors import InputError, RunError, require
from jaxrl.runs.folder import as_json, damaged

CheckpointName: TypeAlias = int | Literal["latest", "best"]

CHECKSUMS = "checksums.json"
RESUMABLE = 2  # this many of the latest keep the learner; older ones keep the policy only


@dataclass(frozen=True)
class Record:
    """How far a run had come."""

    step: int = 0
    episodes: int = 0
    seconds: float = 0.0
    recent_returns: tuple[float, ...] = ()  # of the last 100 training episodes

    @property
    def score(self) -> float | None:
        return float(np.mean(self.recent_returns)) if self.recent_returns else None


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self._root = run_dir.resolve() / "checkpoints"  # Orbax refuses relative paths

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._root.glob("*") if path.name.isdecimal())

    def record(self, step: int) -> Record:
        path = self._root / str(step) / "record.json"
        try:
            return msgspec.json.decode(path.read_bytes(), type=Record)
        except (OSError, msgspec.DecodeError) as error:
            raise self._damaged(step, path, error) from error

    def choose(self, which: CheckpointName) -> int:
        """The best has the highest mean of recent training games; a tie goes to the later."""
        steps = self.steps()
        require(
            steps,
            f"{self._root} holds no checkpoint. Restore it from a copy, or train in a new folder.",
        )
        if which == "latest":
            return steps[-1]
        if which == "best":
            scored = []
            for step in steps:
                with suppress(InputError):  # a damaged record competes for nothing
                    if (score := self.record(step).score) is not None:
                        scored.append((score, step))
            return max(scored)[1] if scored else steps[-1]
        require(which in steps, f"There is no checkpoint at step {which}. The run has {steps}.")
        return int(which)

    def save(self, record: Record, state: State, keep: Literal["all"] | int | None) -> None:
        """The folder gets its name only when it is whole."""
        partial = self._root / "partial"
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            for item, tree in state._asdict().items():
                if arrays := _by_path(jax.device_get(tree)):
                    _checkpointer().save(partial / item, arrays)
                    # Orbax's marker would name this machine's path, in a folder that gets shared.
                    (partial / item / "commit_success.txt").write_text("")
                    _write_checksums(partial / item)
            (partial / "record.json").write_bytes(as_json(record))
            for path in [*partial.rglob("*"), partial]:
                _flush_to_disk(path)
            whole = self._root / str(record.step)
            shutil.rmtree(whole, ignore_errors=True)  # step 0 of a start that failed
            partial.rename(whole)
        except (OSError, ValueError) as error:  # Orbax reports a full disk as a ValueError
            raise RunError(
                f"Could not save step {record.step} in {self._root}: {error}. "
                "Earlier checkpoints are intact."
            ) from error
        self._prune(keep or RESUMABLE)

    def load_state(self, step: int, template: State) -> State:
        return State(*(self.load(step, item, tree) for item, tree in template._asdict().items()))

    def load(self, step: int, item: str, template: PyTree) -> PyTree:
        """`template` gives the structure, and the shapes that the stored arrays must have."""
        expected, path = _by_path(template), self._root / str(step) / item
        if not expected:
            return template
        if item == "learner" and not path.exists():
            raise InputError(
                f"{path.parent} keeps the policy only, so it can be evaluated but not trained "
                "further. Choose another --run-dir."
            )
        try:
            _verify_checksums(path)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise self._damaged(step, path, error) from error
        stored = _checkpointer().restore(path)
        for name, leaf in expected.items():
            found = np.shape(stored[name]) if name in stored else "missing"
            if found != leaf.shape:
                raise self._damaged(
                    step, path, f"{name} is {found}, where the config needs {leaf.shape}"
                )
        leaves = [np.asarray(stored[name], leaf.dtype) for name, leaf in expected.items()]
        return jax.device_put(jax.tree.unflatten(jax.tree.structure(template), leaves))

    def _damaged(self, step: int, path: Path, cause: object) -> InputError:
        if earlier := [other for other in self.steps() if other < step]:
            fix = f"Move {path.parent} away to fall back on step {earlier[-1]}."
            return damaged(path, cause, fix)
        return damaged(path, cause)

    def _prune(self, keep: Literal["all"] | int) -> None:
        steps = self.steps()
        kept = steps if keep == "all" else [*steps[-keep:], self.choose("best")]
        for step in steps:
            folder = self._root / str(step)
            if step not in kept:
                # Renamed first, so that a kill leaves no half-deleted checkpoint.
                shutil.rmtree(folder.rename(self._root / "partial"))
            elif step not in steps[-RESUMABLE:]:
                shutil.rmtree(folder / "learner", ignore_errors=True)


def _write_checksums(item: Path) -> None:
    files = sorted(path for path in item.rglob("*") if path.is_file())
    sums = {path.relative_to(item).as_posix(): zlib.crc32(path.read_bytes()) for path in files}
    (item / CHECKSUMS).write_bytes(as_json(sums))


def _verify_checksums(item: Path) -> None:
    """Orbax would miss a changed byte, and reports a missing file with pages of tracebacks."""
    sums = msgspec.json.decode((item / CHECKSUMS).read_bytes(), type=dict[str, int])
    for name, expected in sums.items():
        if zlib.crc32((item / name).read_bytes()) != expected:
            raise ValueError(f"{name} has changed since it was saved")


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _by_path(tree: PyTree) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").replace("/", ".") or "value": leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


@cache
def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # takes a second, which --help should not

    # OCDBT finds its parts by a glob, and silently loses them under a path such as "runs/[old]".
    # Without it, Orbax warns at every save that there are no parts to merge.
    logging.getLogger("absl").addFilter(lambda log: "merge of OCDBT" not in str(log.msg))
    return ocp.Checkpointer(ocp.StandardCheckpointHandler(use_ocdbt=False))
