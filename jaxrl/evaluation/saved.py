"""A policy from a run folder."""

from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxrl.core import Agent, PyTree
from jaxrl.envs import ids
from jaxrl.envs.make import make_pool, spec_of
from jaxrl.runs.checkpoints import CheckpointName, Checkpoints
from jaxrl.training import stored
from jaxrl.training.config import Config


class SavedPolicy(NamedTuple):
    config: Config[Any]
    agent: Agent
    policy: PyTree
    step: int


def load_policy(run_dir: Path, checkpoint: CheckpointName, trust: bool) -> SavedPolicy:
    config = ids.resolve(stored.load_config(run_dir, trust))
    checkpoints = Checkpoints(run_dir)
    step = checkpoints.choose(checkpoint)
    with closing(make_pool(config, [0])) as pool:
        spec = spec_of(pool, config.num_envs)
    stored.require_same_spaces(run_dir, spec)
    agent = config.agent.build(spec)
    template = jax.eval_shape(agent.init, jax.random.key(0)).policy
    return SavedPolicy(config, agent, checkpoints.load(step, "policy", template), step)
