"""The suites of JAX environments, with MuJoCo Playground in the back end's protocol."""

import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import spaces

from jaxrl.core import Array, PyTree
from jaxrl.envs import global_random
from jaxrl.envs.envpool.registry import GL_ADVICE
from jaxrl.envs.jax import gymnax as jax_gymnax
from jaxrl.envs.jax.env import as_users_code
from jaxrl.errors import InputError, require
from jaxrl.user_code.names import resolve


def _gymnax_task(name: str, /, **options: Any) -> jax_gymnax.Gymnax:
    make = partial(_imported("gymnax", "gymnax").make, name)
    return jax_gymnax.with_options(f"gymnax/{name}", make, **options)


class Playground:
    """A Playground task. An option is an entry of its config, with dots between the levels."""

    reset_is_slow = True  # it runs the simulator, like a step

    def __init__(self, name: str, /, **options: Any) -> None:
        registry = _playground()
        config = registry.get_default_config(name)
        paths = jax.tree.leaves_with_path(config.to_dict(), lambda x: not isinstance(x, dict))
        self.option_names = [jax.tree_util.keystr(x, simple=True, separator=".") for x, _ in paths]
        jax_gymnax.require_known(f"playground/{name}", options, self.option_names)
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


class Suite(NamedTuple):
    """A package of JAX environments."""

    ids: Callable[[], Sequence[str]]  # its own names of its tasks
    make: Callable[..., Any]  # from such a name and options


SUITES = {
    "gymnax": Suite(lambda: list(_imported("gymnax", "gymnax").registered_envs), _gymnax_task),
    "playground": Suite(lambda: list(_playground().ALL_ENVS), Playground),
}


def constructor_of(env_id: str) -> Callable[..., Any]:
    """The function or class that the environment `suite/Name` or `module:Name` comes from."""
    return resolve(env_id, "environment") if ":" in env_id else _of_suite(*env_id.split("/", 1))


def construct(env_id: str, options: dict[str, Any]) -> Any:
    """Makes an environment, alike in every process, in the protocol of the JAX back end."""
    constructor = constructor_of(env_id)
    if jax_gymnax.is_gymnax_class(constructor):
        constructor = partial(jax_gymnax.with_options, env_id, constructor)
    elif size := inspect.signature(constructor).parameters.get("num_envs"):  # of a vector
        options = ({"num_envs": 1} if size.default is size.empty else {}) | options
    with global_random.seeded(0):
        return jax_gymnax.adapted(as_users_code(constructor)(**options))


@cache
def _of_suite(suite: str, name: str) -> Callable[..., Any]:
    return partial(SUITES[suite].make, name)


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
