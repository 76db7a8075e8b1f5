"""Refuses a new run whose environment would give a wrong score, or warns that it cannot repeat."""

from contextlib import closing

import jax
import numpy as np

from jaxrl.envs.make import make_pool
from jaxrl.envs.task import Task
from jaxrl.errors import require
from jaxrl.process.console import say
from jaxrl.training.setup import Setup


def check_environment(setup: Setup) -> None:
    """Runs before a new run's first step. A run that has begun goes on as it is."""
    config, plan, interface = setup.config, setup.plan, setup.interface
    require(
        not interface.unsaved_statistics,
        f"No checkpoint holds the statistics of {' or '.join(interface.unsaved_statistics)}, so "
        "scores would be wrong. Remove that wrapper, and use --agent.normalise.observations or "
        "--agent.normalise.rewards.",
    )
    require(
        interface.actions.bounded or not (plan.replay or plan.restarts),  # these end in a tanh
        f"An action of {config.env} has no bounds, and this agent would reach only -1 to 1 in it. "
        "Set bounds with --transform.action-low and --transform.action-high.",
    )
    is_users = config.backend == "gymnasium" and (":" in config.env or config.wrapper)
    if is_users and _first_state(config, is_first=True) != _first_state(config):
        say(
            f"Warning: {config.env} starts otherwise for the same seed, so this run cannot be "
            "repeated or resumed exactly. Let it draw from self.np_random, which jaxrl seeds."
        )


def _first_state(task: Task, is_first: bool = False) -> object:
    """The first observation, and the state of each generator that the environment holds."""
    with closing(make_pool(task, [0], is_first=is_first)) as pool:
        obs = [np.asarray(x).tobytes() for x in jax.tree.leaves(pool.reset().obs)]
        return obs, getattr(pool, "generator_states", list)()
