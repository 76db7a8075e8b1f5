"""One JAX environment as pure functions, with its checks, time limit and action repeat."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Array, PyTree
from jaxrl.envs.batches import select
from jaxrl.envs.convert import masks
from jaxrl.envs.convert.actions import Actions
from jaxrl.envs.convert.observations import Observations
from jaxrl.envs.pool import NO_GOAL, EnvStep, read_logged, read_success, unknown_info
from jaxrl.envs.seeds import is_key
from jaxrl.envs.task import Task
from jaxrl.errors import InputError, require
from jaxrl.ops.wide import in_64_bits
from jaxrl.process.jax_settings import users_settings, wants_64_bits

P = ParamSpec("P")
T = TypeVar("T")

_REQUIRED = "observation_space", "action_space", "reset", "step"
_RETURNS = {
    "reset": ("state", "obs"),
    "step": ("state", "obs", "reward", "terminated", "truncated", "info"),
}


def as_users_code(function: Callable[P, T]) -> Callable[P, T]:
    """Wraps an environment's code, to use the user's 64-bit mode and full-precision matmuls.

    By default a GPU rounds their factors to 10 bits and a TPU to 7, which breaks physics.
    """

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"), users_settings():
            return function(*arguments, **options)

    return call


def in_users_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function of arrays to compile in 64-bit mode, if the user has turned that on."""
    return in_64_bits(function) if wants_64_bits() else function


class EnvState(NamedTuple):
    """All that changes in one environment."""

    inner: list[Array]  # the leaves of its own state, as `_words`
    key: Array  # raw, and constant: each call folds in the count
    calls: Array
    time: Array  # in this episode
    over: Array


