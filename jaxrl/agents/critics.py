"""What DDPG, TD3 and SAC share: critics that regress on bootstrapped returns from replay.

Only the critics' loss trains the image encoder, and it has no target copy (as in DrQ-v2).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.core import Array, Metrics, Plan, PyTree, ReplayConfig, Spec, Trajectory
from jaxrl.errors import require, require_range
from jaxrl.maths.optimisation import adam, descend
from jaxrl.maths.returns import n_step_lookahead
from jaxrl.networks.continuous import Encoder, QEnsemble
from jaxrl.networks.inputs import Prepare, example_inputs, random_shift
from jaxrl.networks.torsos import NetworkConfig


@dataclass(frozen=True)
class CriticConfig:
    """The settings that DDPG, TD3 and SAC share."""

    rollout_length: int = 16
    """Steps of each environment between two rounds of updates."""
    discount: float = 0.99
    """Gamma."""
    n_steps: int = 1
    """Rewards summed before the target bootstraps."""
    num_critics: int = 2
    """The target takes the lowest of their values."""
    learning_rate: float = 3e-4
    """Adam's rate."""
    actor_learning_rate: float | None = None
    """The actor's, if it differs."""
    max_gradient_norm: float | None = None
    """Gradients are scaled down to this global norm."""
    target_rate: float = 0.005
    """Tau: how far the target networks move to the online ones in each of their updates."""
    random_shift: int = 0
    """Augmentation: replayed images move by up to this many pixels each way."""
    replay: ReplayConfig = ReplayConfig()
    network: NetworkConfig = NetworkConfig(hidden_sizes=(256, 256), activation="relu")
    normalise: NormaliseConfig = NormaliseConfig()

    def __post_init__(self) -> None:
        require_range(self, "rollout_length n_steps", 1)
        require_range(self, "num_critics", 1, 1000)
        require_range(self, "discount target_rate", 0, 1)
        require_range(self, "learning_rate actor_learning_rate", 0)
        require_range(self, "max_gradient_norm", 1e-12)
        require_range(self, "random_shift", 0, 1000)
        self.network.require_support()
        require(
            not self.random_shift or self.network.torso != "mlp",
            "Random shifts are for images. Use --agent.random-shift 0, or another torso than mlp.",
        )

    @property
    def plan(self) -> Plan:
        """The agent's plan, which asks for n-step windows from replay."""
        return Plan(self.rollout_length, self.replay, self.n_steps)

    @property
    def optimiser(self) -> optax.GradientTransformation:
        """Adam, with gradient clipping if set."""
        return adam(self.max_gradient_norm, 1e-8)

    @property
    def actor_rate(self) -> float:
        """The actor's learning rate, which defaults to the critics'."""
        return self.learning_rate if self.actor_learning_rate is None else self.actor_learning_rate


class Policy(NamedTuple):
    """The parameters needed to act: the encoder's and the actor's."""

    encoder: PyTree
    actor: PyTree


class CriticState(NamedTuple):
    """The critics' online parameters, target parameters and optimiser state."""

    params: PyTree
    target: PyTree
    optimiser: optax.OptState  # of the encoder too


class Fit(NamedTuple):
    """The result of one gradient step of the critics and the encoder."""

    encoder: PyTree
    critics: CriticState
    features: Array  # of the batch's first row, for the actor's loss
    error: Array  # [B], the critics' mean absolute error
    metrics: Metrics


@dataclass(frozen=True)
class Critics:
    """An ensemble of Q-functions on a shared encoder, and its update."""

    config: CriticConfig
    spec: Spec
    prepare: Prepare

    @property
    def encoder(self) -> Encoder:
        """The observation encoder."""
        return Encoder(self.config.network)

    @property
    def ensemble(self) -> QEnsemble:
        """The network that holds all the critics."""
        return QEnsemble(self.config.network, self.config.num_critics)

    def init(self, key: Array) -> tuple[PyTree, CriticState, Array]:
        """Returns initial encoder parameters, the critics' state, and example features."""
        encoder_key, critic_key = jax.random.split(key)
        features, encoder = self.encoder.init_with_output(encoder_key, example_inputs(self.spec))
        params = self.ensemble.init(critic_key, features, jnp.zeros((1, self.spec.action.size)))
        optimiser = self.config.optimiser.init((encoder, params))
        return encoder, CriticState(params, params, optimiser), features

    def encode(self, encoder: PyTree, obs: PyTree, shift_key: Array | None = None) -> Array:
        """Encodes raw observations. With `shift_key`, applies any random-shift augmentation."""
        if shift_key is not None and self.config.random_shift:
            obs = jax.tree.map(lambda x: random_shift(x, self.config.random_shift, shift_key), obs)
        return self.encoder.apply(encoder, self.prepare(obs))  # type: ignore[return-value]

    def q_values(self, params: PyTree, features: Array, action: Array) -> Array:
        """Returns Q-values [critics, B], for as many critics as `params` holds."""
        ensemble = self.ensemble.clone(size=len(jax.tree.leaves(params)[0]))
        return ensemble.apply(params, features, action)  # type: ignore[return-value]

    def fit(
        self,
        encoder: PyTree,
        critics: CriticState,
        batch: Trajectory,
        next_value: Callable[[Array], Array],
        key: Array,
    ) -> Fit:
        """Takes one gradient step toward n-step returns that bootstrap from `next_value`."""
        shift_key, next_shift_key = jax.random.split(key)
        ahead = n_step_lookahead(batch.steps, self.config.discount)
        next_features = self.encode(encoder, ahead.obs, next_shift_key)
        target = ahead.reward + ahead.discount * next_value(next_features)
        chex.assert_equal_shape([target, batch.weight])
        obs = jax.tree.map(lambda x: x[0], batch.steps.obs)

        def loss(params: tuple[PyTree, PyTree]) -> tuple[Array, tuple[Array, Array]]:
            features = self.encode(params[0], obs, shift_key)
            q = self.q_values(params[1], features, batch.action[0])
            return jnp.mean(batch.weight * jnp.sum((q - target[None]) ** 2, axis=0)), (features, q)

        params = encoder, critics.params
        (q_loss, (features, q)), gradient = jax.value_and_grad(loss, has_aux=True)(params)
        direction, optimiser = self.config.optimiser.update(gradient, critics.optimiser)
        encoder, new_params = descend(params, direction, self.config.learning_rate)
        critics = CriticState(new_params, critics.target, optimiser)
        error = jnp.mean(jnp.abs(q - target[None]), axis=0)
        return Fit(encoder, critics, features, error, {"q_loss": q_loss, "q": jnp.mean(q)})

    def track(self, critics: CriticState) -> CriticState:
        """Moves the target critics toward the online ones by Polyak averaging."""
        target = optax.incremental_update(critics.params, critics.target, self.config.target_rate)
        return critics._replace(target=target)


def lowest(q: Array) -> Array:
    """The least of the critics' values [N, B] -> [B], for use under a gradient.

    The gradient of `min` divides by the number of values that equal it. XLA may compute them a
    second time, with other rounding, and then that is 0 / 0.
    """
    is_lowest = jnp.arange(len(q))[:, None] == jnp.argmin(q, axis=0)[None]
    return jnp.sum(q, axis=0, where=is_lowest)
