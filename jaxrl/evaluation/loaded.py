"""`jaxrl.load`: a saved policy to call from the user's own loop."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core import PyTree, State
from jaxrl.envs.batches import take
from jaxrl.envs.convert import masks
from jaxrl.envs.jax.pool import forget_environments
from jaxrl.errors import InputError, require
from jaxrl.evaluation.inference import ActionChoice, InferencePolicy, make_inference_policy
from jaxrl.evaluation.options import PolicyOptions
from jaxrl.evaluation.players import PolicyPlayer
from jaxrl.evaluation.saved import SavedPolicy, load_policy, open_inference_policy
from jaxrl.evaluation.transfer import changed_task, moved
from jaxrl.parallel.runtime import find_device
from jaxrl.process.jax_settings import own_settings
from jaxrl.runs import stored
from jaxrl.runs.checkpoints import CheckpointName, Checkpoints
from jaxrl.runs.trees import flatten
from jaxrl.spaces.kinds import in_range
from jaxrl.spaces.shapes import placeholders, select
from jaxrl.user_code.names import name_of


class Policy:
    """A trained policy, called with raw observations to get actions in the environment's units.

    It takes one observation or a batch.

    It stacks frames, repeats actions and remembers as it did in training.
    """

    def __init__(
        self, inference: InferencePolicy, seed: int, source: Path, saved: SavedPolicy | None
    ) -> None:
        """`saved` is None for an exported file."""
        self.inference, self.step, self.env = inference, inference.step, inference.task.env
        self.extras: dict[str, np.ndarray] = {}  # of the latest decisions, such as "value"
        self._player, self._episodes = PolicyPlayer(inference, seed), 0
        self._observations, self._actions, *_ = inference.interface
        self._source, self._saved_if_any = source, saved
        self.reset()

    def reset(self) -> None:
        """Makes the next call start an episode in every environment."""
        self._age = np.zeros(0, int)  # of each environment, in calls; it times the repeats

    @own_settings()
    def __call__(
        self,
        obs: Any,
        first: Any = False,
        *,
        reward: Any = 0.0,
        lives: Any = 0,
        action_mask: Any = None,
    ) -> Any:
        """Returns the action for `obs`. `first` marks the observations that start an episode."""
        obs, mask, single = self._as_batch(obs, action_mask)
        count = len(jax.tree.leaves(obs)[0])
        if fresh := count != len(self._age):
            self._player.resize(count)
            self._age, self._paid = np.zeros(count, int), np.zeros(count)
        first, reward, lives = (np.broadcast_to(x, count) for x in (first, reward, lives))
        if len(starting := np.flatnonzero(fresh | first.astype(bool))):
            self._player.restart(starting, self._episodes + np.arange(len(starting)))
            self._episodes, self._age[starting] = self._episodes + len(starting), 0
        self._paid += reward
        if fresh:
            self._held = np.zeros((count, *self._actions.shape), self._actions.dtype)
            self._extras: dict[str, np.ndarray] = {}
        elif mask is not None:  # an action is not repeated once it is illegal
            self._age *= self._actions.allows(mask, self._held)
        due = np.flatnonzero(self._age % self.inference.task.transform.action_repeat == 0)
        if len(due):
            self._held[due], extras = self._player.decide(
                due, take(obs, due), self._paid[due], lives[due], take(mask, due)
            )
            self._extras = {
                name: self._extras.get(name, np.zeros((count, *x.shape[1:]), x.dtype))
                for name, x in extras.items()
            }
            for name, x in extras.items():
                self._extras[name][due] = x
            self._paid[due] = 0
        self._age += 1
        action, self.extras = _unbatched((self._held, self._extras), single)
        return self._actions.as_native(action)

    @property
    def params(self) -> Mapping[str, np.ndarray]:
        """The policy's weights and statistics, by their dotted paths. They cannot be changed."""
        from flax.core import FrozenDict

        arrays = flatten(self._saved.policy)
        for array in arrays.values():
            array.flags.writeable = False
        return FrozenDict(arrays)

    @own_settings()
    def distribution(self, obs: Any, first: Any = False, *, action_mask: Any = None) -> Any:
        """The distribution of the action for `obs`, in the agent's units. No memory changes."""
        obs, mask, single = self._as_batch(obs, action_mask)
        method, policy, *inputs = self._of_agent("action_distribution", obs, first, mask)
        return _unbatched(method(policy, *inputs), single)

    @own_settings()
    def values(
        self, obs: Any, action: Any = None, first: Any = False, *, action_mask: Any = None
    ) -> np.ndarray:
        """The critic's values: of `obs`, of each discrete action, or of a continuous `action`."""
        obs, mask, single = self._as_batch(obs, action_mask, whole=True)
        method, policy, carry, step = self._of_agent("estimate", obs, first, mask)
        if action is None:
            chosen = method.__self__.act(policy, carry, step, jax.random.key(0), explore=False)[0]
        else:
            count = len(step.first)
            try:
                chosen = self._actions.as_agent(self._actions.from_native(action, count))
            except (LookupError, TypeError, ValueError) as error:
                raise InputError(
                    f"values needs an action of {self._actions.native} for each of the {count} "
                    f"observations: {error}."
                ) from error
        values = method(State(policy, self._learner), carry, step, chosen)
        values = np.where(mask, values, -np.inf) if values.ndim > 1 and mask is not None else values
        return _unbatched(values, single)

    @property
    def _saved(self) -> SavedPolicy:
        if not self._saved_if_any:
            raise InputError(f"{self._source} only acts. For this, load the run's folder.")
        return self._saved_if_any

    @cached_property
    def _learner(self) -> PyTree:
        """The learner's state, if the critics are there and not in the policy."""
        agent, checkpoints = self._saved.agent, Checkpoints(self._source)
        if not (agent.plan.replay and self._actions.space.continuous):
            return None
        require(
            self.step in checkpoints.steps() and checkpoints.names(self.step, "learner"),
            f"Step {self.step} of {self._source} no longer holds its critics. Load the latest.",
        )
        template = jax.eval_shape(agent.init, jax.random.key(0))
        return checkpoints.load(self.step, "learner", template.learner)

    def _of_agent(self, name: str, obs: PyTree, first: Any, mask: Any) -> tuple[Any, ...]:
        """A method of the agent, with the policy, the carry and the step that it would get."""
        (config, agent, policy, _), count = self._saved, len(jax.tree.leaves(obs)[0])
        memory = np.zeros((count, self.inference.memory_size), np.uint32)
        if count == len(self._age):
            memory = self._player.memory * ~np.broadcast_to(first, count).astype(bool)[:, None]
        assert self.inference.agent_inputs
        carry, step = self.inference.agent_inputs(policy, obs, memory, mask)
        if unwrapped := getattr(agent, "unwrapped", None):
            agent, policy, carry = unwrapped(policy, carry)
        require(
            hasattr(agent, name),
            f"The agent of {type(config.agent).__name__} has no method {name}, which this needs.",
        )
        return getattr(agent, name), policy, carry, step

    def _as_batch(self, given: Any, mask: Any, whole: bool = False) -> tuple[Any, Any, bool]:
        """Checked observations and masks as batches, and whether they were one environment's."""
        spaces, needed = self._observations.space, None if whole else self.inference.needed_keys
        shapes = jax.tree.map(lambda x: x.shape, placeholders(select(spaces, needed)))
        wanted = f"This policy takes observations of {self.env}, of shape {shapes}, or a batch."
        try:
            obs = jax.tree.map(np.asarray, self._observations.convert(given, needed))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"{wanted} It cannot read this one: {error!r}.") from error
        spaces = select(spaces, obs if needed else None)
        shapes = jax.tree.map(lambda x: x.shape, placeholders(spaces))
        obs = jax.tree.map(
            lambda space, x: x[None] if not x.ndim and space.shape == (1,) else x, spaces, obs
        )
        found = jax.tree.map(np.shape, obs)
        if single := found == shapes:
            obs = jax.tree.map(lambda x: x[None], obs)
        leaves = jax.tree.leaves(obs)
        require(
            jax.tree.map(lambda x: x.shape[1:], obs) == shapes
            and len({len(x) for x in leaves}) == 1,
            f"{wanted} It got {found}.",
        )
        require(all(np.isfinite(x).all() for x in leaves), "The observation holds NaN or infinity.")
        for space, x in zip(jax.tree.leaves(spaces), leaves, strict=True):
            require(
                not space.sizes or in_range(space, x),
                f"{wanted} It got a discrete value outside the {space.size} that there are.",
            )
        return obs, self._masks(given, mask, single, len(leaves[0])), single

    def _masks(self, obs: Any, given: Any, single: bool, count: int) -> Any:
        if not (mask := self._actions.mask):
            require(given is None, "This policy was trained without masks. Leave out action_mask.")
            return None
        given = mask.read(obs, {}, lambda _: None) if given is None else given
        require(given is not None, f"This policy needs the mask of {mask}, as action_mask.")
        rows = [masks.as_array(self._actions.native, x) for x in ([given] if single else given)]
        require(len(rows) == count, f"{count} observations need {count} masks, not {len(rows)}.")
        return self._actions.read_masks(np.stack(rows))


def _unbatched(tree: PyTree, single: bool) -> PyTree:
    return jax.tree.map(lambda x: np.array(x[0] if single else x)[()], tree)


@own_settings()
def load(
    run_dir: str | Path,
    *,
    checkpoint: CheckpointName = "latest",
    actions: ActionChoice = "auto",
    seed: int = 0,
    trust: bool = False,
    env: Any = None,
) -> Policy:
    """Loads the policy of a run folder or an exported file. The options are the evaluator's."""
    options = PolicyOptions(checkpoint=checkpoint, actions=actions, seed=seed, trust=trust)
    options = stored.checked(options, PolicyOptions)
    source = Path(run_dir).expanduser()
    find_device("auto", shares_gpu=True)
    forget_environments()
    env, saved = name_of(env), None  # first, since the run may be of this very factory
    if source.is_file():
        inference = open_inference_policy(source, options.checkpoint, actions, trust)
    else:
        saved = load_policy(source, options.checkpoint, trust)
        inference = make_inference_policy(*saved, actions)
    if env:
        inference = moved(inference, changed_task(inference.task, env))
    return Policy(inference, options.seed, source, saved)
