"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347).

Beyond the paper: returns bootstrap at time limits, advantages are standardised per minibatch
and gradients are clipped. Value clipping, normalisation and the KL-adaptive rate are options.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxrl.agents.on_policy import OnPolicy, OnPolicyConfig, Policy, explained_variance
from jaxrl.agents.wrapper import wrap
from jaxrl.auto import IntOrAuto
from jaxrl.core import Agent, Array, Metrics, Plan, PyTree, Spec, State, Trajectory
from jaxrl.errors import require_range
from jaxrl.maths import schedules
from jaxrl.maths.optimisation import mean_gradient, require_minibatches, shuffled_minibatches
from jaxrl.maths.optimisers import Optimiser, gradient_norm
from jaxrl.maths.returns import generalised_advantages, transitions
from jaxrl.maths.statistics import Moments, standardise
from jaxrl.networks.actor_critic import Output, Sequences, as_samples
from jaxrl.networks.inputs import Prepare
from jaxrl.ops import bundles


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnPolicyConfig):
    """Proximal policy optimisation."""

    epochs: int = 4
    """Passes over each rollout."""
    num_minibatches: int = 4
    """Gradient steps per pass. It must divide num-envs x rollout-length; with memory, num-envs."""
    learning_rate: float = 3e-4
    """The learning rate at the start."""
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
    shared_torso: bool = False
    """The policy and the value use one torso."""
    held_noise_steps: IntOrAuto = 0
    """In the run's first steps, each draw of the policy's noise is held for a random while."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "epochs num_minibatches", 1, 10**6)
        require_range(self, "final_fraction", 0, 1)
        require_range(self, "held_noise_steps", 0)
        require_range(self, "learning_rate clip value_clip value_weight entropy_weight", 0)
        require_range(self, "target_kl max_gradient_norm adam_epsilon", 1e-12)

    def build(self, spec: Spec) -> Agent:
        """Builds the agent, wrapped in observation and reward normalisation."""
        recurrent = self.network.memory != "none"
        require_minibatches(spec.num_envs, self.rollout_length, self.num_minibatches, recurrent)
        return wrap(self, spec)

    def make_agent(self, spec: Spec, prepare: Prepare) -> Agent:
        """Builds the inner agent. Override it to use a subclass of `PPO`."""
        return PPO(spec, prepare, self)


class Learner(NamedTuple):
    """The learner's state: the optimiser's state and the current learning rate."""

    optimiser: optax.OptState
    rate: Array


class Sample(NamedTuple):
    """The loss's input: transitions [N, L]. `value` and `target` are in the critic's units."""

    seen: Any  # `Sequences`
    action: Array
    log_prob: Array
    value: Array
    target: Array
    advantage: Array
    valid: Array
    added: PyTree = None  # from `PPO.added_to_samples`


class EntryByEntry(Optimiser):
    """Optimises each top-level entry of the parameters separately, so each is clipped alone.

    A subclass's entries would change the rounding of a shared norm, even with zero gradients.
    """

    def init(self, params: PyTree) -> optax.OptState:
        """Returns a state for each entry, or the only one's."""
        init = super().init
        return init(params) if len(params) == 1 else {k: init(x) for k, x in params.items()}

    def step(self, params: PyTree, gradient: PyTree, state: PyTree, rate: Any) -> PyTree:
        """Takes a step with each entry."""
        step = super().step
        if len(params) == 1:
            return step(params, gradient, state, rate)
        pairs = {name: step(x, gradient[name], state[name], rate) for name, x in params.items()}
        return {k: x[0] for k, x in pairs.items()}, {k: x[1] for k, x in pairs.items()}


