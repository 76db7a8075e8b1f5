"""DroQ (Hiraoka et al. 2022, arXiv:2110.02034): python droq.py --env Hopper"""

from dataclasses import dataclass, replace

import flax.linen as nn

import jaxrl
from experiments import sac_control
from jaxrl.agents.sac import SAC, SACConfig
from jaxrl.core import Agent, Array, Spec
from jaxrl.networks.inputs import Prepare


@dataclass(frozen=True)
class DroQConfig(SACConfig):
    dropout: float = 0.01
    """The share of the critics' hidden units that each pass drops, in the targets too."""

    def make_agent(self, spec: Spec, prepare: Prepare) -> Agent:
        return DroQ(self, spec, prepare)


class DropoutCritic(nn.Module):
    config: DroQConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for size in self.config.network.hidden_sizes:
            x = nn.Dropout(self.config.dropout, deterministic=False)(nn.Dense(size)(x))
            x = nn.relu(nn.LayerNorm()(x))
        return nn.Dense(1)(x)


@dataclass(frozen=True)
class DroQ(SAC):
    config: DroQConfig

    @property
    def critic(self) -> nn.Module:
        return DropoutCritic(self.config)

    def actor_loss(self, outputs: Array, log_prob: Array, temperature: Array) -> Array:
        return temperature * log_prob - self.expected(outputs).mean(axis=0)  # not their minimum


# Four updates a step, each of the actor too. The paper has 20 of the critics, and one of the actor.
AGENT = DroQConfig(**vars(sac_control.DEFAULTS.agent))
AGENT = replace(AGENT, replay=replace(AGENT.replay, steps_per_update=0.25))
DEFAULTS = replace(sac_control.DEFAULTS, experiment="droq", agent=AGENT)

if __name__ == "__main__":
    jaxrl.run_experiment(DEFAULTS)
