"""Advantage actor-critic (Mnih et al. 2016, arXiv:1602.01783), and IMPALA, which is the same
with V-trace (Espeholt et al. 2018, arXiv:1802.01561).

Each step is learned from once. Values are those of the learner, not of the actor, which may lag.
Returns bootstrap at time limits. Actors and their lag are the run's business, not the agent's.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxrl.agents.on_policy import OnPolicy, OnPolicyConfig, Policy
from jaxrl.agents.wrapper import wrap
from jaxrl.core import Agent, Array, Metrics, Plan, PyTree, Spec, State, Trajectory
from jaxrl.errors import require_range
from jaxrl.maths import schedules
from jaxrl.maths.optimisation import mean_gradient, require_whole_sequences
from jaxrl.maths.optimisers import Optimiser, gradient_norm
from jaxrl.maths.returns import Transitions, lambda_returns, transitions, v_trace
from jaxrl.maths.statistics import Moments
from jaxrl.networks.actor_critic import Sequences, by_environment
from jaxrl.networks.inputs import Prepare
from jaxrl.ops import bundles


@dataclass(frozen=True, kw_only=True)
class A2CConfig(OnPolicyConfig):
    """Advantage actor-critic."""

    rollout_length: int = 5
    """t_max: steps of each environment per update."""
    gae_lambda: float = 1.0
    """Lambda of the returns. With 1, each sums the rewards up to the rollout's end."""
    v_trace: bool = False
    """Correct for the actors' lag with truncated importance weights."""
    max_ratio: float = 1.0
    """V-trace's rho bar, where the weights of the errors are truncated."""
    max_trace_ratio: float = 1.0
    """V-trace's c bar, where those of the traces are."""
    num_minibatches: int = 1
    """Gradient steps per rollout, each on its share of the environments."""
    optimiser: str = "rmsprop"
    """adam, adamw, rmsprop, muon, sgd, or a module:function of the rate, such as optax:radam."""
    learning_rate: float = 7e-4
    """The rate at the start."""
    final_fraction: float = 1.0
    """The rate falls linearly to this fraction of its start."""
    optimiser_epsilon: float = 1e-5
    """Under RMSProp's root, or added to Adam's denominator."""
    max_gradient_norm: float = 0.5
    """Gradients of the mean loss are scaled down to this global norm."""
    value_weight: float = 0.25
    """Weight of the squared value error."""
    entropy_weight: float = 0.0
    """Weight of the entropy bonus."""
    shared_torso: bool = False
    """The policy and the value use one torso."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "num_minibatches", 1)
        require_range(self, "final_fraction", 0, 1)
        require_range(self, "learning_rate value_weight entropy_weight", 0)
        require_range(self, "max_ratio optimiser_epsilon max_gradient_norm", 1e-12)
        require_range(self, "max_trace_ratio", 0, self.max_ratio)

    def build(self, spec: Spec) -> Agent:
        """Builds the agent, wrapped in observation and reward normalisation."""
        require_whole_sequences(spec.num_envs, self.num_minibatches)
        return wrap(self, spec)

    def make_agent(self, spec: Spec, prepare: Prepare) -> Agent:
        """Builds the inner agent. Override it to use a subclass of `A2C`."""
        return A2C(spec, prepare, self)


@dataclass(frozen=True, kw_only=True)
class IMPALAConfig(A2CConfig):
    """Importance-weighted actor-learner."""

    rollout_length: int = 20
    """Steps of each environment per update."""
    v_trace: bool = True
    """Correct for the actors' lag with truncated importance weights."""


class Sample(NamedTuple):
    """The loss's input: each environment's [B, T + 1] steps and [B, T] transitions."""

    seen: Sequences
    action: Array
    log_prob: Array  # under the actor's policy
    moves: Transitions


@dataclass(frozen=True)
class A2C(OnPolicy):
    """The A2C agent, which is IMPALA when `v_trace` is set."""

    config: A2CConfig

    @property
    def plan(self) -> Plan:
        """Asks for fresh rollouts, without replay."""
        return Plan(self.config.rollout_length, minibatches=self.config.num_minibatches)

    @property
    def optimiser(self) -> Optimiser:
        """The config's, with gradient clipping. RMSProp has a decay of 0.99."""
        config, rmsprop = self.config, partial(optax.scale_by_rms, 0.99)
        return Optimiser(config, config.max_gradient_norm, config.optimiser_epsilon, rmsprop)

    def init(self, key: Array) -> State:
        """Initialises the network and the optimiser."""
        policy = self.initial_policy(key)
        return State(policy, self.optimiser.init(policy.params))

    def targets(self, moves: Transitions, values: Array, ratio: Array) -> tuple[Array, Array]:
        """Returns value targets and policy advantages [T, B], by V-trace or by lambda-returns."""
        config = self.config
        if config.v_trace:
            return v_trace(
                moves, values, ratio, config.gae_lambda, config.max_ratio, config.max_trace_ratio
            )
        target = lambda_returns(moves, values, config.gae_lambda)
        return target, target - values[:-1]

    def loss(self, params: PyTree, sample: Sample, scale: Moments) -> tuple[Array, Metrics]:
        """Returns each transition's actor-critic loss, in the critic's units, and metrics."""
        config = self.config
        pi, value, _ = self.forward(params, sample.seen)
        pi = jax.tree.map(lambda x: x[:, :-1], pi)
        log_prob, entropy = pi.log_prob(sample.action), pi.entropy()
        ratio = jnp.exp(log_prob - sample.log_prob)
        known = by_environment((sample.moves, scale.denormalise(value), ratio))
        target, advantage = by_environment(self.targets(*jax.lax.stop_gradient(known)))
        chex.assert_equal_shape([log_prob, target, advantage, value[:, :-1]])

        policy_loss = -log_prob * advantage / scale.std
        value_loss = (value[:, :-1] - scale.normalise(target)) ** 2
        loss = policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": ratio - 1 - (log_prob - sample.log_prob),  # from the actor's policy
        }

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, None]:
        """Makes one pass over the rollout, with a gradient step for each group of environments."""
        config, (params, scale) = self.config, state.policy
        moves = transitions(batch.steps, config.discount)
        samples = Sample(
            Sequences.of_rollout(batch.steps, batch.carry),
            *by_environment((batch.action, batch.extras.log_prob, moves)),
        )
        rate = config.learning_rate * schedules.linear(1.0, config.final_fraction, progress)

        def gradient_step(carry: PyTree, sample: Sample) -> tuple[PyTree, Metrics]:
            params, optimiser = carry
            loss = partial(self.loss, scale=scale)
            gradient, metrics = mean_gradient(loss, params, sample, sample.moves.valid)
            carry = self.optimiser.step(params, gradient, optimiser, rate)
            return carry, metrics | gradient_norm(gradient)

        count = config.num_minibatches
        minibatches = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), samples)
        (params, optimiser), metrics = bundles.scan(
            gradient_step, (params, state.learner), minibatches
        )
        if config.normalise_values:
            returns = lambda_returns(moves, self.values(state.policy, batch), config.gae_lambda)
            scale = scale.update(returns, moves.valid)
        metrics = jax.tree.map(jnp.mean, metrics) | {"learning_rate": rate}
        return State(Policy(params, scale), optimiser), metrics, None
