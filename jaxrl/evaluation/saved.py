"""Loads a policy from a run folder, or from an exported file."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.config import Config
from jaxrl.console import say
from jaxrl.core import Agent, PyTree
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec
from jaxrl.errors import InputError, RunError, require
from jaxrl.evaluation.exported import read_export
from jaxrl.evaluation.inference import ActionChoice, InferencePolicy, make_inference_policy
from jaxrl.runs import stored
from jaxrl.runs.checkpoints import CheckpointName, Checkpoints


class SavedPolicy(NamedTuple):
    """A checkpoint's policy and step, with the run's config and agent."""

    config: Config[Any]
    agent: Agent
    policy: PyTree
    step: int


def load_policy(run_dir: Path, checkpoint: CheckpointName, trust: bool) -> SavedPolicy:
    """Rebuilds a run's agent, and loads its policy from a checkpoint.

    If "latest" is damaged, it warns and falls back on the latest intact one.
    """
    config = ids.resolve(stored.load_config(run_dir, trust))
    checkpoints = Checkpoints(run_dir)
    checkpoints.choose(checkpoint)  # refused before the slow part
    spec = find_spec(config, config.num_envs)
    stored.require_same_spaces(run_dir, spec)
    agent = config.agent.build(spec)
    template = jax.eval_shape(agent.init, jax.random.key(0)).policy
    while True:
        step = checkpoints.choose(checkpoint)
        if checkpoint == "latest":
            step, damage = checkpoints.latest_sound()
            if damage:
                say(f"Warning: {damage} Falling back on step {step:,}.")
        if (policy := _unless_pruned(checkpoints, step, template)) is not None:
            return SavedPolicy(config, agent, policy, step)


def open_inference_policy(
    source: Path, checkpoint: CheckpointName, actions: ActionChoice, trust: bool
) -> InferencePolicy:
    """Loads an inference policy from a run folder or an exported file."""
    if not source.is_file():
        return make_inference_policy(*load_policy(source, checkpoint, trust), actions)
    inference = read_export(source, trust)
    require(
        checkpoint in ("latest", inference.step) and actions in ("auto", inference.actions),
        f"{source} holds one policy: step {inference.step}, with {inference.actions} actions. "
        "Leave out --checkpoint and --actions, or export it again.",
    )
    return inference


def at_step(inference: InferencePolicy, run_dir: Path, step: int) -> InferencePolicy | None:
    """Returns the policy with another checkpoint's weights, or None if that has been removed.

    Nothing is compiled again.
    """
    policy = _unless_pruned(Checkpoints(run_dir), step, inference.policy)
    return None if policy is None else replace(inference, policy=policy, step=step)


def _unless_pruned(checkpoints: Checkpoints, step: int, template: PyTree) -> PyTree:
    """Loads a checkpoint's policy, or returns None if a run in progress has just removed it."""
    try:
        policy = checkpoints.load(step, "policy", template)
    except (InputError, OSError, ValueError):
        if step in checkpoints.steps():
            raise
        return None
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(policy)):
        raise RunError(f"The policy of step {step} holds NaN or infinity.")
    return policy
