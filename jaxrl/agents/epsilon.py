"""The schedule of epsilon-greedy exploration, for the agents that learn action values."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp

from jaxrl.core import Array
from jaxrl.errors import require, require_range
from jaxrl.maths import schedules


@dataclass(frozen=True, kw_only=True)
class EpsilonConfig:
    """Epsilon-greedy exploration: the chance of a uniformly random action, and its decay."""

    start: float = 1.0
    """At step 0."""
    end: float = 0.01
    """After the decay."""
    fraction: float = 0.1
    """The share of schedule-steps that the decay takes."""
    decay: Literal["linear", "exponential"] = "linear"
    """Exponential falls by the same factor in each step."""
    evaluation: float = 0.001
    """In the evaluator, where it frees a greedy policy from a loop."""

    def __post_init__(self) -> None:
        require_range(self, "start end evaluation", 0, 1)
        require_range(self, "fraction", 1e-9, 1)
        require(
            self.decay == "linear" or min(self.start, self.end) > 0,
            "An exponential decay never reaches 0. Give epsilon a start and an end above 0.",
        )

    def at(self, progress: Array) -> Array:
        """Returns epsilon at `progress`, which goes from 0 to 1 over the schedule."""
        schedule = schedules.linear if self.decay == "linear" else schedules.exponential
        return schedule(self.start, self.end, jnp.minimum(progress / self.fraction, 1.0))
