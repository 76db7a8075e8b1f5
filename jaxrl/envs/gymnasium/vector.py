"""A user's Gymnasium vector environment, in any autoreset mode, as a pool.

A pool starts a game in the step after the last one's end, and ignores that step's action. Only the
mode NEXT_STEP does so itself. In the others no environment can sit out a step, so one whose game
has ended plays a step that is ignored, and is then reset through Gymnasium's `reset_mask`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from jaxrl.envs import global_random
from jaxrl.envs.batches import select, take
from jaxrl.envs.convert import masks
from jaxrl.envs.convert.actions import Actions
from jaxrl.envs.convert.nesting import value_at
from jaxrl.envs.gymnasium import autoreset
from jaxrl.envs.gymnasium.base import CheckedPool
from jaxrl.envs.gymnasium.checks import checked_result
from jaxrl.envs.gymnasium.make import takes_num_envs
from jaxrl.envs.gymnasium.parameters import WatchedOptions, for_constructor
from jaxrl.envs.pool import EnvStep, PoolSettings, numbers_in, read_logged, read_success
from jaxrl.envs.task import Task
from jaxrl.errors import InputError, require
from jaxrl.process.jax_settings import users_settings


class VectorPool(CheckedPool):
    """The first `len(seeds)` environments of a vector. Any others play idle actions, unseen."""

    def __init__(self, task: Task, seeds: Sequence[int], settings: PoolSettings, env: Any) -> None:
        _require_suitable(task, settings, env.num_envs, len(seeds))
        super().__init__(task, seeds, settings, env, "single_")
        self._env, self._size = env, env.num_envs
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._has_copies = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self.most_at_once = None if takes_num_envs(task) else self._size
        self.shares_seed = not self._has_copies
        # Gymnasium gives a seed to each copy of an environment, and one to any other vector.
        self._seed: Any = np.resize(seeds, self._size).tolist() if self._has_copies else seeds[0]
        self._inspect()
        self._idle = np.stack([self.actions.idle] * self._size)
        self._streams = global_random.Streams([seeds[0] + 1])
        if settings.is_first and "autoreset_mode" not in env.metadata:
            self._try_to_an_end()

    def reset(self) -> EnvStep:
        """Starts a new game everywhere."""
        seed, self._seed = self._seed, None
        self._time = np.zeros(self._size, int)
        self._over, self._cut = np.zeros((2, self._size), bool)
        with self._streams.in_use(), users_settings():
            first = self._started(seed=seed)
        self._masks = first.action_mask  # of the vector's own state
        return take(first, np.arange(self.num_envs))

    def _step_pool(self, action: np.ndarray, envs: np.ndarray | None = None) -> EnvStep:
        """With `envs`, the others' games are given up."""
        over, envs = self._over, np.arange(self.num_envs) if envs is None else envs
        restart = self._cut if self._mode == AutoresetMode.NEXT_STEP else over
        if self._mode == AutoresetMode.DISABLED and over.any():  # or it refuses to step
            self._restart(over)
        actions, counts = self._idle_actions(), ~over[envs]
        actions[envs[counts]] = action[counts]
        result = self._env.step(self.actions.as_native(actions))
        obs, reward, terminated, truncated, info = checked_result("step", result, self._name)
        terminated, truncated = (self._column("flags", x, bool) for x in (terminated, truncated))
        step = self._outcome(obs, reward, terminated, truncated, info)
        self._masks = step.action_mask
        if self._mode == AutoresetMode.NEXT_STEP and (idle := over & ~restart).any():
            autoreset.require_idle(self._name, idle, step.reward, terminated, truncated)
        if self._mode == AutoresetMode.SAME_STEP and (ended := terminated | truncated).any():
            step = self._with_final(step, ended, info)
        if restart.any():
            step = select(restart, self._restart(restart), step)
        self._time = np.where(over, 0, self._time + 1)
        ended = step.terminated | step.truncated
        self._cut = (self._time == self._task.max_episode_steps) & ~ended
        self._over = ended | self._cut
        self._check_info({**info, **info.get("final_info", {})}, self._over.any())
        return take(step._replace(truncated=step.truncated | self._cut), envs)

    def render(self) -> np.ndarray:
        """Draws the first environment as [H, W, 3] bytes."""
        try:
            frames = self._env.render()
        except NotImplementedError:
            frames = None
        return self._checked_frame(None if frames is None else frames[0])

    def close(self) -> None:
        """Closes the vector."""
        self._env.close()
        global_random.give_back()

    def _try_to_an_end(self) -> None:
        """Refuses a vector that states no autoreset mode, unless it behaves as NEXT_STEP."""
        highest = np.full(
            (self._size, *self.actions.space.shape), self.actions.space.size, np.float32
        )
        others = np.asarray(self.actions.legalise(highest))  # type: ignore[arg-type]

        def step(usual: bool) -> Sequence[Any]:
            action = self.actions.as_native(self._idle if usual else others)
            return checked_result("step", self._env.step(action), self._name)

        if not self.actions.mask:  # or these actions may be illegal
            autoreset.require_next_step(self._env, self._name, self._seed, step)

    def _inspect(self) -> None:
        """Resets the vector, to see whether it has an action mask and heeds a `reset_mask`."""
        self._env.reset(seed=self._seed)
        needs_mask = self._mode != AutoresetMode.NEXT_STEP or self._task.max_episode_steps
        options = WatchedOptions({"reset_mask": np.ones(self._size, bool)} if needs_mask else {})
        obs, info = checked_result("reset", self._env.reset(options=options or None), self._name)
        require(
            not options.unread,
            f"{self._name} ignores reset(options={{'reset_mask': flags}}), which --max-episode-"
            "steps and all autoreset modes but NEXT_STEP need. Let it reset only the environments "
            "that are flagged.",
        )
        space = self.actions.native
        self.observations.checked(take(obs, 0), self._name)
        if not masks.is_wanted(self._task, space):
            return
        vector = self._env.unwrapped

        def has_method(name: str) -> bool:
            in_copies = self._has_copies and name == masks.METHODS[0]
            return callable(getattr(vector, name, None)) or (
                in_copies and vector.call("has_wrapper_attr", name)[0]
            )

        if mask := masks.find(space, obs, info, has_method, is_batch=True):
            shape = self._given_masks(mask, obs, info).shape[1:]
            self.actions = Actions(space, mask._replace(shape=shape))
        self._refuses_mask = not mask

    def _given_masks(self, mask: masks.Mask, obs: Any, info: Any) -> np.ndarray:
        vector, (source, shape, _) = self._env.unwrapped, mask
        given = mask.read(
            obs, info, vector.call if self._has_copies else lambda x: getattr(vector, x)()
        )
        given = [None] * self._size if given is None else given
        if isinstance(given, np.ndarray) and given.dtype != object:
            return given
        if source == "obs" or isinstance(given, Mapping):  # each part has the batch
            given = [take(given, i) for i in range(self._size)]
        space = self.actions.native
        return np.stack([np.ones(shape) if x is None else masks.as_array(space, x) for x in given])

    def _idle_actions(self) -> np.ndarray:
        """The actions for steps that are ignored. Each is legal in its environment's state."""
        return self._idle.copy() if self._masks is None else self.actions.first_allowed(self._masks)

    def _restart(self, flags: np.ndarray) -> EnvStep:
        first = self._started(options={"reset_mask": flags.copy()})
        self._masks = select(flags, first.action_mask, self._masks)
        return first

    def _started(self, **arguments: Any) -> EnvStep:
        obs, info = checked_result("reset", self._env.reset(**arguments), self._name)
        no = np.zeros(self._size, bool)
        return self._outcome(obs, no, no, no, info)

    def _with_final(self, step: EnvStep, ended: np.ndarray, info: Any) -> EnvStep:
        """The step with the observations and infos with which its games `ended`."""
        require(
            "final_obs" in info,
            f'{self._name} resets in the same step, so it must give info["final_obs"].',
        )
        final = self._from_info(info.get("final_info", info), step.reward)
        last = step._replace(**final)
        if step.action_mask is not None:
            mask, source = self.actions.mask, info.get("final_info", {})
            assert mask
            # A method would give the next game's mask, so then every action counts as legal.
            given = np.ones((self._size, *mask.shape))
            if mask.source == "info":
                given = self._given_masks(mask, None, source)
            for i in np.flatnonzero(ended) if mask.source == "obs" else ():
                given[i] = masks.as_array(
                    self.actions.native, value_at(info["final_obs"][i], mask.place)
                )
            last = last._replace(action_mask=self.actions.read_masks(given))
        step = select(ended, last, step)
        for i in np.flatnonzero(ended):
            obs = self.observations.checked(info["final_obs"][i], self._name)
            for column, row in zip(*map(jax.tree.leaves, (step.obs, obs)), strict=True):
                column[i] = row
        return step

    def _outcome(self, obs: Any, paid: Any, terminated: Any, truncated: Any, info: Any) -> EnvStep:
        reward, mask = self._column("reward", paid, np.float32), self.actions.mask
        given = mask and self._given_masks(mask, obs, info)
        return EnvStep(
            obs=self.observations.convert(jax.tree.map(np.asarray, obs)),
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            lives=np.zeros(self._size, np.int32),
            action_mask=mask and self.actions.read_masks(given),
            **self._from_info(info, reward),
        )

    def _from_info(self, info: Mapping[str, Any], reward: np.ndarray) -> dict[str, Any]:
        """The fields of a step that an info gives. Its `_key` says which environments set `key`."""
        stated = info.get("_raw_reward", "raw_reward" in info)
        score = np.where(stated, info.get("raw_reward", 0), reward).astype(np.float32)
        rows = None
        if self._settings.info:
            numbers = {k: x for k, x in numbers_in(info).items() if x.shape[:1] == reward.shape}
            shown = {k: numbers.get(f"_{k}", np.ones(self._size)) for k in numbers if k[:1] != "_"}
            rows = np.array(
                [{k: numbers[k][i] for k in shown if shown[k][i]} for i in range(self._size)]
            )
        logged = read_logged(info, self._task.log_info, reward.shape)
        success = read_success(info, reward.shape)
        return {"score": score, "success": success, "info": rows, "logged": logged}

    def _column(self, what: str, given: Any, dtype: type) -> np.ndarray:
        x = np.asarray(given)
        if x.dtype.kind not in "biuf" or x.size != self._size:
            raise InputError(
                f"The {what} of {self._name} must have one value for each of its {self._size} "
                f"environments, not the shape {x.shape}."
            )
        return x.astype(dtype).reshape(self._size)


def _require_suitable(task: Task, settings: PoolSettings, size: int, needed: int) -> None:
    parameters = settings.parameters
    obstacles = {
        "--wrapper": task.wrapper,
        "--transform.action-repeat": task.transform.action_repeat > 1,
        "reset. or call. parameters": len(for_constructor(parameters)) < len(parameters),
    }
    found = " or ".join(name for name, present in obstacles.items() if present)
    require(not found, f"A vector environment takes no {found}. Do that within {task.env} instead.")
    require(
        size >= needed,
        f"{task.env} makes {size} environments, and {needed} are needed. Give it an argument "
        f"num_envs, or use --num-envs {size}.",
    )