class JaxEnv:
    """A user's or a suite's environment, with the protocol of docs/jax-environments.md.

    `reset` takes an `EnvState`, and `step` an action too. Both give a state and an `EnvStep`.
    """

    def __init__(self, env: Any, task: Task) -> None:
        """Traces the environment, which checks all its shapes."""
        name, limit = task.env, task.max_episode_steps
        self.env, self.name, self._repeat = env, name, task.transform.action_repeat
        self._logged = task.log_info
        missing = [x for x in _REQUIRED if not hasattr(env, x)]
        require(not missing, f"{name} has no {' or '.join(missing)}, which --backend jax needs.")
        self.observations = Observations(env.observation_space, task.read_keys)
        self.actions = Actions(env.action_space)
        self.limit: int | None = limit or getattr(env, "max_episode_steps", None)

        def first_state(key: Array) -> PyTree:
            return jax.tree.map(jnp.asarray, self._reset(key)[0])

        def next_state(state: PyTree, key: Array) -> PyTree:
            state, step = self._step(state, jnp.zeros(self.actions.shape), key)
            require(not (typo := unknown_info(task.log_info, step.info, name)), typo)
            require(
                self.actions.mask or not (finds_masks and masks.is_named_in(step.info)),
                f"{name} has an action mask in the info of step, but none for the first action. "
                f"Let reset return (state, obs, info), {masks.OFF}.",
            )
            return state

        key = jax.random.key(0)
        finds_masks = masks.is_wanted(task, env.action_space)
        with _tracing(name), users_settings():
            if finds_masks:
                jax.eval_shape(self._find_mask, key)
            before, self._template = None, jax.eval_shape(first_state, key)
            # A field that turns into a float may turn another into one on the next step.
            while (types := [x.dtype for x in jax.tree.leaves(self._template)]) != before:
                before, later = types, jax.eval_shape(next_state, self._template, key)
                self._template = _common_shapes(self._template, later, name)
        self.reset, self.step = in_users_precision(self._start), in_users_precision(self._play)

    def unstarted(self, seeds: np.ndarray) -> EnvState:
        """A batch of states for `reset` to start, one for each seed."""
        with users_settings():
            count, leaves = len(seeds), jax.eval_shape(self._packed, self._template)
        inner = [np.zeros((count, *x.shape), x.dtype) for x in leaves]
        key = np.stack([np.zeros_like(seeds), seeds], axis=1).astype(np.uint32)
        zeros: Any = np.zeros(count, np.int32)
        return EnvState(inner, key, zeros.astype(np.uint32), zeros, zeros.astype(bool))  # type: ignore[arg-type]

    def _start(self, state: EnvState) -> tuple[EnvState, EnvStep]:
        """Starts a new episode."""
        (inner, first), no = self._reset(_next_key(state)), jnp.bool_(False)
        return EnvState(self._packed(inner), state.key, state.calls + 1, jnp.int32(0), no), first

    def _play(self, state: EnvState, action: Array) -> tuple[EnvState, EnvStep]:
        """Plays an action and its repeats, while it is legal in this episode. Rewards add up."""

        def again(_: Array, so_far: tuple[EnvState, EnvStep]) -> PyTree:
            before, total = so_far
            after, part = self._step_once(before, action)
            stops = before.over
            if self.actions.mask:
                stops |= ~self.actions.allows(total.action_mask[None], action[None])[0]
            return select(stops, so_far, (after, part.added_to(total)))

        first = self._step_once(state, action)
        return first if self._repeat == 1 else jax.lax.fori_loop(1, self._repeat, again, first)

    @as_users_code
    def own_state(self, inner: list[Array]) -> PyTree:
        """The state as the environment's own methods take it."""
        shapes, structure = jax.tree.flatten(self._template)
        pairs = zip(inner, shapes, strict=True)
        return jax.tree.unflatten(structure, [_from_words(*pair) for pair in pairs])

    def _step_once(self, state: EnvState, action: Array) -> tuple[EnvState, EnvStep]:
        inner, step = self._step(self.own_state(state.inner), action, _next_key(state))
        time = state.time + 1
        if self.limit:
            step = step._replace(truncated=step.truncated | (time >= self.limit))
        over = step.terminated | step.truncated
        return EnvState(self._packed(inner), state.key, state.calls + 1, time, over), step

    def _find_mask(self, key: Array) -> None:
        env, (state, obs, info) = self.env, self._returned("reset", self.env.reset(key))
        if mask := masks.find(env.action_space, obs, info, lambda x: callable(getattr(env, x, 0))):
            shape = self._given_mask(mask, state, obs, info).shape
            self.actions = Actions(env.action_space, mask._replace(shape=shape))

    def _given_mask(self, mask: masks.Mask, state: PyTree, obs: PyTree, info: Any) -> Array:
        given = mask.read(obs, info, lambda name: getattr(self.env, name)(state))
        return masks.as_array(self.env.action_space, given, jnp)

    def _seen(self, state: PyTree, obs: PyTree, info: Any) -> dict[str, Any]:
        """The fields of an `EnvStep` that a reset has too."""
        seen = {"obs": self.observations.checked(obs, self.name, jnp), "lives": jnp.int32(0)}
        if mask := self.actions.mask:
            given = self._given_mask(mask, state, obs, info)
            seen["action_mask"] = self.actions.read_masks(given[None])[0]
        return seen | {"logged": read_logged(info, self._logged, (), jnp)}

    @as_users_code
    def _reset(self, key: Array) -> tuple[PyTree, EnvStep]:
        state, obs, info = self._returned("reset", self.env.reset(key))
        zero, no, success = jnp.float32(0), jnp.bool_(False), jnp.int8(NO_GOAL)
        seen = self._seen(state, obs, info)
        return state, EnvStep(
            reward=zero, score=zero, terminated=no, truncated=no, success=success, **seen
        )

    @as_users_code
    def _step(self, state: PyTree, action: Array, key: Array) -> tuple[PyTree, EnvStep]:
        action = self.actions.as_native(action)
        state, obs, reward, *flags, info = self._returned("step", self.env.step(state, action, key))
        numbers = {str(k): _narrow(jnp.asarray(x)) for k, x in info.items() if _is_numeric(x)}
        return state, EnvStep(
            reward=self._scalar("reward", reward, jnp.float32),
            score=self._scalar('info["raw_reward"]', info.get("raw_reward", reward), jnp.float32),
            terminated=self._scalar("terminated", flags[0], bool),
            truncated=self._scalar("truncated", flags[1], bool),
            success=jnp.asarray(read_success(numbers, ())),
            info=numbers,
            **self._seen(state, obs, info),
        )

    def _returned(self, method: str, result: Any) -> Any:
        """The values of a reset or a step, which end with an info. A reset may leave that out."""
        names = _RETURNS[method]
        require(
            isinstance(result, tuple | list) and len(result) in (len(names), len({*names, "info"})),
            f"The {method} of {self.name} must return ({', '.join(names)}).",
        )
        *values, info = result if len(result) > 2 else (*result, None)
        info = {} if info is None else info
        require(isinstance(info, Mapping), f"The info of {self.name} must be a dict, not {info}.")
        return *values, info

    def _scalar(self, what: str, x: Any, dtype: Any) -> Array:
        if not (_is_numeric(x) and jnp.size(x) == 1):
            raise InputError(f"The {what} of {self.name} must be one value, not {x!r}.")
        return jnp.asarray(x).astype(dtype).reshape(())

    @as_users_code
    def _packed(self, state: PyTree) -> list[Array]:
        pairs = zip(*map(jax.tree.leaves, (state, self._template)), strict=True)
        return [_words(*pair) for pair in pairs]


