"""Training with its periodic scores, videos and callbacks wired in."""

from collections.abc import Sequence
from typing import Any

from jaxrl.errors import require
from jaxrl.evaluation.periodic import Periodic
from jaxrl.training import loop
from jaxrl.training.config import Config
from jaxrl.training.hooks import Callback


def train(
    config: Config[Any], callbacks: Sequence[Callback] | Callback = ()
) -> loop.TrainingResult:
    """Train to the config's budget, going on from the run folder's latest checkpoint if any.

    Each callback is called at the start and after each rollout. Returning True stops the run.
    """
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    require(
        all(map(callable, callbacks)), "Each callback must be a function of the run's progress."
    )
    return loop.train(config, lambda config, agent: [Periodic(config, agent), *callbacks])
