"""Reads a run's progress against its budget, and its evaluation score."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from jaxrl.config import Operation
from jaxrl.runs.checkpoints import Record
from jaxrl.runs.files import damaged
from jaxrl.runs.folder import CONFIG_FILE, read_manifest


@dataclass(frozen=True)
class Budget:
    """How long a run trains, in steps or in episodes."""

    size: int
    unit: Literal["steps", "episodes"] = "steps"

    @staticmethod
    def of(operation: Operation) -> "Budget":
        """Returns a config's budget: its total episodes if set, else its total steps."""
        if operation.total_episodes:
            return Budget(operation.total_episodes, "episodes")
        return Budget(operation.total_steps)

    def used_by(self, record: Record) -> int:
        """Returns how many of the budget's steps or episodes a checkpoint has used."""
        return record.step if self.unit == "steps" else record.episodes

    def is_spent(self, record: Record) -> bool:
        """Whether a checkpoint has reached the budget."""
        return self.used_by(record) >= self.size

    def __str__(self) -> str:
        return f"{self.size:,} {self.unit}"


@dataclass(frozen=True)
class Evaluation:
    """The fields of a result.json that sweeps and comparisons read."""

    step: int
    mean_return: float
    returns: list[float]
    max_episode_steps: int
    actions: str
    rows: tuple[Any, ...] = ()
    other_task: str | None = None


def read_budget(run_dir: Path) -> Budget:
    """Reads a run's budget from its config.json."""
    try:
        return Budget.of(msgspec.convert(read_manifest(run_dir).config, Operation))
    except msgspec.ValidationError as error:
        raise damaged(run_dir / CONFIG_FILE, error) from error


def evaluation_at(run_dir: Path, step: int) -> Evaluation | None:
    """Returns the evaluation of the checkpoint at `step`, or None if there is none.

    Of several, it takes the one with most episodes, so that a later video of three episodes does
    not replace a score.
    """
    found = []
    for path in sorted(run_dir.glob("evaluation/*/result.json"), reverse=True):
        with suppress(OSError, UnicodeError, msgspec.DecodeError):  # a kill cut it short
            found.append(msgspec.json.decode(path.read_text("utf-8-sig"), type=Evaluation))
    # One with rows was played under --env-params, in another environment.
    usable = [x for x in found if x.step == step and not (x.rows or x.other_task)]
    return max(usable, key=lambda x: len(x.returns), default=None)
