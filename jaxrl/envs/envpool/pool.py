"""EnvPool's C++ environments."""

import itertools
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from jaxrl.core import Array, PyTree
from jaxrl.envs.batches import take
from jaxrl.envs.convert import masks
from jaxrl.envs.convert.actions import Actions
from jaxrl.envs.convert.nesting import parts_of
from jaxrl.envs.convert.observations import Observations
from jaxrl.envs.envpool import mujoco_models, taxi, vizdoom
from jaxrl.envs.envpool.frame_rates import envpool_frame_rate
from jaxrl.envs.envpool.lockstep import Link
from jaxrl.envs.envpool.options import caveats_of, default_options, opening, pool_arguments
from jaxrl.envs.envpool.registry import GL_ADVICE, families, import_envpool, is_atari
from jaxrl.envs.pool import (
    EnvStep,
    Pool,
    PoolSettings,
    TracedEnv,
    numbers_in,
    read_logged,
    read_success,
    unknown_info,
)
from jaxrl.envs.sketch import sketch
from jaxrl.envs.task import MAX_EPISODE_STEPS, Task
from jaxrl.errors import InputError, require
from jaxrl.ops import switch
from jaxrl.ops.wide import in_64_bits
from jaxrl.process.machine import available_cpus, thread_ids

# A step of these costs less than handing it to a second thread.
_CHEAP_FAMILIES = ("classic_control", "toy_text")
_NUMBERS = itertools.count()  # of traced pools


