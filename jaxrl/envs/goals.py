"""Computes an environment's reward for another goal than its own, for hindsight replay."""

import copy
import weakref
from collections.abc import Callable
from functools import partial, reduce, wraps
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from gymnasium import RewardWrapper
from gymnasium.vector import VectorEnv

from jaxrl.core import Spec
from jaxrl.envs.convert.nesting import value_at
from jaxrl.envs.envpool.options import default_options
from jaxrl.envs.gymnasium.checks import layers_of
from jaxrl.envs.gymnasium.make import make_env, wrap
from jaxrl.envs.gymnasium.parameters import reset_with
from jaxrl.envs.jax.env import as_users_code, in_users_precision
from jaxrl.envs.jax.suites import construct
from jaxrl.envs.make import interface_of
from jaxrl.envs.pool import PoolSettings
from jaxrl.envs.task import Task
from jaxrl.envs.tasks import ant_maze
from jaxrl.errors import InputError, require

# (achieved goals [N, ...], desired goals, the numbers of --log-info) -> the rewards [N], and where
# reaching the goal ends the episode, or False.
Judge: TypeAlias = Callable[[Any, Any, Any], tuple[Any, Any]]

TRIALS = 37  # pairs of goals, to see whether a user's method takes batches
MAZE_RADIUS = 0.45
PARKING_WEIGHTS = 1, 0.3, 0, 0, 0.02, 0.02  # of the position, the velocity and the heading
PARKED = -0.12  # a greater reward is a success


class Goals(NamedTuple):
    """How an environment rewards the reaching of a goal."""

    judge: Judge
    reward_scale: float = 1.0  # the transform's
    is_traceable: bool = True  # it can run inside a compiled update
    moves_endings: bool = True  # False: episodes end where they did, whatever the goal


def goals_of(task: Task, spec: Spec) -> Goals:
    """Finds the rule of a resolved task. Raises if hindsight cannot be used on it."""
    spaces = spec.obs if isinstance(spec.obs, dict) else {}
    space = spaces.get("achieved_goal")
    require(
        space is not None and space == spaces.get("desired_goal"),
        f"Hindsight needs observations with an achieved_goal and a desired_goal of one shape, as "
        f"FetchReach and parking have, and {task.env} has none. Choose such an --env, or use "
        "--agent.replay.hindsight off.",
    )
    require(
        task.transform.frame_stack == task.transform.action_repeat == 1
        and (task.backend != "envpool" or task.options.get("frame_stack", 1) == 1),
        "Hindsight computes one step's reward from one goal, so it goes with neither stacked "
        "frames nor --transform.action-repeat. Leave those out.",
    )
    scale = task.transform.reward_scale
    if task.backend == "envpool":
        return Goals(_of_envpool(task), scale)
    observations, is_traceable = interface_of(task).observations, task.backend == "jax"
    native = value_at(observations.native, ("achieved_goal",))
    own = _of_jax(task) if is_traceable else _of_gymnasium(task, native)

    def judge(achieved: Any, desired: Any, info: Any) -> tuple[Any, Any]:
        """A user's method gets goals as the environment gave them."""
        achieved = observations.as_native("achieved_goal", achieved)
        return own(achieved, observations.as_native("desired_goal", desired), info)

    return Goals(judge, scale, is_traceable)


def _distance(achieved: Any, desired: Any) -> Any:
    return ((achieved - desired) ** 2).sum(axis=-1) ** 0.5


def _arm(options: dict[str, Any], achieved: Any, desired: Any, info: Any) -> tuple[Any, Any]:
    distance = _distance(achieved, desired)
    sparse = -1.0 * (distance > options["distance_threshold"])
    return sparse if options["reward_type"] == "sparse" else -distance, False


def _point_maze(options: dict[str, Any], achieved: Any, desired: Any, info: Any) -> tuple[Any, Any]:
    distance = _distance(achieved, desired)
    reached = distance <= MAZE_RADIUS
    reward = 1.0 * reached if options["reward_type"] == "sparse" else np.e**-distance
    return reward, not options["continuing_task"] and reached


def _parking(options: dict[str, Any], achieved: Any, desired: Any, info: Any) -> tuple[Any, Any]:
    weights = np.array([PARKING_WEIGHTS], np.float32)
    reward = -((abs(achieved - desired) * weights).sum(axis=-1) ** 0.5)
    return reward, reward > PARKED


_RULES = {"fetch": _arm, "handreach": _arm, "pointmaze": _point_maze, "parking": _parking}


