"""PPO whose torso also learns to predict the next reward: python reward_ppo.py --env Hopper"""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxrl
from experiments import ppo_control
from jaxrl.agents.ppo import PPO, PPOConfig, Sample
from jaxrl.core import Agent, Array, Discrete, Metrics, PyTree, Spec, Trajectory
from jaxrl.networks.inputs import Prepare

HEAD = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(1)])


@dataclass(frozen=True, kw_only=True)
class RewardPPOConfig(PPOConfig):
    reward_weight: float = 1.0
    """Weight of the predicted reward's squared error. At 0 this is PPO."""

    def make_agent(self, spec: Spec, prepare: Prepare) -> Agent:
        return RewardPPO(spec, prepare, self)


@dataclass(frozen=True)
class RewardPPO(PPO):
    config: RewardPPOConfig

    def initial_params(self, key: Array) -> PyTree:
        inputs = jnp.zeros(self.feature_size + self.spec.action.size)
        head = HEAD.init(jax.random.fold_in(key, 1), inputs)  # PPO keeps its key, so its weights
        return super().initial_params(key) | {"reward_head": head}

    def added_to_samples(self, batch: Trajectory) -> Array:
        return batch.steps.reward[1:]  # a move's reward arrives with the next step

    def loss(self, params: PyTree, sample: Sample, clip: Array) -> tuple[Array, Metrics]:
        output, features = self.forward_with_features(params, sample.seen)
        loss, metrics = self.clipped_loss(output, sample, clip)
        action = sample.action
        if isinstance(self.spec.action, Discrete):
            action = jax.nn.one_hot(action, self.spec.action.size)
        predicted = HEAD.apply(params["reward_head"], jnp.concatenate([features, action], axis=-1))
        error = (jnp.asarray(predicted)[..., 0] - sample.added) ** 2
        return loss + self.config.reward_weight * error, metrics | {"reward_loss": error}


AGENT = RewardPPOConfig(**vars(ppo_control.DEFAULTS.agent))
DEFAULTS = replace(ppo_control.DEFAULTS, experiment="reward_ppo", agent=AGENT)

if __name__ == "__main__":
    jaxrl.run_experiment(DEFAULTS)
