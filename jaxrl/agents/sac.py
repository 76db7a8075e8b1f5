"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018, arXiv:1812.05905).

Entropy is in the agent's units, where -1 and 1 are the bounds. Targets bootstrap at time limits,
and an n-step target holds the entropy of its last step only.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl.agents.critics import CriticConfig, Critics, CriticState, Policy, lowest
from jaxrl.agents.normalise import Normalised
from jaxrl.core import Agent, Array, Box, Metrics, Plan, PyTree, Spec, State, TimeStep, Trajectory
from jaxrl.errors import require_range
from jaxrl.maths.distributions import SquashedGaussian
from jaxrl.maths.optimisation import descend
from jaxrl.networks.continuous import Head
from jaxrl.networks.inputs import Prepare
from jaxrl.spaces import require_actions

LOG_STDS = -10.0, 2.0


@dataclass(frozen=True)
class SACConfig(CriticConfig):
    """Soft actor-critic."""

    temperature: float = 1.0
    """Alpha, the weight of the entropy, at the start."""
    learn_temperature: bool = True
    """Steer alpha so that the policy keeps its target entropy."""
    target_entropy: float = -1.0
    """For each dimension of the action."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "temperature", 1e-12)
        require_range(self, "target_entropy", LOG_STDS[0], math.log(2))  # the uniform policy's

    def build(self, spec: Spec) -> Agent:
        """Builds the agent, wrapped in normalisation. The actions must be continuous."""
        require_actions(spec, Box, "SAC")
        return Normalised(partial(SAC, self, spec), self.normalise, spec, self.discount)


class Learner(NamedTuple):
    """The learner's state: the critics, the temperature and the optimisers' states."""

    critics: CriticState
    optimiser: optax.OptState
    log_temperature: Array
    temperature_optimiser: optax.OptState


@dataclass(frozen=True)
class SAC:
    """The SAC agent."""

    config: SACConfig
    spec: Spec
    prepare: Prepare

    @property
    def plan(self) -> Plan:
        """Asks for n-step windows from replay."""
        return self.config.plan

    @property
    def critics(self) -> Critics:
        """The critics and their encoder."""
        return Critics(self.config, self.spec, self.prepare)

    @property
    def actor(self) -> Head:
        """The actor network, which gives a mean and a log std for each dimension of the action."""
        return Head(self.config.network, 2 * self.spec.action.size, gain=0.01)

    def init(self, key: Array) -> State:
        """Initialises the actor, the critics, the temperature and their optimisers."""
        critic_key, actor_key = jax.random.split(key)
        encoder, critics, features = self.critics.init(critic_key)
        actor, optimiser = self.actor.init(actor_key, features), self.config.optimiser
        log_temperature = jnp.log(jnp.float32(self.config.temperature))
        learner = Learner(
            critics, optimiser.init(actor), log_temperature, optimiser.init(log_temperature)
        )
        return State(Policy(encoder, actor), learner)

    def init_carry(self, policy: Policy, env_ids: Array, key: Array) -> PyTree:
        """Returns an empty carry."""
        return ()

    def pi(self, actor: PyTree, features: Array) -> SquashedGaussian:
        """Returns the policy's action distribution for encoded observations."""
        mean, log_std = jnp.split(self.actor.apply(actor, features), 2, axis=-1)  # type: ignore[arg-type]
        return SquashedGaussian(mean, jnp.clip(log_std, *LOG_STDS))

    def act(
        self, policy: Policy, carry: PyTree, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """Samples an action from the policy, or takes tanh(mean) when not exploring."""
        pi = self.pi(policy.actor, self.critics.encode(policy.encoder, step.obs))
        return pi.sample_with_log_prob(key)[0] if explore else pi.mode(), carry, ()

    def soft_value(
        self, actor: PyTree, critics: PyTree, temperature: Array, key: Array, features: Array
    ) -> tuple[Array, Array]:
        """Returns the soft value min Q - alpha log pi at a sampled action (eq. 3), and log pi."""
        action, log_prob = self.pi(actor, features).sample_with_log_prob(key)
        q = lowest(self.critics.q_values(critics, features, action))
        return q - temperature * log_prob, log_prob

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, Array]:
        """Updates the critics, the actor, the temperature and the target critics, once each."""
        config, (encoder, actor), learner = self.config, state.policy, state.learner
        next_key, fit_key, actor_key = jax.random.split(key, 3)
        log_temperature, temperature = learner.log_temperature, jnp.exp(learner.log_temperature)

        def next_value(features: Array) -> Array:
            return self.soft_value(actor, learner.critics.target, temperature, next_key, features)[
                0
            ]

        fit = self.critics.fit(encoder, learner.critics, batch, next_value, fit_key)

        def actor_loss(actor: PyTree) -> tuple[Array, Array]:  # eq. 9
            value, log_prob = self.soft_value(
                actor, fit.critics.params, temperature, actor_key, fit.features
            )
            return -jnp.mean(value), -jnp.mean(log_prob)

        gradient, entropy = jax.grad(actor_loss, has_aux=True)(actor)
        direction, optimiser = config.optimiser.update(gradient, learner.optimiser)
        policy = Policy(fit.encoder, descend(actor, direction, config.actor_rate))

        temperature_optimiser = learner.temperature_optimiser
        if config.learn_temperature:  # eq. 18, with log alpha in the place of alpha
            surplus = entropy - config.target_entropy * self.spec.action.size
            direction, temperature_optimiser = config.optimiser.update(
                surplus, temperature_optimiser
            )
            log_temperature = descend(log_temperature, direction, config.learning_rate)

        learner = Learner(
            self.critics.track(fit.critics), optimiser, log_temperature, temperature_optimiser
        )
        metrics = fit.metrics | {"entropy": entropy, "temperature": temperature}
        return State(policy, learner), metrics, fit.error
