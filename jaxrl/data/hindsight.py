"""Hindsight replay (Andrychowicz et al. 2017, arXiv:1707.01495), for NumPy and JAX arrays alike.

A window is replayed as if its goal had been one that its own episode went on to achieve.
"""

from typing import Any

import jax

from jaxrl.core import ReplayConfig, TimeStep
from jaxrl.envs.goals import Goals


def steps_to_episode_end(xp: Any, episode: Any, rows: Any, envs: Any, newest: Any) -> Any:
    """Counts the later rows of each row's episode, up to row `newest`, by bisection.

    `episode` [length, environments] numbers the episodes of a buffer.
    """
    length, steps = len(episode), xp.zeros_like(rows)
    own = episode[rows % length, envs]
    for power in reversed(range(length.bit_length())):
        further = xp.minimum(steps + 2**power, newest - rows)
        steps = xp.where(episode[(rows + further) % length, envs] == own, further, steps)
    return steps


def steps_to_goal(xp: Any, config: ReplayConfig, left: Any, fractions: Any) -> Any:
    """Picks how far ahead each new goal lies, in 1 to `left`, or 0 to keep the true goal.

    `fractions` are two uniform numbers for each window.
    """
    future = xp.minimum(1 + (fractions[1] * left).astype(left.dtype), left)
    ahead = future if config.hindsight == "future" else left
    return xp.where(fractions[0] < config.hindsight_share, ahead, 0)


def relabel(xp: Any, goals: Goals, steps: TimeStep, goal: Any, chosen: Any) -> TimeStep:
    """Gives the `chosen` windows of steps [..., T+1, B] the goal [..., 1, B, G], in its episode.

    Only the part of a reward that the goal decides is replaced, so a crash keeps its penalty. An
    ending that the true goal caused then bootstraps, and the new goal may cause one.
    """
    shape = steps.last.shape
    achieved, desired = steps.obs["achieved_goal"], steps.obs["desired_goal"]
    changed = chosen & (xp.cumsum(steps.last, axis=-2) == steps.last)  # no earlier step was last
    goal = xp.where(changed.reshape(shape + (1,) * (goal.ndim - len(shape))), goal, desired)

    def judged(goal: Any) -> tuple[Any, Any]:
        given = achieved, goal, steps.info
        reward, ends = goals.judge(
            *jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(shape) :]), given)
        )
        ends = xp.broadcast_to(xp.asarray(ends & goals.moves_endings), reward.shape)
        return xp.asarray(reward, dtype=xp.float32).reshape(shape), ends.reshape(shape)

    (paid, ended), (reward, ends) = judged(desired), judged(goal)
    moved = changed & (xp.cumsum(changed, axis=-2) > 1)  # row 0 is where a window starts
    terminal = xp.where(moved, (steps.terminal & ~ended) | ends, steps.terminal)
    return steps._replace(
        obs=steps.obs | {"desired_goal": goal},
        reward=xp.where(moved, steps.reward + goals.reward_scale * (reward - paid), steps.reward),
        last=steps.last | terminal,
        terminal=terminal,
    )
