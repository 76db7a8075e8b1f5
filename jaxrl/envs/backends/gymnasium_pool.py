"""Any Gymnasium environment, stepped one after another in this process."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import takewhile
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from jaxrl.console import say
from jaxrl.envs import masks
from jaxrl.envs.actions import Actions
from jaxrl.envs.backends.gymnasium_checks import (
    Frames,
    checked_flag,
    checked_result,
    layers_of,
    require_signature,
    require_spaces,
    unsaved_statistics,
    with_checks,
)
from jaxrl.envs.backends.gymnasium_make import make_env, wrap
from jaxrl.envs.backends.gymnasium_parameters import reset_with
from jaxrl.envs.observations import Observations
from jaxrl.envs.pool import (
    UNKNOWN_RATE,
    EnvStep,
    PoolSettings,
    numbers_in,
    read_logged,
    read_success,
    unknown_info,
)
from jaxrl.envs.registry import is_atari
from jaxrl.envs.task import Task
from jaxrl.errors import InputError, require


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

    def __init__(
        self, task: Task, seeds: Sequence[int], settings: PoolSettings, first: Any
    ) -> None:
        """`first` is an environment of the task, which the pool takes over."""
        self.num_envs = len(seeds)
        self._task, self._settings, self._watch = task, settings, InfoWatch(task)
        self._seeds: Sequence[int | None] = seeds
        self._atari = is_atari(task.env)
        self._name = task.env + (f" under {task.wrapper}" if task.wrapper else "")
        self._keepers: list[ScoreKeeper] = []
        self._envs: list[gymnasium.Env[Any, Any]] = []
        self._add(first)
        env, self.caveats = self._envs[0], list[str]()
        self.observations, self.actions = spaces_of(env, self._name)
        self.unsaved_statistics = unsaved_statistics(env)
        self._frames, self._rate = Frames(self._name), env.metadata.get("render_fps")
        self._over = np.zeros(self.num_envs, bool)
        self.time_limit = time_limit_of(env, task)
        self.stepping_thread: int | None = None
        if not self._atari and masks.is_wanted(task, env.action_space):
            self._find_mask()

    def reset(self) -> EnvStep:
        """Starts a new game everywhere. The first call makes the environments."""
        while len(self._envs) < self.num_envs:
            self._add(make_env(self._task, self._settings))
        require(
            len({id(env.unwrapped) for env in self._keepers}) == self.num_envs,
            f"{self._task.env} returns the same environment each time. It must make a new one.",
        )
        seeds, self._seeds = self._seeds, [None] * self.num_envs  # later games go on from them
        return self._stack([self._reset(index, seed) for index, seed in enumerate(seeds)])

    def step(self, action: np.ndarray, envs: np.ndarray | None = None) -> EnvStep:
        """Steps all environments, or those in `envs`."""
        indices = range(self.num_envs) if envs is None else envs
        return self._stack(
            [
                self._reset(index, None) if self._over[index] else self._step(index, one)
                for index, one in zip(indices, action, strict=True)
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
        return self._frames.checked(frame)

    def frame_rate(self) -> float:
        """Returns the steps per second of real time."""
        return float(self._rate or UNKNOWN_RATE)

    def close(self) -> None:
        """Closes the environments."""
        for env in self._envs:
            env.close()

    def _stack(self, rows: list[EnvStep]) -> EnvStep:
        step: EnvStep = jax.tree.map(lambda *column: np.stack(column), *rows)
        if not self.actions.mask:
            return step
        return step._replace(action_mask=self.actions.read_masks(step.action_mask))

    def _add(self, env: gymnasium.Env[Any, Any]) -> None:
        self._keepers.append(ScoreKeeper(with_checks(env, self._task.env)))
        self._envs.append(wrap(self._keepers[-1], self._task))

    def _find_mask(self) -> None:
        """Resets the first environment to look for a mask, and then discards it."""
        keeper = self._keepers.pop()
        with closing(env := self._envs.pop()):
            obs, info = self._started(env, 0)
            self.observations.checked(obs, self._name)
            source = masks.source_of(env.observation_space, info, has_mask_method(env))
            if not source:
                self._watch.looks_for_mask = True
                return
            shape = self._given_mask(source, env, obs, info).shape
        try:
            self.actions = Actions(env.action_space, masks.Mask(source, shape))
        except InputError as error:
            if not isinstance(env.action_space, spaces.Discrete | spaces.Box):
                raise
            self.caveats.append(f"the run has no action masks. {error}")  # such tasks always ran
        above = takewhile(lambda layer: layer is not keeper, layers_of(env))
        if self.actions.mask and any(isinstance(x, gymnasium.ActionWrapper) for x in above):
            self.caveats.append(
                f"{self._task.wrapper} changes the actions, so it must change their mask to match. "
                "If it does not, use --action-masks off."
            )

    def _given_mask(self, source: masks.Source, env: Any, obs: Any, info: Any) -> np.ndarray:
        if source == "method":
            given = env.get_wrapper_attr(masks.METHOD)()
        else:
            given = (obs if source == "obs" else info).get(masks.KEY)
        return masks.as_array(self.actions.native, given)

    def _started(self, env: gymnasium.Env[Any, Any], seed: int | None) -> tuple[Any, ...]:
        try:
            result = reset_with(env, seed, self._settings.parameters)
        except TypeError as error:
            if "reset()" in str(error):
                require_signature(env, "reset", self._name)
            raise
        return checked_result("reset", result, self._name)

    def _reset(self, index: int, seed: int | None) -> EnvStep:
        obs, info = self._started(self._envs[index], seed)
        self._keepers[index].take(0.0)
        self._over[index] = False
        return self._outcome(index, obs, 0.0, 0.0, False, False, info)

    def _step(self, index: int, action: np.ndarray) -> EnvStep:
        result = self._envs[index].step(self.actions.as_native(action))
        obs, paid, *flags, info = checked_result("step", result, self._name)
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
        self._watch.note(info, terminated or truncated)
        return self._outcome(index, obs, reward, score, terminated, truncated, info)

    def _outcome(
        self,
        index: int,
        obs: Any,
        reward: float,
        score: float,
        terminated: bool,
        truncated: bool,
        info: Any,
    ) -> EnvStep:
        seen, mask = self.observations.checked(obs, self._name), None
        if found := self.actions.mask:
            mask = self._given_mask(found.source, self._envs[index], obs, info)
            if not mask.size and (terminated or truncated):  # no action follows
                mask = np.ones(found.shape)
            mask = self.actions.flat_masks(mask[None])[0]
        return EnvStep(
            seen,
            np.float32(reward),
            np.float32(score),
            np.bool_(terminated),
            np.bool_(truncated),
            np.int32(info.get("lives", 0) if self._atari else 0),
            read_success(info, ()),
            np.array(numbers_in(info)) if self._settings.info else None,
            mask,
            read_logged(info, self._task.log_info, ()),
        )


def spaces_of(env: Any, name: str, prefix: str = "") -> tuple[Observations, Actions]:
    """An environment's spaces, without a mask. Those of a vector have the prefix "single_"."""
    require_spaces(env, name, prefix)
    observed = getattr(env, f"{prefix}observation_space")
    try:
        observations = Observations(observed)
    except InputError as error:
        flatten = ", such as gymnasium.wrappers:FlattenObservation" * observed.is_np_flattenable
        raise InputError(f"{error} Convert it with a --wrapper{flatten}.") from None
    try:
        return observations, Actions(getattr(env, f"{prefix}action_space"))
    except InputError as error:
        raise InputError(f"{error} Convert it with a --wrapper.") from None


