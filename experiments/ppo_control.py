"""PPO on vector observations: python -m experiments.ppo_control --env HalfCheetah"""

from dataclasses import replace

from jaxrl import Config, run_experiment
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.agents.ppo import PPOConfig
from jaxrl.auto import AUTO
from jaxrl.networks.torsos import NetworkConfig

# docs/benchmarks.md names the tasks that these were tuned on.
DEFAULTS = Config(
    experiment="ppo_control",
    env="CartPole-v1",
    total_steps=1_000_000,
    num_envs=16,
    xla_threads=1,
    agent=PPOConfig(
        rollout_length=125,
        epochs=10,
        num_minibatches=10,
        learning_rate=6e-4,
        learning_rate_schedule="linear",
        final_fraction=0.02,
        discount=AUTO,
        gae_lambda=AUTO,
        initial_log_std=AUTO,
        held_noise_steps=AUTO,
        entropy_weight=0.003,
        normalise_values=True,
        normalise=NormaliseConfig(observations=True, damp_rare=True),
    ),
)

# Schulman et al. 2017, table 3, with the normalisation of the authors' code.
PAPER = replace(
    DEFAULTS,
    num_envs=1,
    agent=PPOConfig(
        rollout_length=2048,
        epochs=10,
        num_minibatches=32,
        learning_rate=3e-4,
        normalise=NormaliseConfig(observations=True, rewards=True),
    ),
)

# Tuned on Breakout (seed 0), where a smaller lambda or entropy bonus settles for a poor policy.
MINATAR = replace(
    DEFAULTS,
    env="gymnax/Breakout-MinAtar",
    total_steps=10_000_000,
    num_envs=64,
    agent=PPOConfig(
        rollout_length=128,
        epochs=2,
        num_minibatches=16,
        gae_lambda=0.99,
        learning_rate=2e-3,
        learning_rate_schedule="linear",
        entropy_weight=0.06,
        normalise_values=True,
        shared_torso=True,
        network=NetworkConfig(torso="minatar", hidden_sizes=(128,), activation="relu"),
    ),
)

ACCELERATOR = replace(
    DEFAULTS,
    total_steps=10_000_000,
    num_envs=512,
    half_pools=True,
    xla_threads=None,
    agent=PPOConfig(
        rollout_length=32,
        epochs=5,
        num_minibatches=8,
        learning_rate=6e-4,
        learning_rate_schedule="linear",
        final_fraction=0.02,
        initial_log_std=-0.7,
        normalise_values=True,
        normalise=NormaliseConfig(observations=True),
        network=NetworkConfig(hidden_sizes=(256, 256)),
    ),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS, {"paper": PAPER, "minatar": MINATAR, "accelerator": ACCELERATOR})
