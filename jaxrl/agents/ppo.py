"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347).

Beyond the paper: returns bootstrap at time limits, advantages are standardised per minibatch
and gradients are clipped. Value clipping, normalisation and the KL-adaptive rate are options.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxrl.agents.normalise import NormaliseConfig, Normalised
from jaxrl.core import Agent, Array, Metrics, Plan, PyTree, Spec, State, TimeStep, Trajectory
from jaxrl.errors import require_range
from jaxrl.maths import schedules
from jaxrl.maths.distributions import Distribution
from jaxrl.maths.optimisation import (
    adam,
    descend,
    mean_gradient,
    require_minibatches,
    shuffled_minibatches,
)
from jaxrl.maths.returns import generalised_advantages, transitions
from jaxrl.maths.statistics import EPSILON, Moments, masked_variance, standardise
from jaxrl.networks.actor_critic import ActorCritic
from jaxrl.networks.inputs import Prepare, example_inputs
from jaxrl.networks.torsos import NetworkConfig


@dataclass(frozen=True)
class PPOConfig:
    """Proximal policy optimisation."""

    rollout_length: int = 128
    """Steps of each environment per update."""
    epochs: int = 4
    """Passes over each rollout."""
    num_minibatches: int = 4
    """Gradient steps per pass. It must divide num-envs x rollout-length."""
    discount: float = 0.99
    """Gamma."""
    gae_lambda: float = 0.95
    """Lambda of the advantage estimate."""
    learning_rate: float = 3e-4
    """Adam's rate at the start."""
    learning_rate_schedule: Literal["constant", "linear", "adaptive"] = "constant"
    """Adaptive steers the rate toward target-kl after each pass."""
    target_kl: float = 0.01
    """The KL divergence from the rollout's policy that the adaptive rate aims at."""
    clip: float = 0.2
    """Epsilon: how far the probability ratio may move from 1."""
    clip_schedule: Literal["constant", "linear"] = "constant"
    """How epsilon changes over the run."""
    final_fraction: float = 0.0
    """A linear schedule ends at this fraction of its starting value."""
    value_clip: float | None = None
    """How far a value may move from the rollout's estimate; None for no limit."""
    value_weight: float = 0.5
    """Weight of the squared value error."""
    entropy_weight: float = 0.0
    """Weight of the entropy bonus."""
    max_gradient_norm: float = 0.5
    """Gradients are scaled down to this global norm."""
    adam_epsilon: float = 1e-5
    """Added to Adam's denominator."""
    normalise_advantages: bool = True
    """Standardise advantages in each minibatch."""
    normalise_values: bool = False
    """The critic predicts returns standardised by their running statistics."""
    shared_torso: bool = False
    """The policy and the value use one torso."""
    initial_log_std: float = 0.0
    """Of continuous actions, whose bounds are at -1 and 1."""
    network: NetworkConfig = NetworkConfig()
    normalise: NormaliseConfig = NormaliseConfig()

    def __post_init__(self) -> None:
        require_range(self, "rollout_length epochs num_minibatches", 1)
        require_range(self, "discount gae_lambda final_fraction", 0, 1)
        require_range(self, "learning_rate clip value_clip value_weight entropy_weight", 0)
        require_range(self, "target_kl max_gradient_norm adam_epsilon", 1e-12)
        require_range(self, "initial_log_std", -20, 20)
        self.network.require_no_batch_norm()

    def build(self, spec: Spec) -> Agent:
        require_minibatches(spec.num_envs, self.rollout_length, self.num_minibatches)
        return Normalised(partial(PPO, self, spec), self.normalise, spec, self.discount)


class Policy(NamedTuple):
    params: PyTree
    value_scale: Moments  # of the returns; it stays at mean 0 and variance 1 unless normalising


class Learner(NamedTuple):
    optimiser: optax.OptState
    rate: Array


class Extras(NamedTuple):
    log_prob: Array
    value: Array


class Sample(NamedTuple):
    """One transition as the loss sees it. `value` and `target` are in the critic's units."""

    obs: PyTree
    action: Array
    log_prob: Array
    value: Array
    target: Array
    advantage: Array
    valid: Array


