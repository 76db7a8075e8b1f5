"""What the loop shows to code that watches it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from jaxrl.core import PyTree
from jaxrl.training.journal import Journal


@dataclass(frozen=True)
class Progress:
    """A run at its start, or after a rollout and its updates."""

    run_dir: Path
    step: int
    episodes: int
    mean_return: float | None  # of the last 100 training episodes
    metrics: dict[str, float]  # of the latest update
    evaluation: float | None  # the mean return of a periodic evaluation at this very step
    policy: PyTree = field(repr=False)  # the next update consumes it
    journal: Journal = field(repr=False)


Callback: TypeAlias = Callable[[Progress], bool | None]  # True stops the run, which is then saved
