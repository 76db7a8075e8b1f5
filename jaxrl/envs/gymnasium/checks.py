"""Checks what a Gymnasium environment returns, and converts it where the meaning is clear."""

import copy
import inspect
import random
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from jaxrl.envs.convert.nesting import arrays_only
from jaxrl.envs.convert.observations import Observations
from jaxrl.errors import InputError, require

_RETURNS = {
    "reset": ("obs", "info"),
    "step": ("obs", "reward", "terminated", "truncated", "info"),
}
_SIGNATURES = {"reset": "reset(self, *, seed=None, options=None)", "render": "render(self)"}
_NUMBERS = float, np.floating, int
_MOMENTS = {"mean", "var"}
_OVERSHOOT = 0.05  # the fraction by which a renderer's floats may exceed a picture's range


def layers_of(env: Any) -> Iterator[Any]:
    """Each wrapper from the outermost on, and then the environment itself."""
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield env
        env = env.env
    yield env


def with_checks(env: gymnasium.Env[Any, Any], name: str) -> gymnasium.Env[Any, Any]:
    """Puts a check of the results beneath the wrappers of `gymnasium.make`, which unpack them."""
    *wrappers, bare = layers_of(env)
    require_signature(bare, "reset", name)
    if wrappers:
        wrappers[-1].env = _CheckedCalls(bare, name)
    return env


def require_signature(env: gymnasium.Env[Any, Any], method: str, name: str) -> None:
    """Refuses an environment or wrapper whose `reset` or `render` has the old Gym's arguments."""
    for layer in layers_of(env):
        own = inspect.signature(getattr(layer, method))
        try:
            own.bind(**{"seed": 0, "options": None} if method == "reset" else {})
            is_old = method == "render" and "mode" in own.parameters
        except TypeError:
            is_old = True
        require(
            not is_old,
            f"{name} needs Gymnasium's {_SIGNATURES[method]}, and {type(layer).__name__} has "
            f"{method}{own}."
            + ' Return a picture if self.render_mode is "rgb_array".'
            * (method == "render"),
        )


def require_spaces(env: Any, name: str, prefix: str = "") -> None:
    """Refuses an environment that does not declare both of its spaces as Gymnasium's."""
    for attribute in f"{prefix}observation_space", f"{prefix}action_space":
        space = getattr(env, attribute, None)
        require(
            isinstance(space, spaces.Space),
            f"{name} must set its {attribute} to one of gymnasium.spaces, such as spaces.Box or "
            f"spaces.Dict. It has {'none' if space is None else reprlib.repr(space)}.",
        )


def one_number(value: Any) -> float | None:
    """A value as a float, or None if it is not one number."""
    if isinstance(value, _NUMBERS):  # as most are, and this is quicker
        return float(value)
    array = np.asarray(value)
    return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None


class ScoreKeeper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sums the raw rewards under the user's wrapper, so that shaped ones never reach the logs."""

    unreported: float | None = 0.0  # None: the game pays several players at once

    def step(self, action: Any) -> Any:
        """Steps the environment and notes its reward."""
        result = self.env.step(action)
        if self.unreported is not None:
            reward = one_number(result[1])
            self.unreported = None if reward is None else self.unreported + reward
        return result

    def take(self, reward: float) -> float:
        """Returns the raw reward since the last call, or `reward` if several players are paid."""
        score, self.unreported = self.unreported, 0.0
        return reward if score is None else score