@dataclass(frozen=True)
class PPO:
    config: PPOConfig
    spec: Spec
    prepare: Prepare

    @property
    def plan(self) -> Plan:
        return Plan(self.config.rollout_length)

    @property
    def network(self) -> ActorCritic:
        config = self.config
        return ActorCritic(
            config.network, self.spec.action, config.shared_torso, config.initial_log_std
        )

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return adam(self.config.max_gradient_norm, self.config.adam_epsilon)

    def init(self, key: Array) -> State:
        params = self.network.init(key, example_inputs(self.spec))
        learner = Learner(self.optimiser.init(params), jnp.float32(self.config.learning_rate))
        return State(Policy(params, Moments.empty()), learner)

    def init_carry(self, policy: Policy, env_ids: Array, key: Array) -> PyTree:
        return ()

    def forward(self, params: PyTree, obs: PyTree) -> tuple[Distribution, Array]:
        return self.network.apply(params, self.prepare(obs))  # type: ignore[return-value]

    def act(
        self, policy: Policy, carry: PyTree, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, PyTree, Extras]:
        pi, value = self.forward(policy.params, step.obs)
        action = pi.sample(key) if explore else pi.mode()
        return action, carry, Extras(pi.log_prob(action), policy.value_scale.denormalise(value))

    def loss(self, params: PyTree, sample: Sample, clip: Array) -> tuple[Array, Metrics]:
        """Each sample's loss (eq. 9, negated) and metrics."""
        config = self.config
        pi, value = self.forward(params, sample.obs)
        log_ratio = pi.log_prob(sample.action) - sample.log_prob
        chex.assert_equal_shape([log_ratio, value, sample.advantage, sample.target])

        ratio = jnp.exp(log_ratio)
        clipped_ratio = jnp.clip(ratio, 1 - clip, 1 + clip)
        policy_loss = -jnp.minimum(ratio * sample.advantage, clipped_ratio * sample.advantage)

        value_loss = (value - sample.target) ** 2
        if config.value_clip is not None:
            move = jnp.clip(value - sample.value, -config.value_clip, config.value_clip)
            value_loss = jnp.maximum(value_loss, (sample.value + move - sample.target) ** 2)

        entropy = pi.entropy()
        loss = policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": ratio - 1 - log_ratio,  # unbiased, and never negative
            "clip_fraction": jnp.abs(ratio - 1) > clip,
        }

    def samples(self, policy: Policy, batch: Trajectory) -> tuple[Sample, Moments]:
        """The rollout as flat samples, and the value scale that includes its returns."""
        config, obs = self.config, batch.steps.obs
        _, final_value = self.forward(policy.params, jax.tree.map(lambda x: x[-1], obs))
        values = jnp.vstack([batch.extras.value, policy.value_scale.denormalise(final_value)])
        moves = transitions(batch.steps, config.discount)
        advantage = generalised_advantages(moves, values, config.gae_lambda)
        target = values[:-1] + advantage
        scale = policy.value_scale
        if config.normalise_values:
            scale = scale.update(target, moves.valid)
        samples = Sample(
            obs=jax.tree.map(lambda x: x[:-1], obs),
            action=batch.action,
            log_prob=batch.extras.log_prob,
            value=scale.normalise(values[:-1]),
            target=scale.normalise(target),
            advantage=advantage,
            valid=moves.valid,
        )
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), samples), scale

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, None]:
        config, learner = self.config, state.learner
        samples, value_scale = self.samples(state.policy, batch)
        decay = schedules.linear(1.0, config.final_fraction, progress)
        clip = config.clip * (decay if config.clip_schedule == "linear" else jnp.ones(()))
        if config.learning_rate_schedule == "linear":
            learner = learner._replace(rate=config.learning_rate * decay)

        def gradient_step(carry: tuple[PyTree, Learner], rows: Array) -> tuple[PyTree, Metrics]:
            params, learner = carry
            sample = jax.tree.map(lambda x: x[rows], samples)
            if config.normalise_advantages:
                sample = sample._replace(advantage=standardise(sample.advantage, sample.valid))
            loss = partial(self.loss, clip=clip)
            gradient, metrics = mean_gradient(loss, params, sample, sample.valid)
            direction, optimiser = self.optimiser.update(gradient, learner.optimiser)
            params = descend(params, direction, learner.rate)
            return (params, learner._replace(optimiser=optimiser)), metrics

        def epoch(carry: tuple[PyTree, Learner], key: Array) -> tuple[PyTree, Metrics]:
            minibatches = shuffled_minibatches(key, len(samples.valid), config.num_minibatches)
            (params, learner), metrics = jax.lax.scan(gradient_step, carry, minibatches)
            if config.learning_rate_schedule == "adaptive":
                kl = metrics["kl"].mean()
                rate = schedules.adapt_to_kl(
                    learner.rate, kl, config.target_kl, config.learning_rate
                )
                learner = learner._replace(rate=rate)
            return (params, learner), metrics

        keys = jax.random.split(key, config.epochs)
        (params, learner), metrics = jax.lax.scan(epoch, (state.policy.params, learner), keys)
        unexplained = masked_variance(samples.target - samples.value, samples.valid)
        spread = masked_variance(samples.target, samples.valid) + EPSILON
        metrics = jax.tree.map(jnp.mean, metrics) | {
            "learning_rate": learner.rate,
            "clip": clip,
            "explained_variance": 1 - unexplained / spread,
        }
        return State(Policy(params, value_scale), learner), metrics, None