def _of_envpool(task: Task) -> Judge:
    """Returns jaxrl's copy of a task's reward function, since EnvPool does not offer its own."""
    if task.env == ant_maze.ID:
        return lambda achieved, desired, info: (-_distance(achieved, desired), False)
    for prefix, rule in _RULES.items():
        if task.env.lower().startswith(prefix):
            return partial(rule, {**default_options(task.env), **task.options})
    raise InputError(
        f"Of EnvPool's tasks, hindsight knows the rewards of Fetch, HandReach, PointMaze and "
        f"parking, and not those of {task.env}. Install a Gymnasium version of it that has "
        "compute_reward, and use --backend gymnasium."
    )


def _of_gymnasium(task: Task, space: Any) -> Judge:
    env = make_env(task, PoolSettings(parameters=task.parameters))
    if isinstance(env, VectorEnv):
        reward, ends = _methods(task, lambda name: getattr(env.unwrapped, name, None))
    else:
        reset_with(env := wrap(env, task), 0, task.parameters)
        reward, ends = _methods(task, lambda x: env.has_wrapper_attr(x) and env.get_wrapper_attr(x))

    achieved, desired = _trial_goals(space)
    trial = achieved, desired, np.array([dict.fromkeys(task.log_info, 0.0)] * len(achieved))
    reward = _on_batches(task, _as_wrapped(env, reward), trial)
    try:
        ends = ends and _on_batches(task, ends, trial)
    except InputError as error:
        if not isinstance(error.__cause__, NotImplementedError):  # as GoalEnv leaves it
            raise
        ends = None

    def judge(achieved: Any, desired: Any, info: Any) -> tuple[Any, Any]:
        infos = np.array([{k: x[i] for k, x in (info or {}).items()} for i in range(len(achieved))])
        return reward(achieved, desired, infos), bool(ends) and ends(achieved, desired, infos) > 0

    weakref.finalize(judge, env.close)
    return judge


def _trial_goals(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of goals that are equal, near and far, in whatever units the space has."""
    (space := copy.deepcopy(space)).seed(0)
    achieved, desired = np.array([[space.sample() for _ in range(TRIALS)] for _ in range(2)])
    if achieved.dtype.kind == "f":
        gaps = ((desired - achieved).T * np.geomspace(1e-4, 1e4, TRIALS)).T
        desired = np.clip(achieved + gaps, space.low, space.high).astype(space.dtype)
    desired[:3] = achieved[:3]
    return achieved, desired


def _as_wrapped(env: Any, compute_reward: Any) -> Any:
    """`compute_reward` under the reward wrappers that lie above it."""
    above = takewhile(lambda x: not hasattr(x, "compute_reward"), layers_of(env))
    if not (wrappers := [x for x in above if isinstance(x, RewardWrapper)]):
        return compute_reward

    @wraps(compute_reward)
    def wrapped(*arguments: Any) -> Any:
        return reduce(lambda paid, x: x.reward(paid), wrappers[::-1], compute_reward(*arguments))

    return wrapped


def _on_batches(task: Task, method: Any, trial: tuple[Any, ...]) -> Callable[..., np.ndarray]:
    """Makes a user's method take batches. It is called row by row unless a whole batch agrees."""

    def at_once(*batch: Any) -> np.ndarray:
        return np.asarray(method(*batch), np.float32).reshape(len(batch[0]))  # not one for all

    def by_row(*batch: Any) -> np.ndarray:
        return np.array([*map(method, *batch)], np.float32).reshape(len(batch[0]))

    results, errors = {}, []
    for form in at_once, by_row:
        try:
            results[form] = form(*trial)
        except Exception as error:
            errors.append(error)
    if not results:
        missing = [x for x in errors if isinstance(x, KeyError)]
        advice = f" Keep that entry with --log-info {missing[0].args[0]}." if missing else ""
        raise InputError(
            f"Hindsight cannot call {getattr(method, '__name__', method)} of {task.env} with two "
            f"goals and an info: {(missing or errors)[-1]!r}.{advice}"
        ) from errors[-1]
    agree = len(results) == 1 or np.allclose(results[at_once], results[by_row], 1e-4, 1e-6, True)
    return next(iter(results)) if agree else by_row


def _of_jax(task: Task) -> Judge:
    env = construct(task.env, task.options | task.parameters)
    reward, ends = _methods(task, lambda name: getattr(env, name, None))

    def one(achieved: Any, desired: Any, info: Any) -> tuple[Any, Any]:
        arguments = achieved, desired, info or {}
        paid = jax.numpy.asarray(reward(*arguments), np.float32)
        return paid, jax.numpy.asarray(ends(*arguments) if ends else False, bool)

    return jax.jit(jax.vmap(in_users_precision(as_users_code(one))))


def _methods(task: Task, find: Callable[[str], Any]) -> tuple[Any, Any]:
    require(
        find("compute_reward"),
        f"Hindsight needs {task.env} to have a method compute_reward(achieved_goal, desired_goal, "
        "info). Add it, or use --agent.replay.hindsight off.",
    )
    return find("compute_reward"), find("compute_terminated")