class CheckedObservations(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Checks observations before a user's wrapper gets them, and passes them on unchanged."""

    def __init__(self, env: gymnasium.Env[Any, Any], name: str) -> None:
        super().__init__(env)
        self._name = name

    @cached_property  # at the first reset, so that a wrapper can mend the space
    def _declared(self) -> Observations:
        return Observations(arrays_only(getattr(self.env, "observation_space", None)))

    def observation(self, observation: Any) -> Any:
        """Returns the observation, if it is what the environment declared."""
        self._declared.checked(observation, self._name)
        return observation


class _CheckedCalls(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Checks only how many values a call returns, since a wrapper may yet pick one player's."""

    def __init__(self, env: gymnasium.Env[Any, Any], name: str) -> None:
        super().__init__(env)
        self._name = name

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The environment's own, since a spec cannot name this wrapper's arguments."""
        return self.env.spec

    def reset(self, **kwargs: Any) -> Any:  # Gymnasium's own checker looks for this name
        return checked_result("reset", self.env.reset(**kwargs), self._name, object)

    def step(self, action: Any) -> Any:
        return checked_result("step", self.env.step(action), self._name, object)


def checked_result(method: str, result: Any, name: str, info: type = Mapping) -> Sequence[Any]:
    """Returns the values of a reset or a step, with an info of None as an empty dict.

    Refuses the old Gym API, in which a time limit cannot be told from an ending.
    """
    names = _RETURNS[method]
    if isinstance(result, (tuple, list)) and len(result) == len(names):
        if type(last := result[-1]) is dict:  # as most are, and this is quicker
            return result
        if last is None or isinstance(last, info):
            return *result[:-1], {} if last is None else last
    raise InputError(
        f"The {method} of {name} must return ({', '.join(names)}), where info is a dict, as in "
        f"Gymnasium and unlike the old Gym. It gave {reprlib.repr(result)}."
    )


def checked_flag(flag: Any, name: str) -> bool:
    """Converts a step's terminated or truncated to a bool, and refuses anything else."""
    require(
        (number := one_number(flag)) in (0, 1),
        f"The terminated and truncated of {name} must each be True or False, not "
        f"{reprlib.repr(flag)}.",
    )
    return bool(number)


def checked_frame(frame: Any, name: str) -> np.ndarray:
    """Converts a grey or colour picture, of bytes or of floats up to 1, to [H, W, 3] bytes."""
    x = np.asarray(frame)
    require(
        x.ndim in (2, 3) and x.size and x.dtype.kind in "biuf",
        f"{name} draws no rgb_array frames. Evaluate it without --video.",
    )
    shape, x = x.shape, np.atleast_3d(x)
    x = np.moveaxis(x, 0, -1) if x.shape[2] not in (1, 3, 4) else x
    white = 1 if x.max() < 2 else 255  # bytes below 2 would be black
    if (
        x.dtype.kind in "bf"
        and x.min() >= -_OVERSHOOT * white
        and x.max() <= 255 * (1 + _OVERSHOOT)
    ):
        x = np.clip(x * (255 / white), 0, 255)
    require(
        x.shape[2] in (1, 3, 4) and 0 <= x.min() <= x.max() <= 255,
        f"{name} must draw a picture [H, W, 3] of values from 0 to 255. It drew {shape}, from "
        f"{np.min(frame):g} to {np.max(frame):g}.",
    )
    return np.broadcast_to(x[..., :3], (*x.shape[:2], 3)).astype(np.uint8)


def unsaved_statistics(env: gymnasium.Env[Any, Any]) -> list[str]:
    """Names the wrappers whose running statistics shape what is seen or scored.

    No checkpoint holds those. A reward wrapper above a `ScoreKeeper` leaves the score alone.
    """
    *wrappers, bare = layers_of(env)
    found, scored = [], not any(isinstance(x, ScoreKeeper) for x in wrappers)
    for layer in wrappers:
        scored |= isinstance(layer, ScoreKeeper)
        own, name = vars(layer), type(layer).__name__
        runs = any("Running" in type(x).__name__ for x in own.values()) or own.keys() >= _MOMENTS
        if runs and own.get("_update_running_mean", True) and (scored or "Reward" not in name):
            found.append(name)
    copies = bare.envs if isinstance(bare, gymnasium.vector.SyncVectorEnv) else []
    return found + [x for one in copies[:1] for x in unsaved_statistics(one)]


def generator_states(env: Any) -> list[float]:
    """The next number of each random generator that an environment or its wrappers hold."""
    held = (x for layer in layers_of(env) for x in vars(layer).values())
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return [copy.deepcopy(x).random() for x in held if isinstance(x, kinds)]
