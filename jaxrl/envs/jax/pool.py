"""JAX environments, which a compiled rollout steps together and Python steps one by one."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Array, PyTree
from jaxrl.envs.batches import select, take
from jaxrl.envs.gymnasium.checks import checked_frame
from jaxrl.envs.jax.env import EnvState, JaxEnv, as_users_code
from jaxrl.envs.jax.gymnax import is_gymnax_class
from jaxrl.envs.jax.suites import construct, constructor_of
from jaxrl.envs.pool import UNKNOWN_RATE, EnvStep, Pool, PoolSettings, TracedEnv
from jaxrl.envs.sketch import sketch
from jaxrl.envs.task import Task, TransformConfig
from jaxrl.errors import InputError, require
from jaxrl.ops.switch import cpu_device
from jaxrl.user_code.values import read_value


class JaxPool(Pool):
    """A pool whose whole state is a tree of arrays. It applies the task's action repeat itself."""

    def __init__(self, task: Task, seeds: Sequence[int], settings: PoolSettings) -> None:
        options = task.options | dict(settings.parameters)
        self._repeat = task.transform.action_repeat
        # Only what a JaxEnv reads: the rest would split the cache, and may hold a program's lists.
        own = Task(
            env=task.env,
            max_episode_steps=task.max_episode_steps,
            action_masks=task.action_masks,
            log_info=task.log_info,
            actor_keys=tuple(task.read_keys),
            transform=TransformConfig(action_repeat=self._repeat),
        )
        env, self._reset_each, self._step_each = _made(constructor_of(task.env), repr(options), own)
        self._env = env
        self.num_envs, self._wants_info = len(seeds), settings.info
        self.observations, self.actions = env.observations, env.actions
        self.time_limit = env.limit and math.ceil(env.limit / self._repeat)
        self._state = env.unstarted(np.array(seeds))

    def reset(self) -> EnvStep:
        """Starts a new episode in every environment."""
        # On the CPU, which is quicker than an accelerator at one environment after another.
        state = jax.device_put(self._state, cpu_device())
        self._state, first = self._reset_each(state)
        return self._arrived(first, np.arange(self.num_envs))

    def step(self, action: np.ndarray, envs: np.ndarray | None = None) -> EnvStep:
        """Steps all environments, or only `envs`, one after another."""
        envs = np.arange(self.num_envs) if envs is None else envs
        actions = np.zeros((self.num_envs, *action.shape[1:]), action.dtype)
        chosen = np.zeros(self.num_envs, bool)
        actions[envs], chosen[envs] = action, True
        self._state, step = self._step_each(self._state, actions, chosen)
        return self._arrived(step, envs)

    def traced(self) -> TracedEnv | None:
        """The same environments as a batch, with a pure reset."""
        return TracedEnv(self._state, partial(_step_all, self._env), jax.vmap(self._env.reset))

    def render(self) -> np.ndarray:
        """The first environment's own frame, or else a sketch of its observation."""
        env, frame = self._env, None
        if draw := getattr(env.env, "render", None):
            frame = as_users_code(draw)(
                env.own_state([np.asarray(x)[0] for x in self._state.inner])
            )
        if frame is None:
            return sketch(self.observations.space, take(self._latest, 0))
        return checked_frame(frame, env.name)

    def frame_rate(self) -> float:
        """Agent steps per second of real time."""
        return float(getattr(self._env.env, "render_fps", UNKNOWN_RATE)) / self._repeat

    def close(self) -> None:
        """Does nothing: the pool holds only arrays."""

    def _arrived(self, step: EnvStep, envs: np.ndarray) -> EnvStep:
        info = jax.device_get(step.info or {}) if self._wants_info else None
        step = jax.tree.map(lambda x: np.asarray(x)[envs], step._replace(info=None))
        self._latest = step.obs
        if info is None:
            return step
        return step._replace(info=np.array([{k: x[i] for k, x in info.items()} for i in envs]))


class SteppedJaxPool(JaxPool):
    """A JAX environment on the Gymnasium back end, which steps it from Python."""

    caveats = ("this is a JAX environment, and --backend jax trains on it far faster.",)

    def __init__(self, task: Task, seeds: Sequence[int], settings: PoolSettings) -> None:
        require(not task.wrapper, f"{task.env} gives a JAX environment, which takes no --wrapper.")
        super().__init__(replace(task, transform=TransformConfig()), seeds, settings)

    def traced(self) -> None:
        """Returns None, as any pool of this back end does."""


def option_names(task: Task) -> list[str]:
    """Lists the options that the environment is known to take."""
    constructor = constructor_of(task.env)
    if ":" in task.env and not is_gymnax_class(constructor):
        return list(inspect.signature(constructor).parameters)
    return construct(task.env, task.options).option_names


def forget_environments() -> None:
    """Clears the cache of environments, so that later pools see edited files and globals."""
    _made.cache_clear()


@lru_cache(maxsize=8)  # so that the pools of one call share their compiled functions
def _made(constructor: Callable[..., Any], options: str, task: Task) -> tuple[JaxEnv, Any, Any]:
    try:
        made = construct(task.env, read_value(options))
    except TypeError as error:
        raise InputError(f"Cannot make {task.env} with the options {options}: {error}.") from error
    env = JaxEnv(made, task)
    return (
        env,
        jax.jit(partial(_reset_each, env)),
        jax.jit(partial(_step_each, env), donate_argnums=0),
    )


def _step_all(env: JaxEnv, state: EnvState, action: Array) -> tuple[EnvState, EnvStep]:
    """Steps a batch. Where an episode was over, the next one starts instead."""
    after, step = jax.vmap(env.step)(state, action)

    def with_resets(stepped: PyTree) -> PyTree:
        return select(state.over, jax.vmap(env.reset)(state), stepped)

    stepped = after, step._replace(info=None)
    if getattr(env.env, "reset_is_slow", False):  # otherwise a branch costs a GPU more
        return jax.lax.cond(state.over.any(), with_resets, lambda x: x, stepped)
    return with_resets(stepped)


# Rounding depends on the size of a batch. One at a time, an episode is the same in any pool.
def _reset_each(env: JaxEnv, state: EnvState) -> tuple[EnvState, EnvStep]:
    return jax.lax.map(env.reset, state)


def _step_each(env: JaxEnv, state: EnvState, actions: Array, chosen: Array) -> PyTree:
    def one(inputs: tuple[EnvState, Array, Array]) -> PyTree:
        state, action, is_chosen = inputs
        step = jax.jit(env.step)  # so that it is traced once
        blank = jax.tree.map(jnp.zeros_like, step.eval_shape(state, action)[1])

        def restart() -> PyTree:
            started, first = env.reset(state)
            return started, first._replace(info=blank.info)

        branches = lambda: (state, blank), lambda: step(state, action), restart
        return jax.lax.switch(is_chosen * (1 + state.over), branches)

    return jax.lax.map(one, (state, actions, chosen))
