"""What PPO, TRPO, A2C and IMPALA share: a stochastic policy, its critic, and how they act."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.agents.forks import Forkable
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.auto import FloatOrAuto
from jaxrl.core import Array, PyTree, Spec, State, TimeStep, Trajectory
from jaxrl.errors import require, require_range
from jaxrl.maths.distributions import Distribution
from jaxrl.maths.optimisers import OptimiserConfig
from jaxrl.maths.statistics import EPSILON, Moments, masked_variance
from jaxrl.networks.actor_critic import ActorCritic, Critic, Memory, Output, Sequences
from jaxrl.networks.inputs import Prepare
from jaxrl.networks.layers import with_activations
from jaxrl.networks.torsos import NetworkConfig


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(OptimiserConfig):
    """The settings that PPO, TRPO, A2C and IMPALA share."""

    rollout_length: int = 128
    """Steps of each environment per update."""
    discount: FloatOrAuto = 0.99
    """Gamma. Auto follows from the time limit and the number of actions."""
    gae_lambda: FloatOrAuto = 0.95
    """Lambda of the advantage estimate. Auto follows from the number of continuous actions."""
    normalise_values: bool = False
    """The critic predicts returns standardised by their running statistics."""
    initial_log_std: FloatOrAuto = 0.0
    """Of continuous actions, whose bounds are at -1 and 1. Auto follows from their number."""
    network: NetworkConfig = NetworkConfig()
    normalise: NormaliseConfig = NormaliseConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "rollout_length", 1)
        require_range(self, "discount gae_lambda", 0, 1)
        require_range(self, "initial_log_std", -20, 20)
        self.network.require_support(memory=True)


class Policy(NamedTuple):
    """The network's parameters, and the statistics that scale its values."""

    params: PyTree
    value_scale: Moments  # of the returns; it stays at mean 0 and variance 1 unless normalising


class Extras(NamedTuple):
    """What `act` records for `learn`: the action's log-probability, the value and the memory."""

    log_prob: Array
    value: Array
    memory: Memory  # after the step


@dataclass(frozen=True)
class OnPolicy(Forkable):
    """The base class of actor-critic agents, which does the acting. The carry is the memory."""

    WEIGHTS = ("policy.params.",)

    spec: Spec
    prepare: Prepare
    config: Any  # each agent's own

    @property
    def _critic_place(self) -> Critic:
        """Where the network's value head is."""
        return "shared" if self.config.shared_torso else "separate"

    @property
    def network(self) -> ActorCritic:
        """The actor-critic network."""
        config, spec, head = self.config, self.spec, self._critic_place
        keys = spec.actor_keys, spec.critic_keys
        require(
            head != "shared" or spec.critic_keys in (None, spec.actor_keys),
            "The actor and the critic read other entries of the observation, so they cannot share "
            "a torso. Use --agent.no-shared-torso, or the same --actor-keys and --critic-keys.",
        )
        return ActorCritic(config.network, spec.action, head, config.initial_log_std, *keys)

    @property
    def feature_size(self) -> int:
        """The number of features that the policy head reads."""
        return self.network.feature_size(self.spec)

    def forward_with_features(self, params: PyTree, seen: Sequences) -> tuple[Output, Array]:
        """Applies the network, and also returns the features that the policy head read.

        They are [N, L, feature_size], for a subclass's own heads.
        """
        return self.network.read(params, seen, self.prepare)

    def forward(self, params: PyTree, seen: Sequences) -> Output:
        """Applies the network to sequences of raw observations."""
        return self.forward_with_features(params, seen)[0]

    def activations(self, state: State, batch: Trajectory) -> dict[str, Array]:
        """Each hidden layer's output for the steps that were acted on, by the layer's path."""
        seen = Sequences.of_moves(batch.steps, batch.carry)
        seen = seen._replace(obs=self.prepare(seen.obs))
        return with_activations(self.network, state.policy.params, seen)[1]

    def initial_params(self, key: Array) -> PyTree:
        """Initialises the parameters, as a dict with the network under "params".

        A subclass of PPO or A2C may add entries, which are trained with the network.
        """
        return self.network.initial_params(self.spec, key)

    def initial_policy(self, key: Array) -> Policy:
        """Returns a policy with new parameters and empty value statistics."""
        return Policy(self.initial_params(key), Moments.empty())

    def init_carry(self, policy: Policy, env_ids: Array, key: Array) -> PyTree:
        """Returns blank memory for each environment."""
        return self.network.blank_memory(len(env_ids))

    def act(
        self, policy: Policy, carry: PyTree, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, PyTree, Extras]:
        """Samples an action from the policy, or takes its mode when not exploring."""
        pi, value, memory = self._output_at(policy, carry, step)
        action = pi.sample(key) if explore else pi.mode()
        return action, memory, Extras(pi.log_prob(action), value, memory)

    def action_distribution(self, policy: Policy, carry: PyTree, step: TimeStep) -> Distribution:
        """The distribution that `act` samples from."""
        return self._output_at(policy, carry, step).pi

    def estimate(self, state: State, carry: PyTree, step: TimeStep, action: Array) -> Array:
        """The value of each observation, [B], whatever the action."""
        return self._output_at(state.policy, carry, step).value

    def values(self, policy: Policy, batch: Trajectory) -> Array:
        """Returns the values [T+1, B]: those that the actor recorded, then the bootstrap value."""
        step, memory = jax.tree.map(lambda x: x[-1], (batch.steps, batch.extras.memory))
        return jnp.vstack([batch.extras.value, self._output_at(policy, memory, step).value])

    def _output_at(self, policy: Policy, memory: Memory, step: TimeStep) -> Output:
        """The network's output for one step, with the value in the rewards' units."""
        output = self.forward(policy.params, Sequences.of_step(step, memory)).only_step()
        return output._replace(value=policy.value_scale.denormalise(output.value))


def explained_variance(target: Array, value: Array, valid: Array) -> Array:
    """The share of the targets' variance that the values explain: 1 - Var(G - V) / Var(G)."""
    return 1 - masked_variance(target - value, valid) / (masked_variance(target, valid) + EPSILON)
