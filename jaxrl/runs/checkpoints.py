"""Checkpoints: `checkpoints/<step>/` holds record.json and the Orbax items policy and learner.

An item is a flat mapping from a leaf's path to a host array, so it opens on any device, and
does not depend on the classes that a library builds its state from.
"""

import logging
import shutil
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
from jaxrl.runs.durable import CHECKSUMS, checksum, flush_to_disk, verify_checksums, write_checksums
from jaxrl.runs.folder import as_json, damaged, write_atomically
from jaxrl.runs.replay_files import ReplayFiles, ReplayState

CheckpointName: TypeAlias = int | Literal["latest", "best"]

RESUMABLE = 2  # this many of the latest keep learner and replay; older ones keep the policy only


@dataclass(frozen=True)
class Record:
    """How far a run had come."""

    step: int = 0
    episodes: int = 0
    seconds: float = 0.0
    recent_returns: tuple[float, ...] = ()  # of the last 100 training episodes
    evaluation: float | None = None  # the mean return of a periodic evaluation at this step

    @property
    def score(self) -> float | None:
        return float(np.mean(self.recent_returns)) if self.recent_returns else None


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self._root = run_dir.resolve() / "checkpoints"  # Orbax refuses relative paths
        self.run_dir = run_dir
        self._replay = ReplayFiles(run_dir)

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._root.glob("*") if path.name.isdecimal())

    def record(self, step: int) -> Record:
        path = self._root / str(step) / "record.json"
        try:
            return msgspec.json.decode(path.read_bytes(), type=Record)
        except (OSError, msgspec.DecodeError) as error:
            raise self._damaged(step, path, error) from error

    def choose(self, which: CheckpointName) -> int:
        """Best is by periodic evaluation, else by recent training games. The later wins a tie."""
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
                    record = self.record(step)
                    if record.evaluation is not None:
                        scored.append((True, record.evaluation, step))
                    elif record.score is not None:
                        scored.append((False, record.score, step))
            return max(scored)[2] if scored else steps[-1]
        require(which in steps, f"There is no checkpoint at step {which}. The run has {steps}.")
        return int(which)

    def save(
        self,
        record: Record,
        state: State,
        keep: Literal["all"] | int | None,
        replay: ReplayState | None = None,
    ) -> None:
        """The folder gets its name only when it is whole."""
        partial = self._root / "partial"
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            for item, tree in state._asdict().items():
                if arrays := by_path(jax.device_get(tree)):
                    _checkpointer().save(partial / item, arrays)
                    # Orbax's marker would name this machine's path, in a folder that gets shared.
                    (partial / item / "commit_success.txt").write_text("")
                    write_checksums(partial / item)
            if replay:
                self._replay.save(replay, partial / "replay")
            (partial / "record.json").write_bytes(as_json(record))
            for path in [*partial.rglob("*"), partial]:
                flush_to_disk(path)
            whole = self._root / str(record.step)
            shutil.rmtree(whole, ignore_errors=True)  # step 0 of a start that failed
            partial.rename(whole)
        except (OSError, ValueError) as error:  # Orbax reports a full disk as a ValueError
            raise RunError(
                f"Could not save step {record.step} in {self._root}: {error}. "
                "Earlier checkpoints are intact."
            ) from error
        self._prune(keep or RESUMABLE)

    def rewrite(self, record: Record) -> None:
        write_atomically(self._root / str(record.step) / "record.json", as_json(record))

    def load_state(self, step: int, template: State) -> State:
        return State(*(self.load(step, item, tree) for item, tree in template._asdict().items()))

    def load(self, step: int, item: str, template: PyTree) -> PyTree:
        """`template` gives the structure, and the shapes that the stored arrays must have."""
        expected, path = by_path(template), self._root / str(step) / item
        if not expected:
            return template
        if item == "learner" and not path.exists():
            raise InputError(
                f"{path.parent} keeps the policy only, so it can be evaluated but not trained "
                "further. Choose another --run-dir."
            )
        try:
            verify_checksums(path)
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

    def names(self, step: int, item: str) -> set[str]:
        return {path.name for path in (self._root / str(step) / item).glob("*") if path.is_dir()}

    def fingerprint(self, step: int, item: str) -> str:
        return f"{checksum(self._root / str(step) / item / CHECKSUMS):08x}"

    def load_replay(self, step: int, columns: dict[str, np.ndarray]) -> ReplayState:
        path = self._root / str(step) / "replay"
        try:
            return self._replay.load(path, columns)
        except (OSError, ValueError, KeyError, msgspec.DecodeError) as error:
            cause = error
        # The checkpoint before needs most of the same files.
        with suppress(OSError, ValueError, msgspec.DecodeError):
            earlier = max(other for other in self.steps() if other < step)
            self._replay.verified(self._root / str(earlier) / "replay")
            raise self._damaged(step, path, cause)
        raise InputError(
            f"The replay of {self.run_dir} is missing or damaged ({cause}). Restore it from a "
            "copy. Without it, the run can be evaluated but not trained further."
        )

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
                for item in "learner", "replay":
                    shutil.rmtree(folder / item, ignore_errors=True)
        with suppress(OSError, msgspec.DecodeError):  # while a list is damaged, all files stay
            self._replay.prune(list(self._root.glob("*/replay")))


def by_path(tree: PyTree) -> dict[str, Any]:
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