@dataclass(frozen=True)
class PPO(OnPolicy):
    """The PPO agent, with the clipped surrogate objective."""

    config: PPOConfig

    @property
    def plan(self) -> Plan:
        """Asks for fresh rollouts, without replay."""
        config = self.config
        return Plan(
            config.rollout_length,
            minibatches=config.num_minibatches,
            held_noise_steps=config.held_noise_steps,
        )

    @property
    def optimiser(self) -> Optimiser:
        """The config's, with gradient clipping."""
        return EntryByEntry(self.config, self.config.max_gradient_norm, self.config.adam_epsilon)

    def init(self, key: Array) -> State:
        """Initialises the network, the optimiser and the learning rate."""
        policy, rate = self.initial_policy(key), jnp.float32(self.config.learning_rate)
        return State(policy, Learner(self.optimiser.init(policy.params), rate))

    def loss(self, params: PyTree, sample: Sample, clip: Array) -> tuple[Array, Metrics]:
        """Returns each transition's loss and metrics, [N, L]. `learn` averages the valid ones."""
        return self.clipped_loss(self.forward(params, sample.seen), sample, clip)

    def clipped_loss(self, output: Output, sample: Sample, clip: Array) -> tuple[Array, Metrics]:
        """The clipped surrogate loss with its value and entropy terms (eq. 9, negated)."""
        config, (pi, value, _) = self.config, output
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

    def added_to_samples(self, batch: Trajectory) -> PyTree:
        """Returns extra arrays [T, B, ...] for a subclass's loss; by default, none.

        They are shuffled with the transitions, and reach the loss as `Sample.added`.
        """
        return None

    def revise_samples(self, params: PyTree, batch: Trajectory, sample: Sample) -> Sample:
        """Returns a rollout's samples [T, B] to learn from. Their `seen` is not yet set.

        A subclass with a second critic in `params` changes the advantages here.
        """
        return sample

    def samples(self, policy: Policy, batch: Trajectory) -> tuple[Sample, Moments]:
        """Turns a rollout into samples with GAE advantages, and returns the updated value scale."""
        config, values, scale = self.config, self.values(policy, batch), policy.value_scale
        moves = transitions(batch.steps, config.discount)
        advantage = generalised_advantages(moves, values, config.gae_lambda)
        target = values[:-1] + advantage
        if config.normalise_values:
            scale = scale.update(target, moves.valid)
        sample = Sample(
            seen=None,
            action=batch.action,
            log_prob=batch.extras.log_prob,
            value=scale.normalise(values[:-1]),
            target=scale.normalise(target),
            advantage=advantage,
            valid=moves.valid,
            added=self.added_to_samples(batch),
        )
        sample = as_samples(self.revise_samples(policy.params, batch, sample), batch.carry)
        return sample._replace(seen=Sequences.of_moves(batch.steps, batch.carry)), scale

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, None]:
        """Runs several epochs of gradient steps on shuffled minibatches of the rollout."""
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
            params, optimiser = self.optimiser.step(
                params, gradient, learner.optimiser, learner.rate
            )
            metrics |= gradient_norm(gradient)
            return (params, learner._replace(optimiser=optimiser)), metrics

        def epoch(carry: tuple[PyTree, Learner], key: Array) -> tuple[PyTree, Metrics]:
            minibatches = shuffled_minibatches(key, len(samples.valid), config.num_minibatches)
            (params, learner), metrics = bundles.scan(gradient_step, carry, minibatches)
            if config.learning_rate_schedule == "adaptive":
                kl = metrics["kl"].mean()
                rate = schedules.adapt_to_kl(
                    learner.rate, kl, config.target_kl, config.learning_rate
                )
                learner = learner._replace(rate=rate)
            return (params, learner), metrics

        keys = jax.random.split(key, config.epochs)
        (params, learner), metrics = bundles.scan(epoch, (state.policy.params, learner), keys)
        metrics = jax.tree.map(jnp.mean, metrics) | {
            "learning_rate": learner.rate,
            "clip": clip,
            "explained_variance": explained_variance(samples.target, samples.value, samples.valid),
        }
        return State(Policy(params, value_scale), learner), metrics, None
