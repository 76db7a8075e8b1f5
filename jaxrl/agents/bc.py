"""Behaviour cloning: supervised learning of the recorded actions.

Its policy is PPO's, so --init-from can go on from it. The critic stays untrained, and the spread
of continuous actions stays at its start, which leaves PPO room to explore.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from jaxrl.agents.normalise import NormaliseConfig, Normaliser
from jaxrl.agents.on_policy import OnPolicy, Policy
from jaxrl.agents.wrapper import Wrapper
from jaxrl.core import (
    Agent,
    Array,
    CloningConfig,
    Metrics,
    Offline,
    Plan,
    PyTree,
    ReplayConfig,
    Spec,
    State,
    TimeStep,
    Trajectory,
)
from jaxrl.errors import require, require_range
from jaxrl.maths import schedules
from jaxrl.maths.optimisation import mean_gradient
from jaxrl.maths.optimisers import Optimiser, OptimiserConfig, gradient_norm
from jaxrl.networks.actor_critic import Sequences, as_samples
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.spaces.kinds import split


@dataclass(frozen=True, kw_only=True)
class BCConfig(OptimiserConfig):
    """Behaviour cloning."""

    rollout_length: int = 125
    """Steps that each environment plays between two rounds of updates, to show the score."""
    learning_rate: float = 1e-3
    """The learning rate at the start."""
    final_fraction: float = 0.02
    """The rate falls linearly to this fraction of its start."""
    shared_torso: bool = False
    """As for the PPO run that will start from this one."""
    initial_log_std: float = -1.5
    """Of continuous actions, whose bounds are at -1 and 1."""
    cloning: CloningConfig = CloningConfig()
    network: NetworkConfig = NetworkConfig()
    normalise: NormaliseConfig = NormaliseConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "rollout_length", 1)
        require_range(self, "learning_rate", 0)
        require_range(self, "final_fraction", 0, 1)
        require_range(self, "initial_log_std", -20, 20)
        require(
            not self.normalise.rewards,
            "Cloning reads no rewards. Use --agent.normalise.no-rewards.",
        )
        self.network.require_support()

    def build(self, spec: Spec) -> Agent:
        """Builds the agent, wrapped in observation normalisation."""
        return Wrapper(
            partial(BC, spec, config=self), Normaliser(self.normalise, spec, discount=0.0)
        )


@dataclass(frozen=True)
class BC(OnPolicy):
    """The behaviour cloning agent."""

    config: BCConfig

    @property
    def plan(self) -> Plan:
        """Asks for single transitions from a replay that the demonstrations fill."""
        cloning = self.config.cloning
        replay = ReplayConfig(batch_size=cloning.batch_size, warm_up_steps=0)
        offline = Offline(cloning.updates, cloning.held_out)
        return Plan(self.config.rollout_length, replay, offline=offline)

    @property
    def optimiser(self) -> Optimiser:
        """The config's, with gradients clipped to a global norm of 1."""
        return Optimiser(self.config, 1.0)

    def init(self, key: Array) -> State:
        """Initialises the network and the optimiser."""
        policy = self.initial_policy(key)
        return State(policy, self.optimiser.init(policy.params))

    def act(
        self, policy: Policy, carry: PyTree, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """Acts as PPO does, but records only the log-probability."""
        action, carry, extras = super().act(policy, carry, step, key, explore=explore)
        return action, carry, {"log_prob": extras.log_prob}  # the value means nothing

    def loss(self, params: PyTree, sample: tuple[Sequences, Array]) -> tuple[Array, Metrics]:
        """The cross-entropy of the discrete choices plus the mean squared error of the rest."""
        space, action = self.spec.action, jax.lax.collapse(sample[1], 0, 2)
        pi = jax.tree.map(lambda x: x[:, 0], self.forward(params, sample[0]).pi)
        (choices, values), (likeliest, means) = split(space, action), split(space, pi.mode())
        metrics = {"loss": jnp.zeros(len(action))}
        if space.sizes:
            own = pi.discrete if space.continuous else pi
            log_prob = own.log_prob(choices.astype(jnp.int32).reshape(own.mode().shape))
            metrics = {"loss": -log_prob, "accuracy": (likeliest == choices).all(axis=1)}
        if space.continuous:
            metrics["loss"] += jnp.mean((means - values) ** 2, axis=1)
        metrics = jax.tree.map(lambda x: x[:, None], metrics)
        return metrics["loss"], metrics

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, None]:
        """Takes one supervised gradient step on a batch of demonstrations."""
        config, params = self.config, state.policy.params
        action, valid = as_samples((batch.action, ~batch.steps.last[:-1]), {})
        sample = Sequences.of_moves(batch.steps, {}), action
        gradient, metrics = mean_gradient(self.loss, params, sample, valid)
        rate = config.learning_rate * schedules.linear(1.0, config.final_fraction, progress)
        params, optimiser = self.optimiser.step(params, gradient, state.learner, rate)
        metrics |= gradient_norm(gradient) | {"learning_rate": rate}
        return State(state.policy._replace(params=params), optimiser), metrics, None