def _words(x: Any, like: Any) -> Array:
    """A leaf in a type that a 32-bit program can carry: a key raw, and 64 bits as two words."""
    if is_key(like):
        return jax.random.key_data(x)
    x = jnp.asarray(x).astype(like.dtype)
    return jax.lax.bitcast_convert_type(x, jnp.uint32) if _is_wide(like) else x


def _from_words(x: Array, like: Any) -> Array:
    if is_key(like):
        return jax.random.wrap_key_data(x)
    return jax.lax.bitcast_convert_type(x, like.dtype) if _is_wide(like) else x


def _is_wide(like: Any) -> bool:
    return like.dtype in (np.float64, np.int64, np.uint64)


def _next_key(state: EnvState) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(state.key), state.calls)


def _common_shapes(first: PyTree, later: PyTree, name: str) -> PyTree:
    """The types that hold both states. A counter that starts at 0 may go on as a float."""

    def shapes(tree: PyTree) -> set[str]:
        leaves = jax.tree.leaves_with_path(tree)
        return {f"state{jax.tree_util.keystr(path)} of shape {x.shape}" for path, x in leaves}

    structures = {jax.tree.structure(first), jax.tree.structure(later)}
    before, after = shapes(first) - shapes(later), shapes(later) - shapes(first)
    require(
        not (before or after) and len(structures) == 1,
        f"The reset and the step of {name} must give states of one structure. Only reset gives "
        f"{min(before, default='its containers')}, and only step {min(after, default='its own')}.",
    )

    def common(x: Any, y: Any) -> Any:
        return (
            x if is_key(x) else jax.ShapeDtypeStruct(x.shape, jnp.promote_types(x.dtype, y.dtype))
        )

    return jax.tree.map(common, first, later)


@contextmanager
def _tracing(name: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JAXTypeError as error:
        error.add_note(f"{name} runs under jax.jit. For plain Python, use the Gymnasium back end.")
        raise


def _narrow(x: Array) -> Array:
    return x.astype(f"{x.dtype.kind}4") if _is_wide(x) else x


def _is_numeric(x: Any) -> bool:
    arrays = jax.Array, np.ndarray, np.generic
    return isinstance(x, int | float) or (isinstance(x, arrays) and not is_key(x))
