"""The interface that every back end implements."""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import jax
import numpy as np

from jaxrl.core import Array, PyTree
from jaxrl.envs.convert.actions import Actions
from jaxrl.envs.convert.observations import Observations
from jaxrl.errors import InputError


class EnvStep(NamedTuple):
    """One step of every environment: NumPy or traced arrays that lead with [B]."""

    obs: PyTree
    reward: Any  # after the user's wrapper
    score: Any  # the raw reward
    terminated: Any
    truncated: Any
    lives: Any  # 0 outside Atari
    success: Any  # int8: 1 at the goal and 0 elsewhere, or NO_GOAL
    info: Any = None  # if asked for: an array of dicts, with the entries that are numbers
    action_mask: Any = None  # in the agent's form, if the environment has one
    logged: Any = None  # with --log-info: a dict of those entries of the info

    def added_to(self, earlier: "EnvStep") -> "EnvStep":
        """This step, with the rewards and logged numbers of an earlier one added to its own."""
        own, others = ((x.reward, x.score, x.logged) for x in (self, earlier))
        reward, score, logged = jax.tree.map(operator.add, own, others)
        return self._replace(reward=reward, score=score, logged=logged)


class PoolSettings(NamedTuple):
    """What a pool does beyond its task."""

    threads: int | None = None
    pools: int = 1  # that share the CPUs, if `threads` is None
    render: Literal["fast", "full"] | None = None
    info: bool = False
    parameters: Mapping[str, Any] = {}  # of the environment, such as its gravity
    workers: int = 0  # processes that step Gymnasium's environments
    is_first: bool = False  # of a new run, so that slow checks are due


NO_GOAL = -1
UNKNOWN_RATE = 30.0  # steps per second, of an environment that states none


def numbers_in(info: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Copies the entries of an info that are numbers, or arrays or flat lists of them."""
    arrays = {
        str(key): np.array(value)
        for key, value in info.items()
        if not isinstance(value, list | tuple) or all(map(np.isscalar, value))
    }
    return {key: x for key, x in arrays.items() if x.dtype.kind in "biuf"}


def read_success(info: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
    """Reads an info's `success` or `is_success`, or gives NO_GOAL if neither is one number."""
    for key in "success", "is_success":
        flag = info.get(key)
        flag = flag if isinstance(flag, jax.Array) else np.asarray(flag)
        if flag.dtype.kind in "biuf" and flag.size == math.prod(shape):
            return (flag > 0).astype(np.int8).reshape(shape)
    return np.full(shape, NO_GOAL, np.int8)


def read_logged(
    info: Mapping[str, Any], keys: Sequence[str], shape: tuple[int, ...], xp: Any = np
) -> dict[str, Any] | None:
    """Reads the entries of --log-info as floats. One that this step lacks counts as 0."""
    logged = {}
    for key in keys:
        x = info.get(key)
        x = np.zeros(shape) if x is None else x if isinstance(x, jax.Array) else np.asarray(x)
        if x.dtype.kind not in "biuf" or x.size != math.prod(shape):
            raise InputError(
                f"--log-info takes entries that are one number, and {key} is {x.dtype} of shape "
                f"{x.shape[len(shape) :]}."
            )
        logged[key] = xp.asarray(x).astype(np.float32).reshape(shape)
    return logged or None


def unknown_info(keys: Sequence[str], known: Collection[str], env: str) -> str:
    """A sentence on the first key of --log-info that is not a known one, or an empty string."""
    for key in keys:
        if key not in known:
            others = ", ".join(sorted(map(str, known))) or "no entries"
            return f"--log-info: the info of {env} has no {key!r}. It has {others}."
    return ""


class TracedEnv(NamedTuple):
    """A pool's environments as functions for use under `jax.jit`."""

    state: PyTree  # the first. For EnvPool it is only a handle, and stepping changes the pool
    step: Callable[[PyTree, Array], tuple[PyTree, EnvStep]]  # takes legal actions
    reset: Callable[[PyTree], tuple[PyTree, EnvStep]] | None = None  # only if `state` is all of it
    # A simulator that steps in the background has `step` in two parts too.
    send: Callable[[PyTree, Array], PyTree] | None = None
    recv: Callable[[PyTree], tuple[PyTree, EnvStep]] | None = None
    halves: tuple["TracedEnv", ...] = ()  # of half-pools; `state` has an entry for each

    @classmethod
    def in_two_parts(
        cls, state: PyTree, send: Callable[..., PyTree], recv: Callable[..., PyTree]
    ) -> "TracedEnv":
        """The environments whose step is `send`, and then `recv`."""
        return cls(state, lambda state, action: recv(send(state, action)), None, send, recv)


class Pool(Protocol):
    """Environments that step together and play whole games.

    The step after a game's end ignores its action and returns the next game's first observation.
    """

    num_envs: int
    time_limit: int | None
    observations: Observations
    actions: Actions
    stepping_thread: int | None  # the system's id, if one thread of its own does all the stepping

    def reset(self) -> EnvStep:
        """Starts a new game everywhere. It comes before the first step."""

    def step(self, action: np.ndarray, envs: np.ndarray | None = None) -> EnvStep:
        """Plays what `actions.legalise` returned. With `envs`, in those environments only."""

    def traced(self) -> TracedEnv | None:
        """Returns the environments for a compiled rollout, or None if stepping needs Python."""

    def render(self) -> np.ndarray:
        """Draws the first environment as [H, W, 3] bytes."""

    def frame_rate(self) -> float:
        """Returns the steps per second of real time."""

    def close(self) -> None:
        """Releases the environments."""