class EnvPool(Pool):
    """A pool of EnvPool's C++ environments, which its own threads step."""

    caveats: list[str]  # `traced` may add one, which the wrappers that share the list then have too

    def __init__(
        self, task: Task, seeds: Sequence[int], settings: PoolSettings, **own: Any
    ) -> None:
        """`own` holds jaxrl's own arguments for EnvPool, which need no check."""
        self.num_envs = len(seeds)
        self._env_id = task.env
        self._atari = is_atari(task.env)
        self._ram = self._atari and task.atari.ram
        self._keeps_info, self.caveats = settings.info, caveats_of(task)
        self._scratch = tempfile.TemporaryDirectory()
        cheap = families()[task.env] in _CHEAP_FAMILIES
        threads = settings.threads or (1 if cheap else max(available_cpus() // settings.pools, 1))
        threads, arguments = min(threads, self.num_envs), pool_arguments(task)
        envpool, others = import_envpool(), thread_ids()
        with opening(task.env):
            self._pool = envpool.make_gymnasium(
                task.env,
                num_envs=self.num_envs,
                num_threads=threads,
                seed=list(seeds),  # one number n would seed environment i with n + i
                render_mode="rgb_array" if settings.render else None,
                **arguments | (own or self._scratch_files(settings, arguments)),
            )
        # EnvPool starts its workers last.
        self.stepping_thread = max(thread_ids() - others, default=None) if threads == 1 else None
        limit = self._pool.config["max_episode_steps"]
        self.time_limit = limit if 0 < limit < MAX_EPISODE_STEPS else None
        with warnings.catch_warnings(action="ignore"):  # about the precision of its own bounds
            observed, action = self._pool.observation_space, self._pool.action_space
        self.observations = Observations(
            spaces.Box(0, 255, (128,), np.uint8) if self._ram else observed
        )
        self.actions = actions_of(task, observed, action, self._pool.spec)
        self._logged = task.log_info
        require(not (typo := unknown_info(task.log_info, _info(self._pool.spec), task.env)), typo)

    def reset(self, envs: np.ndarray | None = None) -> EnvStep:
        """Starts a new game everywhere, or in `envs`."""
        obs, info = self._pool.reset(envs if envs is None else envs.astype(np.int32))
        no = np.zeros(len(info["env_id"]), bool)
        return self._noted(self._outcome(obs, np.zeros(len(no)), no, no, info), envs)

    def step(self, action: np.ndarray, envs: np.ndarray | None = None) -> EnvStep:
        """Steps all environments, or those in `envs`."""
        result = self._pool.step(action, envs if envs is None else envs.astype(np.int32))
        return self._noted(self._outcome(*result), envs)

    def begin_step(self, action: Any) -> Callable[[], EnvStep]:
        """Begins a step in the background, and returns the function that waits for its outcome."""
        self._pool.send(np.asarray(action))
        return lambda: self._noted(self._outcome(*self._pool.recv()), None)

    def _noted(self, outcome: EnvStep, envs: np.ndarray | None) -> EnvStep:
        if envs is None or envs[0] == 0:
            self._latest = outcome.obs  # for `render`
        return outcome

    def traced(self) -> TracedEnv | None:
        """Returns the environments, as after `reset`, for a compiled rollout if EnvPool has one."""
        return self._traced

    @cached_property
    def _traced(self) -> TracedEnv | None:
        try:
            env = self._trace()
            if not switch.on_cpu():  # `xla` refuses no device, but has code only for CPU and CUDA
                idle = np.stack([self.actions.idle] * self.num_envs)
                jax.jit(env.step).lower(env.state, idle).compile()
        except RuntimeError as error:
            self.caveats.append(_why_not_compiled(error))
            return None
        return env

    def _trace(self) -> TracedEnv:
        number = next(_NUMBERS)
        # MuJoCo's buffers are float64. Without x64, here and in each call, they corrupt the heap.
        with jax.enable_x64(True):
            first_handle, pool_recv, pool_send, _ = self._pool.xla()

        # `in_64_bits` also hides the calls' effects from JAX, though not from XLA. JAX dispatches a
        # program with effects from Python, which takes longer than a short rollout. The calls are
        # kept all the same, since each passes on the handle that the rollout returns.
        @in_64_bits
        def send(link: Link, action: Array) -> Link:
            action = action.astype(self._pool.spec._action_spec[-1][0])
            return link._replace(handle=pool_send(link.handle, action))

        @in_64_bits
        def recv(link: Link) -> tuple[Link, EnvStep]:
            # For a GPU, JAX 0.11 repeats a call whose result goes straight into a scan's.
            handle, result = jax.lax.optimization_barrier(pool_recv(link.handle))
            step, info = self._outcome(*result), result[-1]
            stamp = info["env_id"], info["elapsed_step"], step.terminated | step.truncated
            return link._replace(handle=handle).received(number, *stamp), step

        link = Link(first_handle, np.full(self.num_envs, 1 ^ number, np.int32))
        return TracedEnv.in_two_parts(link, send, recv)

    def render(self) -> np.ndarray:
        """Draws the first environment, or sketches its observation if EnvPool cannot."""
        try:
            return np.asarray(self._pool.render()[0])
        except RuntimeError as error:
            if "not implemented" in str(error):
                return sketch(self.observations.space, take(self._latest, 0))
            advice = GL_ADVICE if "GL" in str(error) else "Evaluate it without --video."
            raise InputError(f"{self._env_id} cannot be drawn ({error}). {advice}") from error

    def frame_rate(self) -> float:
        """Returns the steps per second of real time."""
        return envpool_frame_rate(self._env_id, self._pool.config)

    def close(self) -> None:
        """Closes the environments and removes their scratch files."""
        self._pool.close()
        self._scratch.cleanup()

    def _scratch_files(self, settings: PoolSettings, arguments: dict[str, Any]) -> dict[str, str]:
        """Writes an edited model or a launcher, and returns the arguments that point to it."""
        family, fast = families()[self._env_id], settings.render == "fast"
        config = {**default_options(self._env_id), **arguments}
        scratch = Path(self._scratch.name)
        if family == "vizdoom":
            return vizdoom.in_folder(config, scratch)
        if not (fast or settings.parameters):
            return {}
        if family == "mujoco.gym":
            return mujoco_models.edited_gym(config, settings.parameters, fast, scratch)
        return mujoco_models.fast_dm_control(config, scratch) if family == "mujoco.dmc" else {}

    def _outcome(
        self, obs: PyTree, reward: Any, terminated: Any, truncated: Any, info: dict[str, Any]
    ) -> EnvStep:
        found = self.actions.mask
        mask = found and self.actions.read_masks(
            found.read(obs, info, lambda _: taxi.masks_of(obs))
        )
        obs = self.observations.convert(info["ram"] if self._ram else obs)
        reward = reward.astype(np.float32).reshape(len(terminated))
        lives = info["lives"] if self._atari else np.zeros(len(reward), np.int32)
        success = read_success(info, reward.shape)
        infos = None
        if self._keeps_info:
            columns = {key: x for key, x in numbers_in(info).items() if key != "env_id"}
            infos = np.array([{k: x[i] for k, x in columns.items()} for i in range(len(reward))])
        logged = read_logged(info, self._logged, reward.shape, reward.__array_namespace__())
        flags = terminated, truncated
        return EnvStep(obs, reward, reward, *flags, lives, success, infos, mask, logged)


def actions_of(task: Task, observed: Any, action: Any, spec: Any) -> Actions:
    """An EnvPool task's actions, with the mask that its observation or its info holds, if any."""
    if not masks.is_wanted(task, action):
        return Actions(action)
    if task.env.startswith("Taxi-v"):
        return Actions(action, masks.Mask("method", (int(action.n),)))
    sources: dict[masks.Source, Any] = {"obs": parts_of(observed) or {}, "info": _info(spec)}
    for source, specs in sources.items():
        for name in sorted(masks.NAMES & specs.keys()):
            shape = tuple(size for size in specs[name].shape if size != -1)
            return Actions(action, masks.Mask(source, shape, (name,)))
    return Actions(action)


def _info(spec: Any) -> dict[str, Any]:
    """The spec of each entry of the info."""
    arrays = spec.state_array_spec.items()
    return {key[5:]: x for key, x in arrays if key.startswith("info:") and "env_id" not in key}


def _why_not_compiled(error: Exception) -> str:
    cause, version = str(error).partition("\n")[0], import_envpool().__version__
    advice = f" EnvPool {version} needs a newer JAX than {jax.__version__}: upgrade it."
    return (
        "the environments are stepped from Python, which is slower, because EnvPool's step does "
        f"not compile here ({cause}).{advice if 'API version' in cause else ''}"
    )
