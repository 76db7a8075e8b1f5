"""gymnax and MuJoCo Playground, adapted to the protocol of the JAX back end."""

import contextlib
import dataclasses
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from jaxrl.core import Array, PyTree
from jaxrl.envs.backends.jax_drawings import CLASSIC_CONTROL, draw_lines
from jaxrl.envs.registry import GL_ADVICE
from jaxrl.errors import InputError, near_matches, require
from jaxrl.user_names import resolve


class Gymnax:
    """A gymnax task. An option is one of its parameters, or else its constructor's argument."""

    @staticmethod
    def ids() -> Sequence[str]:
        """The suite's own names of its tasks."""
        return list(_imported("gymnax", "gymnax").registered_envs)

    def __init__(self, name: str, /, **options: Any) -> None:
        gymnax = _imported("gymnax", "gymnax")
        env, params = gymnax.make(name)
        fields = [field.name for field in dataclasses.fields(params)]
        self.option_names = [*fields, *inspect.signature(type(env)).parameters]
        _require_known(f"gymnax/{name}", options, self.option_names)
        if arguments := {k: v for k, v in options.items() if k not in fields}:
            env, params = gymnax.make(name, **arguments)
        self._env, self._name = env, name
        self._params = params = params.replace(**{k: v for k, v in options.items() if k in fields})
        as_gymnasium = gymnax.environments.spaces.gymnax_space_to_gym_space
        self.observation_space = as_gymnasium(env.observation_space(params))
        self.action_space = as_gymnasium(env.action_space(params))
        self.max_episode_steps = int(params.max_steps_in_episode)
        self.render_fps = CLASSIC_CONTROL[name].rate if name in CLASSIC_CONTROL else 15

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        """The first state and observation of an episode."""
        obs, state = self._env.reset_env(key, self._params)
        return state, obs

    def step(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        """The next state, observation, reward, terminated, truncated and info."""
        # Beneath its `step`, which resets at once, and without its time limit.
        obs, state, reward, terminated, info = self._env.step_env(key, state, action, self._params)
        return state, obs, reward, terminated, False, info

    def render(self, state: PyTree) -> np.ndarray | None:
        """A line drawing of a classic control task, or None for the others."""
        scene = CLASSIC_CONTROL.get(self._name)
        return draw_lines(scene, state) if scene else None


class Playground:
    """A Playground task. An option is an entry of its config, with dots between the levels."""

    reset_is_slow = True  # it runs the simulator, like a step

    @staticmethod
    def ids() -> Sequence[str]:
        """The suite's own names of its tasks."""
        return list(_playground().ALL_ENVS)

    def __init__(self, name: str, /, **options: Any) -> None:
        registry = _playground()
        config = registry.get_default_config(name)
        paths = jax.tree.leaves_with_path(config.to_dict(), lambda x: not isinstance(x, dict))
        self.option_names = [jax.tree_util.keystr(x, simple=True, separator=".") for x, _ in paths]
        _require_known(f"playground/{name}", options, self.option_names)
        # Its default, Warp, shares buffers between environments, and has no quick form on a CPU.
        config.update_from_flattened_dict({"impl": "jax"} | options)
        require(config.impl == "jax", "jaxrl runs Playground with impl=jax only.")
        require(
            config.get("action_repeat", 1) == 1,
            "Playground leaves action_repeat to its trainer. Use --transform.action-repeat.",
        )
        with contextlib.redirect_stdout(sys.stderr):  # a robot's first use downloads its model
            self._env = env = registry.load(name, config)
        self._renderer: Any = None
        self.observation_space = _unbounded(jax.eval_shape(env.reset, jax.random.PRNGKey(0)).obs)
        self.action_space = spaces.Box(-1, 1, (env.action_size,))
        self.max_episode_steps, self.render_fps = config.episode_length, 1 / env.dt

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        """The first state and observation of an episode."""
        state = self._env.reset(jax.random.key_data(key))
        return state, state.obs

    def step(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        """The next state, observation, reward, terminated, truncated and info."""
        state = self._env.step(state, action)
        return state, state.obs, state.reward, state.done > 0, False, state.metrics

    def render(self, state: PyTree) -> np.ndarray:
        """The view of the model's first camera."""
        import mujoco

        model = self._env.mj_model
        try:  # the suite's own method opens a renderer for each frame, which takes far longer
            self._renderer = self._renderer or mujoco.Renderer(model, 240, 320)
        except (mujoco.FatalError, AttributeError, ImportError, RuntimeError) as error:
            raise InputError(
                f"MuJoCo cannot draw here ({error}). Unset MUJOCO_GL if you set it. {GL_ADVICE}"
            ) from error
        data = mujoco.MjData(model)
        for field in "qpos", "qvel", "mocap_pos", "mocap_quat":
            setattr(data, field, getattr(state.data, field))
        mujoco.mj_forward(model, data)
        self._renderer.update_scene(data, camera=0 if model.ncam else -1)
        return self._renderer.render()


SUITES: dict[str, type[Gymnax] | type[Playground]] = {"gymnax": Gymnax, "playground": Playground}


def constructor_of(env_id: str) -> Callable[..., Any]:
    """What makes the environment `suite/Name` or `module:Name` from its options."""
    if ":" not in env_id:
        return _of_suite(*env_id.split("/", 1))
    return resolve(env_id, "environment")


@cache
def _of_suite(suite: str, name: str) -> Callable[..., Any]:
    return partial(SUITES[suite], name)


def _require_known(env_id: str, options: dict[str, Any], known: list[str]) -> None:
    for option in options:
        require(
            option in known,
            f"{env_id} has no option {option!r}.{near_matches(option, known)} It has "
            f"{', '.join(known)}.",
        )


def _unbounded(obs: PyTree) -> spaces.Space[Any]:
    if isinstance(obs, dict):
        return spaces.Dict({key: _unbounded(x) for key, x in obs.items()})
    return spaces.Box(-np.inf, np.inf, obs.shape)


def _playground() -> Any:
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # read at import; it draws with no display
    try:
        return _imported("mujoco_playground", "playground").registry
    except AttributeError as error:  # how PyOpenGL fails without EGL, or in an old release
        if "egl" not in str(error).lower():
            raise
        raise InputError(
            f"MuJoCo cannot load EGL ({error}). To train without videos, set MUJOCO_GL=disable. "
            f"For videos: pip install --upgrade pyopengl. {GL_ADVICE}"
        ) from error


def _imported(module: str, extra: str) -> Any:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for --json
            return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f'{extra}/ ids need an extra ({error}). In the checkout: pip install ".[{extra}]"'
        ) from error