def has_mask_method(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether the environment or a wrapper of it has a method `action_masks`."""
    return env.has_wrapper_attr(masks.METHOD) and callable(env.get_wrapper_attr(masks.METHOD))


def time_limit_of(env: Any, task: Task) -> int | None:
    """The least of the task's limit and those that the environment or its wrappers state."""
    limits = [x.spec and x.spec.max_episode_steps for x in layers_of(env)]
    return min(filter(None, [task.max_episode_steps, *limits]), default=None)


class InfoWatch:
    """Warns once of what the first episode's infos lack, or hold in vain."""

    def __init__(self, task: Task) -> None:
        self._task, self._seen, self._watching = task, set[str](), True
        self.looks_for_mask = False  # set it if a reset had none

    def note(self, info: Mapping[str, Any], ended: bool) -> None:
        """Notes the keys of a step's info."""
        if not self._watching:
            return
        self._seen.update(info)
        self._watching, env = not ended, self._task.env
        if ended and (typo := unknown_info(self._task.log_info, self._seen, env)):
            say(f"Warning: {typo} It counts as 0 wherever it is missing.")  # it may be rare
        if self.looks_for_mask and masks.KEY in info:
            self.looks_for_mask = False
            say(f"Warning: the action mask of {env} is not used, since the info of reset has none.")
