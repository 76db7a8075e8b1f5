"""IMPALA on Atari from pixels: python -m experiments.impala_atari --env Pong"""

from dataclasses import replace

from jaxrl import Config, run_experiment
from jaxrl.agents.a2c import A2CConfig, IMPALAConfig
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.networks.torsos import NetworkConfig

DEFAULTS: Config[A2CConfig] = Config(
    experiment="impala_atari",
    env="Pong",
    total_steps=2_500_000,
    num_envs=16,
    actors=2,
    lag=1,
    agent=IMPALAConfig(
        rollout_length=20,
        gae_lambda=0.95,
        num_minibatches=2,
        optimiser="adam",
        learning_rate=4e-4,
        max_gradient_norm=1.0,
        value_weight=0.5,
        entropy_weight=0.01,
        normalise_values=True,
        shared_torso=True,
        network=NetworkConfig(torso="nature", hidden_sizes=(512,), activation="elu"),
        normalise=NormaliseConfig(observations=True, clip=5.0),
    ),
)

# Espeholt et al. 2018, table G.1, with the deep network. Its loss is a sum over 640 steps and ours
# a mean, so the gradient's limit is divided by 640, and RMSProp's epsilon by its square.
PAPER = replace(
    DEFAULTS,
    total_steps=50_000_000,
    num_envs=32,
    agent=IMPALAConfig(
        learning_rate=6e-4,
        final_fraction=0.0,
        optimiser_epsilon=0.01 / 640**2,
        max_gradient_norm=40 / 640,
        entropy_weight=0.01,
        shared_torso=True,
        network=NetworkConfig(torso="impala", hidden_sizes=(256,), activation="relu"),
    ),
)

# Mnih et al. 2016, section 8, on the Nature CNN. Its loss is a sum over 5 steps.
A3C = replace(
    PAPER,
    num_envs=16,
    actors=16,
    agent=A2CConfig(
        num_minibatches=16,
        final_fraction=0.0,
        optimiser_epsilon=0.1 / 5**2,
        max_gradient_norm=40 / 5,
        entropy_weight=0.01,
        shared_torso=True,
        network=NetworkConfig(torso="nature", hidden_sizes=(256,), activation="relu"),
    ),
)

# On one GPU an actor would queue behind the learner's kernels, so they take turns.
ACCELERATOR = replace(
    DEFAULTS,
    total_steps=10_000_000,
    num_envs=128,
    actors=1,
    lag=0,
    half_pools=True,
    agent=replace(DEFAULTS.agent, num_minibatches=8),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS, {"paper": PAPER, "a3c": A3C, "accelerator": ACCELERATOR})
