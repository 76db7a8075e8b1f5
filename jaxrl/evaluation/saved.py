"""A policy from a run folder."""

from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxrl.core import Agent, PyTree
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec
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
    spec = find_spec(config, config.num_envs)
    stored.require_same_spaces(run_dir, spec)
    agent = config.agent.build(spec)
    template = jax.eval_shape(agent.init, jax.random.key(0)).policy
    return SavedPolicy(config, agent, checkpoints.load(step, "policy", template), step)
