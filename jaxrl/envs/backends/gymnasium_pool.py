"""Any Gymnasium environment, stepped one after another in this process."""

import inspect
import pkgutil
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import gymnasium
import jax
import numpy as np

from jaxrl.envs.backends.envpool_frame_rates import UNKNOWN_RATE
from jaxrl.envs.backends.gymnasium_checks import (
    CheckedObservations,
    checked_flag,
    checked_frame,
    checked_result,
    require_signature,
    require_spaces,
    unsaved_statistics,
    with_checks,
)
from jaxrl.envs.backends.gymnasium_parameters import for_constructor, reset_with
from jaxrl.envs.pool import EnvStep, PoolSettings, numbers_in, read_success
from jaxrl.envs.registry import is_atari
from jaxrl.envs.spaces import Actions, Observations
from jaxrl.envs.task import Task
from jaxrl.envs.tasks import duckietown
from jaxrl.envs.tasks.atari import make_atari
from jaxrl.errors import InputError, require
from jaxrl.user_code import allow_current_folder


def _one_number(reward: Any) -> float | None:
    array = np.asarray(reward)
    return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None


class ScoreKeeper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sums the raw rewards under the user's wrapper, so that shaped ones never reach the logs."""

    unreported: float | None = 0.0  # None: the game pays several players at once

    def step(self, action: Any) -> Any:
        """Steps the environment and notes its reward."""
        result = self.env.step(action)
        if self.unreported is not None:
            reward = _one_number(result[1])
            self.unreported = None if reward is None else self.unreported + reward
        return result

    def take(self, reward: float) -> float:
        """Returns the raw reward since the last call, or `reward` if several players are paid."""
        score, self.unreported = self.unreported, 0.0
        return reward if score is None else score


class GymnasiumPool:
    """A pool of Gymnasium environments, whose results are checked against what they declare."""

    def __init__(self, task: Task, seeds: Sequence[int], settings: PoolSettings) -> None:
        self.num_envs = len(seeds)
        self._task, self._settings = task, settings
        self._seeds: Sequence[int | None] = seeds
        self._atari = is_atari(task.env)
        self._keepers = [ScoreKeeper(with_checks(_make(task, settings), task.env)) for _ in seeds]
        self._envs = [_wrap(keeper, task) for keeper in self._keepers]
        self._name = task.env + (f" under {task.wrapper}" if task.wrapper else "")
        require_spaces(self._envs[0], self._name)
        self.unsaved_statistics = unsaved_statistics(self._envs[0])
        self._frame_shape: tuple[int, ...] = ()
        self._over = np.zeros(self.num_envs, bool)
        observed = self._envs[0].observation_space
        try:
            self.observations = Observations(observed)
        except InputError as error:
            flatten = ", such as gymnasium.wrappers:FlattenObservation" * observed.is_np_flattenable
            raise InputError(f"{error} Convert it with a --wrapper{flatten}.") from None
        try:
            self.actions = Actions(self._envs[0].action_space)
        except InputError as error:
            raise InputError(f"{error} Convert it with a --wrapper.") from None
        spec = self._envs[0].spec
        self.time_limit = task.max_episode_steps or (spec.max_episode_steps if spec else None)
        self.stepping_thread: int | None = None

    def reset(self) -> EnvStep:
        """Starts a new game everywhere."""
        seeds, self._seeds = self._seeds, [None] * self.num_envs  # later games go on from them
        return _stack([self._reset(index, seed) for index, seed in enumerate(seeds)])

    def step(self, action: np.ndarray, envs: np.ndarray | None = None) -> EnvStep:
        """Steps all environments, or those in `envs`."""
        indices = range(self.num_envs) if envs is None else envs
        return _stack(
            [
                self._reset(index, None) if self._over[index] else self._step(index, one)
                for index, one in zip(indices, action.astype(self.actions.dtype), strict=True)
            ]
        )

    def traced(self) -> None:
        """Returns None, since stepping needs Python."""

    def render(self) -> np.ndarray:
        """Draws the first environment as [H, W, 3] bytes, always of one size."""
        try:
            frame: Any = self._envs[0].render()
        except (gymnasium.error.Error, NotImplementedError, ImportError) as error:
            raise InputError(f"{self._task.env} cannot be drawn: {error!r}") from error
        except TypeError:
            require_signature(self._envs[0], "render", self._name)
            raise
        if frame is None:
            require_signature(self._envs[0], "render", self._name)
        frame = checked_frame(frame, self._name)
        self._frame_shape = self._frame_shape or frame.shape
        require(
            frame.shape == self._frame_shape,
            f"{self._name} drew a frame of {self._frame_shape} and then one of {frame.shape}. A "
            "video needs one size.",
        )
        return frame

    def frame_rate(self) -> float:
        """Returns the steps per second of real time."""
        return float(self._envs[0].metadata.get("render_fps") or UNKNOWN_RATE)

    def close(self) -> None:
        """Closes the environments."""
        for env in self._envs:
            env.close()

    def _reset(self, index: int, seed: int | None) -> EnvStep:
        try:
            result = reset_with(self._envs[index], seed, self._settings.parameters)
        except TypeError as error:
            if "reset()" in str(error):
                require_signature(self._envs[index], "reset", self._name)
            raise
        obs, info = checked_result("reset", result, self._name)
        self._keepers[index].take(0.0)
        self._over[index] = False
        return self._outcome(obs, 0.0, 0.0, False, False, info)

    def _step(self, index: int, action: np.ndarray) -> EnvStep:
        obs, paid, *flags, info = checked_result("step", self._envs[index].step(action), self._name)
        terminated, truncated = (checked_flag(flag, self._name) for flag in flags)
        if (reward := _one_number(paid)) is None:
            several = isinstance(paid, list | tuple | dict) or np.size(paid) > 1
            raise InputError(
                f"{self._name} paid {paid!r}, but an agent needs one number. "
                + ("Pick one player's with a --wrapper." if several else "Return one from step.")
            )
        self._over[index] = terminated or truncated
        stated = info.get("raw_reward", self._keepers[index].take(reward))
        if (score := _one_number(stated)) is None:
            raise InputError(
                f'The info["raw_reward"] of {self._name} must be one number, not {stated!r}.'
            )
        return self._outcome(obs, reward, score, terminated, truncated, info)

    def _outcome(
        self, obs: Any, reward: float, score: float, terminated: bool, truncated: bool, info: Any
    ) -> EnvStep:
        return EnvStep(
            self.observations.checked(obs, self._name),
            np.float32(reward),
            np.float32(score),
            np.bool_(terminated),
            np.bool_(truncated),
            np.int32(info.get("lives", 0) if self._atari else 0),
            read_success(info, ()),
            np.array(numbers_in(info)) if self._settings.info else None,
        )


