"""QR-DQN (Dabney et al. 2018, arXiv:1710.10044): python qr_dqn.py --env LunarLander"""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax.numpy as jnp
import optax

import jaxrl
from experiments import dqn_control
from jaxrl.agents.dqn import DQN, DQNConfig
from jaxrl.core import Agent, Array, Spec
from jaxrl.networks.inputs import Prepare
from jaxrl.networks.q_network import QHead


@dataclass(frozen=True)
class QRDQNConfig(DQNConfig):
    quantiles: int = 32
    """Of each action's return. Their mean is its Q-value."""
    kappa: float = 1.0
    """The error at which the loss turns from squared to linear."""

    def make_agent(self, spec: Spec, prepare: Prepare) -> Agent:
        return QRDQN(self, spec, prepare)


@dataclass(frozen=True)
class QRDQN(DQN):
    config: QRDQNConfig

    @property
    def head(self) -> nn.Module:
        config = self.config
        return QHead(config.network, self.spec.action.size, config.dueling, (config.quantiles,))

    def td_loss(self, output: Array, target: Array) -> tuple[Array, Array]:
        """The quantile Huber loss (eq. 10), between every quantile and every target."""
        error = target[None] - output[:, None]
        tau = (jnp.arange(len(output))[:, None] + 0.5) / len(output)
        losses = jnp.abs(tau - (error < 0)) * optax.huber_loss(error, delta=self.config.kappa)
        loss = losses.mean(axis=1).sum()
        return loss, loss  # also the replay priority


AGENT = QRDQNConfig(**vars(dqn_control.DEFAULTS.agent))
DEFAULTS = replace(dqn_control.DEFAULTS, experiment="qr_dqn", agent=AGENT)

if __name__ == "__main__":
    jaxrl.run_experiment(DEFAULTS)
