"""Opens a pool for a resolved task, and says what an agent will see of it."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax

from jaxrl.core import Box, Discrete, PyTree, Space, Spec
from jaxrl.envs.action_repeat import ActionRepeat
from jaxrl.envs.backends import mujoco_models
from jaxrl.envs.backends.envpool_options import caveat, limit_to_impose
from jaxrl.envs.backends.envpool_pool import EnvPool
from jaxrl.envs.backends.envpool_time_limit import TimeLimit
from jaxrl.envs.backends.gymnasium_pool import GymnasiumPool, arguments_of
from jaxrl.envs.backends.jax_pool import JaxPool, option_names
from jaxrl.envs.pool import Pool, PoolSettings
from jaxrl.envs.registry import is_atari
from jaxrl.envs.task import MAX_EPISODE_STEPS, Task
from jaxrl.envs.tasks import ant_maze
from jaxrl.envs.transforms import Transform
from jaxrl.spaces import placeholders


class Backend(NamedTuple):
    """A way to run environments."""

    title: str
    open: Callable[[Task, Sequence[int], PoolSettings], Pool]
    parameter_names: Callable[[Task], Collection[str]]  # that it is known to take
    is_pure: bool = False  # its environments are arrays, which a compiled call steps and repeats


def _open_envpool(task: Task, seeds: Sequence[int], settings: PoolSettings) -> Pool:
    if task.env == ant_maze.ID:
        return cast(Pool, ant_maze.AntMaze(task, seeds, settings))
    pool, limit = EnvPool(task, seeds, settings), limit_to_impose(task)
    return cast(Pool, TimeLimit(pool, limit)) if limit else pool


BACKENDS = {
    "envpool": Backend("EnvPool", _open_envpool, lambda _: mujoco_models.PARAMETERS),
    "gymnasium": Backend("Gymnasium", GymnasiumPool, arguments_of),
    "jax": Backend("JAX", JaxPool, option_names, is_pure=True),
}


def backend_of(task: Task) -> Backend:
    """Returns the back end of a task. That of one not yet resolved is EnvPool."""
    return BACKENDS["envpool" if task.backend == "auto" else task.backend]


def make_pool(task: Task, seeds: Sequence[int], **fields: Any) -> Pool:
    """Opens one environment for each seed. `fields` are those of `PoolSettings`."""
    backend, repeat = backend_of(task), task.transform.action_repeat
    if task.max_episode_steps:
        task = replace(
            task, max_episode_steps=min(task.max_episode_steps * repeat, MAX_EPISODE_STEPS)
        )
    pool = backend.open(task, seeds, PoolSettings(**fields))
    pool.actions = pool.actions.within(task.transform.action_low, task.transform.action_high)
    return pool if repeat == 1 or backend.is_pure else cast(Pool, ActionRepeat(pool, repeat))


def warnings_about(task: Task, pool: Pool) -> list[str]:
    """Lists what may surprise someone who trains on this pool."""
    found = [
        f"no checkpoint holds the statistics of {wrapper}, so a resume and an evaluation start "
        "without them. Use --agent.normalise.observations or --agent.normalise.rewards instead."
        for wrapper in getattr(pool, "unsaved_statistics", [])
    ]
    if not pool.actions.bounded:
        found.append(
            "an action has no bounds, so it is not scaled, and most agents reach only -1 to 1. "
            "Set bounds with --transform.action-low and --transform.action-high."
        )
    if task.backend == "envpool" and (text := caveat(task)):
        found.append(text)
    return [f"Warning: {text}" for text in found]


def raw_spaces(task: Task) -> PyTree:
    """Returns the spaces of the observations, before any transform."""
    with closing(make_pool(task, [0])) as pool:
        return pool.observations.space


def find_spec(task: Task, num_envs: int) -> Spec:
    """Finds what an agent sees of the task, after the transforms."""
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
    """Counts the consecutive frames along the first axis of each entry of an observation."""

    def depth(space: Space) -> int:
        if isinstance(space, Discrete):
            return 1
        frames = task.atari.frame_stack
        screens = (
            is_atari(task.env) and len(space.shape) == 3 and space.shape[0] in (frames, 3 * frames)
        )
        return frames if screens and task.transform.frame_stack == 1 else task.transform.frame_stack

    return jax.tree.map(depth, spec.obs)
