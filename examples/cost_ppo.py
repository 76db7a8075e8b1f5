"""PPO with a second critic, for the cost of speed: python cost_ppo.py --agent.penalty 2"""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax

import jaxrl
from experiments import ppo_control
from jaxrl.agents.ppo import PPO, PPOConfig, Sample
from jaxrl.core import Agent, Array, Metrics, PyTree, Spec, Trajectory
from jaxrl.maths.returns import generalised_advantages, transitions
from jaxrl.networks.inputs import Prepare

BASE = replace(ppo_control.DEFAULTS, experiment="cost_ppo", env="Hopper", log_info=("x_velocity",))
CRITIC: PyTree = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(1), lambda x: 100 * x[..., 0]])


@dataclass(frozen=True, kw_only=True)
class CostConfig(PPOConfig):
    penalty: float = 0.5  # the return that is given up for a unit of cost. At 0 this is PPO

    def make_agent(self, spec: Spec, prepare: Prepare) -> Agent:
        return CostPPO(spec, prepare, self)


@dataclass(frozen=True)
class CostPPO(PPO):
    config: CostConfig

    def initial_params(self, key: Array) -> PyTree:
        obs = jax.numpy.zeros(jax.tree.leaves(self.spec.obs)[0].shape)
        return super().initial_params(key) | {"cost": CRITIC.init(jax.random.fold_in(key, 1), obs)}

    def revise_samples(self, params: PyTree, batch: Trajectory, sample: Sample) -> Sample:
        config, steps = self.config, batch.steps
        costs = transitions(steps._replace(reward=steps.info["x_velocity"]), config.discount)
        values = CRITIC.apply(params["cost"], self.prepare(steps.obs))
        excess = generalised_advantages(costs, values, config.gae_lambda)
        advantage = sample.advantage - config.penalty * excess
        return sample._replace(advantage=advantage, added=values[:-1] + excess)

    def loss(self, params: PyTree, sample: Sample, clip: Array) -> tuple[Array, Metrics]:
        loss, metrics = super().loss(params, sample, clip)
        error = (CRITIC.apply(params["cost"], self.prepare(sample.seen.obs)) - sample.added) ** 2
        return loss + error, metrics | {"cost_loss": error}


if __name__ == "__main__":
    jaxrl.run_experiment(replace(BASE, agent=CostConfig(**vars(BASE.agent))))
