"""PPO on Atari from pixels: python -m experiments.ppo_atari --env Pong"""

from dataclasses import replace

from jaxrl import Config, run_experiment
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.agents.ppo import PPOConfig
from jaxrl.networks.torsos import NetworkConfig

# After the rl_games recipe (ELU, per-pixel and value normalisation), with more and larger updates.
# The rate falls, so that a last update cannot spoil the policy. Tuned on Pong and Breakout.
DEFAULTS = Config(
    experiment="ppo_atari",
    env="Pong",
    total_steps=1_500_000,
    num_envs=32,
    agent=PPOConfig(
        rollout_length=64,
        epochs=4,
        num_minibatches=8,
        gae_lambda=0.9,
        learning_rate=4e-4,
        learning_rate_schedule="linear",
        final_fraction=0.05,
        target_kl=0.025,
        value_weight=1.0,
        entropy_weight=0.02,
        max_gradient_norm=1.0,
        normalise_values=True,
        shared_torso=True,
        network=NetworkConfig(torso="nature", hidden_sizes=(512,), activation="elu"),
        normalise=NormaliseConfig(observations=True, clip=5.0),
    ),
)

# Schulman et al. 2017, table 5.
PAPER = replace(
    DEFAULTS,
    total_steps=10_000_000,
    num_envs=8,
    agent=PPOConfig(
        rollout_length=128,
        epochs=3,
        num_minibatches=4,
        learning_rate=2.5e-4,
        learning_rate_schedule="linear",
        clip=0.1,
        clip_schedule="linear",
        value_weight=1.0,
        entropy_weight=0.01,
        shared_torso=True,
        network=NetworkConfig(torso="nature", hidden_sizes=(512,), activation="relu"),
    ),
)

# CleanRL's ppo_atari_envpool.py. It weighs half the squared error by 0.5.
CLEANRL = replace(
    PAPER,
    agent=replace(
        PAPER.agent, epochs=4, clip_schedule="constant", value_clip=0.1, value_weight=0.25
    ),
)

# Cobbe et al. 2020, as in their train-procgen, which too weighs half the squared error by 0.5.
PROCGEN = replace(
    DEFAULTS,
    env="StarpilotEasy-v0",
    total_steps=25_000_000,
    num_envs=64,
    agent=PPOConfig(
        rollout_length=256,
        epochs=3,
        num_minibatches=8,
        discount=0.999,
        learning_rate=5e-4,
        value_clip=0.2,
        value_weight=0.25,
        entropy_weight=0.01,
        shared_torso=True,
        network=NetworkConfig(torso="impala", hidden_sizes=(256,), activation="relu"),
        normalise=NormaliseConfig(rewards=True),
    ),
)

ACCELERATOR = replace(
    DEFAULTS,
    total_steps=10_000_000,
    num_envs=128,
    half_pools=True,
    agent=replace(
        DEFAULTS.agent,
        rollout_length=32,
        num_minibatches=16,
        learning_rate=3e-4,
        learning_rate_schedule="adaptive",
        final_fraction=0.0,
    ),
)

if __name__ == "__main__":
    presets = {"paper": PAPER, "cleanrl": CLEANRL, "procgen": PROCGEN, "accelerator": ACCELERATOR}
    run_experiment(DEFAULTS, presets)
