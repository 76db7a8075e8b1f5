"""The AntMaze of Nachum et al. 2018: EnvPool's Ant in a model file of ours, and a goal."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxrl.core import Array, PyTree
from jaxrl.envs.batches import take
from jaxrl.envs.convert.observations import Observations
from jaxrl.envs.envpool.mujoco_models import as_xml_file
from jaxrl.envs.envpool.options import default_options
from jaxrl.envs.envpool.pool import EnvPool
from jaxrl.envs.pool import EnvStep, PoolSettings, PoolWrapper, TracedEnv
from jaxrl.envs.task import Task
from jaxrl.errors import require

ID = "AntMaze-v0"
EPISODE_STEPS = 500
FAR_GOAL = 0, 16
GOAL_RANGE = -4.0, 20.0  # of x and of y in training, walls included
SUCCESS_RADIUS = 5.0


class _Goals(NamedTuple):
    key: Any  # [B, 2]; each environment's own, renewed with each episode
    over: Any


def for_evaluation(task: Task) -> tuple[str, ...]:
    """Returns the options that an evaluation adds to the run's: AntMaze's far goal."""
    return (f"goal={json.dumps(FAR_GOAL)}",) if task.env == ID and not task.options else ()


class AntMaze(PoolWrapper):
    """A pool of ants that must each walk to a goal in a maze.

    The reward is minus the distance to the goal, and nothing but time ends an episode.
    """

    def __init__(self, task: Task, seeds: Sequence[int], settings: PoolSettings) -> None:
        self._fixed_goal = _goal_option(task)
        config = dict(default_options("Ant-v5"))
        ant = replace(
            task,
            env="Ant-v5",
            env_option=(),
            max_episode_steps=task.max_episode_steps or EPISODE_STEPS,
        )
        ants = EnvPool(
            ant,
            seeds,
            settings,
            xml_file=as_xml_file(Path(__file__).with_suffix(".xml"), config),
            exclude_current_positions_from_observation=False,
            terminate_when_unhealthy=False,
            use_contact_force=False,
            post_constraint=False,
        )
        super().__init__(ants)
        sizes = {"observation": 27, "achieved_goal": 2, "desired_goal": 2}
        self.observations = Observations(
            spaces.Dict({name: spaces.Box(-np.inf, np.inf, (n,)) for name, n in sizes.items()})
        )
        keys = np.array([[0, seed] for seed in seeds], np.uint32)
        self._goals = _Goals(keys, np.ones(len(seeds), bool))
        self._jitted_judge = jax.jit(self._judge)

    def reset(self) -> EnvStep:
        """Starts a new episode everywhere, each with its goal."""
        self._goals.over[:] = True
        return self._judge_from_python(self._pool.reset(), slice(None))

    def step(self, action: np.ndarray, envs: np.ndarray | None = None) -> EnvStep:
        """Steps the ants, and pays each by its distance to its goal."""
        return self._judge_from_python(
            self._pool.step(action, envs), slice(None) if envs is None else envs
        )

    def traced(self) -> TracedEnv | None:
        """Returns the ants and their goals for a compiled rollout, if EnvPool has such a step."""
        ants: Any = self._pool.traced()
        if ants is None:
            return None

        def send(state: PyTree, action: Array) -> PyTree:
            return ants.send(state[0], action), state[1]

        def recv(state: PyTree) -> tuple[PyTree, EnvStep]:
            handle, outcome = ants.recv(state[0])
            goals, outcome = self._judge(state[1], outcome)
            return (handle, goals), outcome

        return TracedEnv.in_two_parts((ants.state, jax.tree.map(np.copy, self._goals)), send, recv)

    def _judge_from_python(self, outcome: EnvStep, envs: Any) -> EnvStep:
        before = take(self._goals, envs)
        after, judged = jax.device_get(self._jitted_judge(before, outcome._replace(info=None)))
        self._goals.key[envs], self._goals.over[envs] = after
        if outcome.info is not None:  # the rest is about the task of running
            infos = [
                {k: x for k, x in row.items() if k[:2] in ("x_", "y_")} for row in outcome.info
            ]
            for info, success in zip(infos, judged.success, strict=True):
                info["success"] = success
            judged = judged._replace(info=np.array(infos))
        return judged

    def _judge(self, goals: _Goals, outcome: EnvStep) -> tuple[_Goals, EnvStep]:
        renewed = jax.vmap(lambda key: jax.random.fold_in(key, 2**31))(goals.key)
        key = jnp.where(goals.over[:, None], renewed, goals.key)
        goal = jax.vmap(lambda key: jax.random.uniform(key, (2,), float, *GOAL_RANGE))(key)
        if self._fixed_goal is not None:
            goal = jnp.broadcast_to(self._fixed_goal, goal.shape)
        place = outcome.obs[:, :2]
        distance = jnp.linalg.norm(goal - place, axis=-1)
        reward = jnp.where(goals.over, 0.0, -distance)
        return _Goals(key, outcome.terminated | outcome.truncated), outcome._replace(
            obs={"observation": outcome.obs[:, 2:], "achieved_goal": place, "desired_goal": goal},
            reward=reward,
            score=reward,
            success=(distance <= SUCCESS_RADIUS).astype(jnp.int8),
        )


def _goal_option(task: Task) -> np.ndarray | None:
    if not (options := task.options):
        return None
    goal = options.pop("goal", None)
    require(
        not options
        and isinstance(goal, list)
        and len(goal) == 2
        and all(type(x) in (int, float) and abs(x) < 1e6 for x in goal),
        f"AntMaze has one option, such as goal=[16,0]. It got {' '.join(task.env_option)}.",
    )
    return np.array(goal, np.float32)
