"""Opens a pool for a resolved task, and says what an agent will see of it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

import jax

from jaxrl.core import Box, Discrete, PyTree, Space, Spec
from jaxrl.envs import ant_maze
from jaxrl.envs.action_repeat import ActionRepeat
from jaxrl.envs.envpool_options import limit_to_impose
from jaxrl.envs.envpool_pool import EnvPool
from jaxrl.envs.gymnasium_pool import GymnasiumPool
from jaxrl.envs.pool import Pool, Setup
from jaxrl.envs.registry import is_atari
from jaxrl.envs.task import MAX_EPISODE_STEPS, Task
from jaxrl.envs.time_limit import TimeLimit
from jaxrl.envs.transforms import Transform
from jaxrl.spaces import placeholders


def make_pool(task: Task, seeds: Sequence[int], **settings: Any) -> Pool:
    """One environment for each seed. `settings` are the fields of `Setup`."""
    setup = Setup(**settings)
    repeat = task.transform.action_repeat
    if task.max_episode_steps:
        task = replace(
            task, max_episode_steps=min(task.max_episode_steps * repeat, MAX_EPISODE_STEPS)
        )
    pool: Pool
    if task.backend == "gymnasium":
        pool = GymnasiumPool(task, seeds, setup)
    elif task.env == ant_maze.ID:
        pool = cast(Pool, ant_maze.AntMaze(task, seeds, setup))
    else:
        pool = pooled = EnvPool(task, seeds, setup)
        if limit := limit_to_impose(task):
            pool = cast(Pool, TimeLimit(pooled, limit))
    pool.actions = pool.actions.within(task.transform.action_low, task.transform.action_high)
    return pool if repeat == 1 else cast(Pool, ActionRepeat(pool, repeat))


def raw_spaces(task: Task) -> PyTree:
    """Of the observations, before any transform."""
    with closing(make_pool(task, [0])) as pool:
        return pool.observations.space


def find_spec(task: Task, num_envs: int) -> Spec:
    with closing(make_pool(task, [0])) as pool:
        raw, action = pool.observations.space, pool.actions.space
    seen = jax.eval_shape(Transform(task.transform).first_observation, placeholders(raw, 1))
    obs = jax.tree.map(
        lambda space, x: space if isinstance(space, Discrete) else Box(x.shape[1:], space.dtype),
        raw,
        seen,
    )
    return Spec(obs, action, num_envs, pool.time_limit)


def stack_depths(task: Task, spec: Spec) -> PyTree:
    """For each entry of an observation, how many consecutive frames lie along its first axis."""

    def depth(space: Space) -> int:
        if isinstance(space, Discrete):
            return 1
        frames = task.atari.frame_stack
        screens = (
            is_atari(task.env) and len(space.shape) == 3 and space.shape[0] in (frames, 3 * frames)
        )
        return frames if screens and task.transform.frame_stack == 1 else task.transform.frame_stack

    return jax.tree.map(depth, spec.obs)
