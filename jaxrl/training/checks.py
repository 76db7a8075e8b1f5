"""Finds NaN and infinity in rollouts and updates. The device looks, and the host raises."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Metrics, PyTree, Trajectory
from jaxrl.data.buffer import require_rebuilt
from jaxrl.errors import require
from jaxrl.ops.bundles import bundle
from jaxrl.process.console import say

NO_FAULT = -1  # a `first_fault` that is none
EXACT = 2**24  # float32 holds every integer up to here
FAULTS = "observation", "action", "reward", "observation"  # in the order in which a step has them


class NotFiniteError(ArithmeticError):
    """NaN or infinity in a rollout or an update. The message says what had it first."""

    def __init__(self, cause: str, seed: int, iteration: int) -> None:
        """`seed` is an index, and `iteration` counts from the start of the call."""
        super().__init__(cause)
        self.seed, self.iteration = seed, iteration


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Summary:
    """An update's checks and mean metrics, as one array that one transfer brings to the host."""

    values: Any  # the rollout's `first_fault`, whether replay holds it, whether all is finite, ...
    metric_names: tuple[str, ...] = field(metadata={"static": True})


def summarise(
    metrics: Metrics, watched: PyTree, fault: Any = NO_FAULT, stacks_intact: Any = True
) -> Summary:
    """Packs an update's metrics with its checks. Every float in `watched` must be finite."""
    leaves = jax.tree.leaves(bundle((metrics, watched)))
    floats = [x for x in leaves if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    finite = jnp.array([jnp.isfinite(x).all() for x in floats]).all()
    names = tuple(sorted(metrics))
    return Summary(
        jnp.array([fault, stacks_intact, finite, *map(metrics.get, names)], jnp.float32), names
    )


def read_summary(
    values: Sequence[float], names: Sequence[str], num_envs: int, seed: int, iteration: int = 0
) -> dict[str, float]:
    """The metrics in one seed's `Summary`, once its checks have passed."""
    fault, stacks_intact, finite, *means = values
    require_sound(fault, stacks_intact, num_envs, seed, iteration)
    metrics = dict(zip(names, means, strict=True))
    if not finite:
        broken = [name for name, value in metrics.items() if not math.isfinite(value)]
        raise NotFiniteError(f"the update ({', '.join(broken) or 'parameters'})", seed, iteration)
    return metrics


def require_sound(
    fault: Any, stacks_intact: Any, num_envs: int, seed: int = 0, iteration: int = 0
) -> None:
    """Raises if a rollout has a `first_fault`, or stacks that replay cannot rebuild."""
    if fault != NO_FAULT:
        kind, env = divmod(int(fault), num_envs)
        require(
            kind < len(FAULTS),
            f"Environment {env} gave a discrete observation outside the range that it declares. "
            "Change its observation_space, or what it returns.",
        )
        raise NotFiniteError(f"the {FAULTS[kind]} of environment {env}", seed, iteration)
    require_rebuilt(stacks_intact)


def require_finite_scores(scores: np.ndarray, seed: int, first_iteration: int = 0) -> None:
    """Raises if a raw reward [iterations, T, B] is not finite. The agent may have seen another."""
    if not (finite := np.isfinite(scores)).all():
        later, _, env = np.argwhere(~finite)[0].tolist()
        raise NotFiniteError(f"the reward of environment {env}", seed, first_iteration + later)


def warn_of_rounding(obs: PyTree) -> None:
    """Warns of an entry of the observations [B, ...] that is too large for its changes to show."""
    for path, x in jax.tree.leaves_with_path(obs):
        size = np.abs(x).min(axis=0) if x.dtype == np.float32 else np.zeros(1)
        if (lost := (size >= EXACT) & (np.ptp(x, axis=0) <= 16 * np.spacing(size))).any():
            name, value = jax.tree_util.keystr(path), size[lost].max()
            say(
                f"Warning: the observation{name} holds {value:.4g}. Agents get float32, which "
                f"at that size has a precision of {np.spacing(value):g}, so they miss any smaller "
                "change. Subtract the offset in the environment."
            )


def first_fault(trajectory: Trajectory, xp: Any = np, spaces: PyTree = None) -> Any:
    """Where a rollout first holds NaN or infinity: B x (its place in `FAULTS`) + environment.

    The place after those stands for an observation that is outside these discrete `spaces`.
    """
    steps, (length, width) = trajectory.steps, trajectory.action.shape[:2]
    obs, action, reward = (
        _not_finite(x, xp) for x in (steps.obs, trajectory.action, steps.reward[1:])
    )
    faults = xp.stack([obs[:-1], action, reward, obs[1:]], axis=1).reshape(length * 4 * width)
    fault = xp.where(faults.any(), faults.argmax() % (4 * width), NO_FAULT)
    for space, x in zip(jax.tree.leaves(spaces), jax.tree.leaves(steps.obs), strict=False):
        if space.sizes:
            index = x.reshape(length + 1, width, -1)
            outside = ((index < 0) | (index >= np.array([[space.sizes]]))).any(axis=(0, 2))
            fault = xp.where(outside.any(), len(FAULTS) * width + outside.argmax(), fault)
    return fault


def _not_finite(tree: PyTree, xp: Any) -> Any:
    """[T, B] flags."""
    leaves = jax.tree.leaves(tree)
    found = xp.zeros(leaves[0].shape[:2], bool)
    for x in leaves:
        if jnp.issubdtype(x.dtype, jnp.floating):
            found |= ~xp.isfinite(x).reshape(*x.shape[:2], -1).all(axis=2)
    return found