def arguments_of(task: Task) -> list[str]:
    """Lists the names that the environment's constructor takes."""
    with closing(_make(task, PoolSettings())) as env:
        return list(inspect.signature(type(env.unwrapped).__init__).parameters)


def _stack(rows: list[EnvStep]) -> EnvStep:
    return jax.tree.map(lambda *column: np.stack(column), *rows)


def _make(task: Task, settings: PoolSettings) -> gymnasium.Env[Any, Any]:
    render = settings.render is not None
    options = task.options | for_constructor(settings.parameters)
    options |= {"render_mode": "rgb_array"} if render else {}
    if ":" in task.env:
        allow_current_folder()
    try:
        if is_atari(task.env):
            return make_atari(task, options)
        if task.env.startswith(duckietown.PREFIX) and ":" not in task.env:
            return duckietown.make(task, options)
        return gymnasium.make(
            task.env, max_episode_steps=task.max_episode_steps, disable_env_checker=True, **options
        )
    except InputError:
        raise
    except Exception as error:
        # A constructor can raise anything at a bad option; without one, the fault is its own.
        by_gymnasium = isinstance(error, gymnasium.error.Error) or "gymnasium.Env" in str(error)
        if not (options or by_gymnasium or isinstance(error, ImportError)):
            raise
        advice = _advice_on_class(task) if by_gymnasium else ""
        if render and isinstance(error, TypeError):
            advice += " If it takes no render_mode, evaluate it without --video."
        raise InputError(f"Gymnasium cannot make {task.env}: {error!r}.{advice}") from error


def _advice_on_class(task: Task) -> str:
    """Says what to do if module:Name is a class or a function, and not a registered id."""
    try:
        named = pkgutil.resolve_name(task.env) if ":" in task.env else None
    except (ImportError, AttributeError, ValueError):
        return ""
    if isinstance(named, type) and issubclass(named, gymnasium.Env):
        module, name = task.env.split(":")
        return f' Call gymnasium.register("{name}-v0", {name}) there, and name {module}:{name}-v0.'
    without = ", and drop --wrapper" * bool(task.wrapper)
    return f" If it is a JAX environment, use --backend jax{without}." * callable(named)


def _wrap(env: gymnasium.Env[Any, Any], task: Task) -> gymnasium.Env[Any, Any]:
    if (wrapper := task.wrapper) is None:
        return env
    allow_current_folder()
    try:
        function = pkgutil.resolve_name(wrapper)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import the wrapper {wrapper}: {error}. Its module must be installed, in the "
            "current folder or on PYTHONPATH."
        ) from error
    try:
        inspect.signature(function).bind(env)
    except TypeError as error:
        raise InputError(
            f"The wrapper {wrapper} must take the environment as its one argument: {error}."
        ) from error
    try:
        wrapped: gymnasium.Env[Any, Any] = function(CheckedObservations(env, task.env))
    except Exception:
        require_spaces(env, task.env)  # only now, since a wrapper may supply them
        raise
    require(
        isinstance(wrapped, gymnasium.Env),
        f"The wrapper {wrapper} must return a Gymnasium environment, not {wrapped!r}.",
    )
    return wrapped
