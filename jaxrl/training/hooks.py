"""What the loop shows to code that watches it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from jaxrl.core import PyTree
from jaxrl.training.journal import Journal
from jaxrl.training.signals import StopRequest


@dataclass(frozen=True)
class Progress:
    """A run at its start, or after a rollout and its updates."""

    run_dir: Path
    step: int
    episodes: int
    mean_return: float | None  # of the last 100 training episodes
    metrics: dict[str, float]  # of the latest update
    evaluation: float | None  # the mean return of a periodic evaluation at this very step
    journal: Journal = field(repr=False)
    stop: StopRequest = field(repr=False)
    fetch_policy: Callable[[], PyTree] = field(repr=False)

    @property
    def policy(self) -> PyTree:
        """The next update consumes it."""
        return self.fetch_policy()


Callback: TypeAlias = Callable[[Progress], bool | None]  # True stops the run, which is then saved
