"""PPO with random network distillation (Burda et al. 2019, arXiv:1810.12894): python rnd.py

Unlike in the paper, one critic learns the sum of both rewards.
"""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxrl
from experiments import ppo_control
from jaxrl.agents.ppo import PPO, PPOConfig
from jaxrl.core import Agent, Array, Metrics, PyTree, Spec, State, Trajectory
from jaxrl.networks.inputs import Prepare

NETWORK = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(32)])
ADAM = optax.adam(3e-3)


@dataclass(frozen=True, kw_only=True)
class RNDConfig(PPOConfig):
    curiosity: float = 1.0
    """Weight of the predictor's error, standardised over the rollout. At 0 this is PPO."""

    def make_agent(self, spec: Spec, prepare: Prepare) -> Agent:
        return RND(spec, prepare, self)


@dataclass(frozen=True)
class RND(PPO):
    config: RNDConfig

    def initial_fork_state(self, key: Array) -> PyTree:
        inputs = jnp.zeros(sum(space.size for space in jax.tree.leaves(self.spec.obs)))
        target, predictor = (NETWORK.init(own, inputs) for own in jax.random.split(key))
        return {"target": target, "predictor": predictor, "adam": ADAM.init(predictor)}

    def errors(self, predictor: PyTree, batch: Trajectory) -> Array:
        """How badly it predicts the fixed network, on the observations that were reached."""
        shape, inputs = batch.steps.reward.shape, jax.tree.leaves(self.prepare(batch.steps.obs))
        x = jnp.concatenate([x.reshape(*shape, -1) for x in inputs], axis=-1)[1:]
        guess, truth = (NETWORK.apply(own, x) for own in (predictor, self.fork_state["target"]))
        return optax.squared_error(jnp.asarray(guess), jnp.asarray(truth)).mean(axis=-1)

    def added_to_rewards(self, batch: Trajectory) -> Array:
        errors = self.errors(self.fork_state["predictor"], batch)
        return self.config.curiosity * (errors - errors.mean()) / (errors.std() + 1e-8)

    def update_fork_state(
        self, state: State, batch: Trajectory, key: Array
    ) -> tuple[PyTree, Metrics]:
        predictor = self.fork_state["predictor"]
        loss, gradient = jax.value_and_grad(lambda x: self.errors(x, batch).mean())(predictor)
        change, adam = ADAM.update(gradient, self.fork_state["adam"])
        predictor = optax.apply_updates(predictor, change)
        return self.fork_state | {"predictor": predictor, "adam": adam}, {"novelty": loss}


AGENT = RNDConfig(**vars(ppo_control.DEFAULTS.agent))
DEFAULTS = replace(
    ppo_control.DEFAULTS, experiment="rnd", env="MountainCar-v0", total_steps=500_000, agent=AGENT
)

if __name__ == "__main__":
    jaxrl.run_experiment(DEFAULTS)
