"""TRPO on Atari from pixels: python -m experiments.trpo_atari --env Pong"""

from jaxrl import Config, run_experiment
from jaxrl.agents.trpo import TRPOConfig
from jaxrl.networks.torsos import NetworkConfig

# No running normaliser: it would move the policy outside the trust region.
DEFAULTS = Config(
    experiment="trpo_atari",
    env="Pong",
    total_steps=10_000_000,
    num_envs=16,
    agent=TRPOConfig(
        rollout_length=64,
        max_kl=0.002,
        damping=0.01,
        fisher_fraction=0.125,
        entropy_weight=0.01,
        learning_rate=3e-4,
        epochs=2,
        num_minibatches=4,
        normalise_values=True,
        network=NetworkConfig(torso="nature", hidden_sizes=(512,), activation="elu"),
    ),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS)
