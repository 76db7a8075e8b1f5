"""A policy head and a value head, on one torso or on two, with or without memory.

It reads sequences [N, L]. Acting is L = 1, and so is learning from shuffled single steps.
"""

from typing import Literal, NamedTuple, Self, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import Array, PyTree, Space, Spec, TimeStep
from jaxrl.maths.distributions import Distribution, distribution
from jaxrl.networks.inputs import Prepare, example_inputs
from jaxrl.networks.layers import Dense
from jaxrl.networks.memory import recurrent_layer
from jaxrl.networks.torsos import NetworkConfig, Torso
from jaxrl.spaces.shapes import select

Critic: TypeAlias = Literal["shared", "separate", "none"]
Memory: TypeAlias = dict[str, PyTree]  # a cell's state for each torso, or nothing


class Sequences(NamedTuple):
    """The network's input: N sequences of L observations, and the memory that they start from."""

    obs: PyTree  # [N, L, ...]
    first: Array  # [N, L]
    memory: Memory  # [N], before the first step
    action_mask: Array | None = None  # [N, L, choices]

    @classmethod
    def of_step(cls, step: TimeStep, memory: Memory) -> Self:
        """Makes a sequence of length 1 from each environment's time step."""
        return cls._of(jax.tree.map(lambda x: x[:, None], step), memory)

    @classmethod
    def of_rollout(cls, steps: TimeStep, memory: Memory) -> Self:
        """Makes a sequence from all T + 1 steps of each environment."""
        return cls._of(by_environment(steps), memory)

    @classmethod
    def of_moves(cls, steps: TimeStep, memory: Memory) -> Self:
        """Makes sequences from the T steps that were acted on, laid out as `as_samples` does."""
        return cls._of(as_samples(jax.tree.map(lambda x: x[:-1], steps), memory), memory)

    @classmethod
    def _of(cls, steps: TimeStep, memory: Memory) -> Self:
        return cls(steps.obs, steps.first, memory, steps.action_mask)


def by_environment(tree: PyTree) -> PyTree:
    """Swaps the time and environment axes: [T, B] <-> [B, T]."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def as_samples(tree: PyTree, memory: Memory) -> PyTree:
    """Reshapes [T, B] into units to shuffle: sequences [B, T] with memory, else steps [T B, 1]."""
    if memory:
        return by_environment(tree)
    return jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), tree)


class Output(NamedTuple):
    """The network's output: action distributions, values and the new memory."""

    pi: Distribution  # [N, L]
    value: Array  # [N, L]
    memory: Memory  # [N], after the last step

    def only_step(self) -> "Output":
        """Drops the time axis of sequences of length 1."""
        return Output(jax.tree.map(lambda x: x[:, 0], self.pi), self.value[:, 0], self.memory)


class ActorCritic(nn.Module):
    """A policy network with an optional value head, on a shared or a separate torso.

    The names of the critic's own parameters start with "value".
    """

    config: NetworkConfig
    action: Space
    critic: Critic
    initial_log_std: float
    actor_keys: tuple[str, ...] | None = None  # as in `Spec`. A shared torso reads the actor's
    critic_keys: tuple[str, ...] | None = None

    @nn.nowrap
    def blank_memory(self, count: int) -> Memory:
        """Returns blank memory for `count` sequences; an empty dict if the network has none."""
        if self.config.memory == "none":
            return {}
        blank = recurrent_layer(self.config, parent=None).blank(count)
        prefixes = ["", "value_"] if self.critic == "separate" else [""]
        return {f"{p}memory": blank for p in prefixes}

    @nn.nowrap
    def initial_params(self, spec: Spec, key: Array) -> PyTree:
        """Initialises the parameters for the observations of `spec`."""
        return self.init(key, self._example(spec))

    @nn.nowrap
    def feature_size(self, spec: Spec) -> int:
        """Returns the number of features that the policy head reads."""
        (_, features), _ = jax.eval_shape(
            self.init_with_output, jax.random.key(0), self._example(spec)
        )
        return features.shape[-1]

    @nn.nowrap
    def _example(self, spec: Spec) -> Sequences:
        obs = jax.tree.map(lambda x: x[:, None], example_inputs(spec))
        return Sequences(obs, jnp.ones((1, 1), bool), self.blank_memory(1))

    @nn.nowrap
    def read(self, params: PyTree, seen: Sequences, prepare: Prepare) -> tuple[Output, Array]:
        """Applies the network to raw observations, after passing them through `prepare`."""
        return self.apply(params, seen._replace(obs=prepare(seen.obs)))  # type: ignore[return-value]

    @nn.compact
    def __call__(self, seen: Sequences) -> tuple[Output, Array]:
        """Returns the heads' output, and the features [N, L, F] that the policy head read."""
        config, shape, memory = self.config, seen.first.shape, dict(seen.memory)
        inputs = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), seen.obs)

        def features(prefix: str, keys: tuple[str, ...] | None) -> Array:
            x, name = Torso(config, name=f"{prefix}torso")(select(inputs, keys)), f"{prefix}memory"
            if not memory:
                return x
            cell = recurrent_layer(config, name=name)
            x, memory[name] = cell(x.reshape(*shape, -1), seen.first, memory[name])
            return jax.lax.collapse(x, 0, 2)

        x = features("", self.actor_keys)
        # A small gain starts the policy near uniform, or near the middle of the bounds.
        output = Dense(self.action.size, 0.01, name="policy")(x).reshape(*shape, -1)
        value = jnp.zeros(shape)
        if self.critic != "none":
            value_x = features("value_", self.critic_keys) if self.critic == "separate" else x
            value = Dense(1, 1.0, name="value")(value_x).reshape(shape)
        log_std: Array | float = 0.0
        if size := self.action.continuous:
            initialiser = nn.initializers.constant(self.initial_log_std)
            log_std = self.param("log_std", initialiser, (size,), jnp.float32)
        pi = distribution(self.action, output, log_std, seen.action_mask)
        return Output(pi, value, memory), x.reshape(*shape, -1)
