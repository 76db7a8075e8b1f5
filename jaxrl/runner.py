"""Training with its periodic scores, videos and callbacks wired in."""

from collections.abc import Sequence
from typing import Any

from jaxrl.errors import require
from jaxrl.evaluation.periodic import Periodic
from jaxrl.training import loop
from jaxrl.training.command import Command
from jaxrl.training.config import Config
from jaxrl.training.hooks import Callback
from jaxrl.training.run import TrainingResult


def train(config: Config[Any], callbacks: Sequence[Callback] | Callback = ()) -> TrainingResult:
    """Train to the config's budget, going on from the run folder's latest checkpoint if any.

    Each callback is called at the start and after each rollout. Returning True stops the run.
    """
    return train_seeds(config, [config.seed], callbacks)[0]


def train_seeds(
    config: Config[Any], seeds: Sequence[int], callbacks: Sequence[Callback] | Callback = ()
) -> list[TrainingResult]:
    """Train these seeds together. With several, `config.run_dir` holds a folder for each.

    The callbacks are called for each seed, and stop all that train together.
    """
    own = [callbacks] if callable(callbacks) else list(callbacks)
    require(all(map(callable, own)), "Each callback must be a function of the run's progress.")
    return train_with(config, seeds, own)


def train_with(
    config: Config[Any],
    seeds: Sequence[int],
    callbacks: Sequence[Callback] = (),
    command: Command | None = None,
) -> list[TrainingResult]:
    """`train_seeds`, for a config that may come from a command line."""
    return loop.train(
        config, list(seeds), lambda own, agent: [Periodic(own, agent), *callbacks], command=command
    )
