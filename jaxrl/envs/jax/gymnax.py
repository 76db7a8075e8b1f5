"""gymnax's tasks, and a user's own on its classes, in the protocol of the JAX back end."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Array, PyTree
from jaxrl.envs.jax.drawings import CLASSIC_CONTROL, draw_lines
from jaxrl.errors import near_matches, require

STICKY = "sticky_actions"


def is_gymnax_class(made: Any) -> bool:
    """Whether this is a subclass of gymnax's `Environment`."""
    base = getattr(sys.modules.get("gymnax.environments.environment"), "Environment", ())
    return isinstance(made, type) and issubclass(made, base)


def is_gymnax_vector(made: Any) -> bool:
    """Whether this is gymnax's own vector wrapper. A subclass may step otherwise."""
    wrappers = sys.modules.get("gymnax.wrappers.gym")
    return type(made) is getattr(wrappers, "GymnaxToVectorGymWrapper", None)


def adapted(made: Any) -> Any:
    """Wraps what a user's constructor returned in `Gymnax`, if it is one of gymnax's classes."""
    if is_gymnax_vector(made):  # it resets in the same step, and cannot leave one environment out
        made = made._env, made.env_params
    env, *params = made if isinstance(made, tuple) and len(made) == 2 else [made]
    is_gymnax = hasattr(env, "step_env") and hasattr(env, "default_params")
    return Gymnax(env, *params or [env.default_params]) if is_gymnax else made


def with_options(name: str, make: Callable[..., Any], /, **options: Any) -> "Gymnax":
    """Makes a task. An option is one of its parameters, or else its constructor's argument."""

    def made(**arguments: Any) -> tuple[Any, Any]:
        found = make(**arguments)
        return found if isinstance(found, tuple) else (found, found.default_params)

    kind = make if isinstance(make, type) else type(made()[0])
    takes = inspect.signature(kind).parameters
    env, params = made(**{k: x for k, x in options.items() if k in takes})
    fields = [field.name for field in dataclasses.fields(params)]
    known = [*fields, *takes, *([STICKY] if name.endswith("-MinAtar") else [])]
    require_known(name, options, known)
    params = params.replace(**{k: x for k, x in options.items() if k in fields})
    sticky = 0 if STICKY in (*fields, *takes) else options.get(STICKY, 0)
    task = Gymnax(env, params, name.removeprefix("gymnax/"), sticky)
    task.option_names = known
    return task


def require_known(env_id: str, options: dict[str, Any], known: list[str]) -> None:
    """Refuses an option that the environment does not have."""
    for option in options:
        require(
            option in known,
            f"{env_id} has no option {option!r}.{near_matches(option, known)} It has "
            f"{', '.join(known)}.",
        )


class Gymnax:
    """A gymnax environment with its parameters. `sticky` is the chance that an action repeats."""

    def __init__(self, env: Any, params: Any, name: str = "", sticky: float = 0.0) -> None:
        from gymnax.environments import environment, spaces

        require(
            isinstance(sticky, int | float) and 0 <= sticky <= 1,
            f"{STICKY} takes a chance between 0 and 1, not {sticky!r}.",
        )
        self._env, self._params, self._name, self._sticky = env, params, name, sticky
        # A wrapper's work, or a subclass's own, would be missed beneath `step`.
        self._is_plain = type(env).__module__.startswith("gymnax.environments") or all(
            getattr(type(env), x, None) is getattr(environment.Environment, x)
            for x in ("step", "reset", "is_truncated")
        )
        self.observation_space = spaces.gymnax_space_to_gym_space(env.observation_space(params))
        self.action_space = spaces.gymnax_space_to_gym_space(env.action_space(params))
        self.max_episode_steps = int(params.max_steps_in_episode)
        self.render_fps = CLASSIC_CONTROL[name].rate if name in CLASSIC_CONTROL else 15
        self.option_names: list[str] = []
        for method in "compute_reward", "compute_terminated":
            if hasattr(env, method):
                setattr(self, method, getattr(env, method))

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        """The first state and observation of an episode."""
        env, params = self._env, self._params
        obs, state = (
            env.reset_env(key, params) if self._is_plain else type(env).reset(env, key, params)
        )
        return (state, jnp.int32(0)) if self._sticky else state, obs

    def step(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        """The next state, observation, reward, terminated, truncated and info."""
        if not self._sticky:
            return self._step(state, action, key)
        # A key's own bits are a fresh draw, and the game sees only what it hashes from them.
        (state, last), draw = state, jax.random.key_data(key)[0] >> 8
        action = jnp.where(draw < round(self._sticky * 2**24), last, action)
        state, *outcome = self._step(state, action, key)
        return (state, action), *outcome

    def render(self, state: PyTree) -> np.ndarray | None:
        """A line drawing of a classic control task, or None for the others."""
        scene = CLASSIC_CONTROL.get(self._name)
        return draw_lines(scene, state) if scene else None

    def _step(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        env, params = self._env, self._params
        if self._is_plain:  # beneath its `step`, which resets at once, and without its time limit
            obs, state, reward, terminated, info = env.step_env(key, state, action, params)
            return state, obs, reward, terminated, False, info
        _, state, reward, *flags, info = type(env).step(env, key, state, action, params)
        return state, info["final_observation"], reward, *flags, info
