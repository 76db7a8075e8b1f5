"""PQN on Atari from pixels: python -m experiments.pqn_atari --env Pong"""

from dataclasses import replace

from jaxrl import Config, run_experiment
from jaxrl.agents.epsilon import EpsilonConfig
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.agents.pqn import PQNConfig
from jaxrl.networks.torsos import NetworkConfig

NETWORK = NetworkConfig(torso="nature", hidden_sizes=(512,), activation="relu", norm="layer")

DEFAULTS = Config(
    experiment="pqn_atari",
    env="Pong",
    total_steps=2_000_000,
    num_envs=32,
    agent=PQNConfig(
        rollout_length=32,
        epochs=2,
        num_minibatches=16,
        q_lambda=0.8,
        epsilon=EpsilonConfig(end=0.01, fraction=0.05),
        network=NETWORK,
        normalise=NormaliseConfig(observations=True, clip=5.0),
    ),
)

# The Atari settings of the authors' code.
PAPER = replace(
    DEFAULTS,
    total_steps=50_000_000,
    num_envs=128,
    agent=PQNConfig(
        rollout_length=32,
        epochs=2,
        num_minibatches=32,
        epsilon=EpsilonConfig(end=0.001, fraction=0.1),
        network=NETWORK,
    ),
)

# After the MinAtar settings of the authors' code.
MINATAR = replace(
    DEFAULTS,
    env="gymnax/Breakout-MinAtar",
    total_steps=10_000_000,
    num_envs=128,
    xla_threads=1,
    agent=PQNConfig(
        rollout_length=32,
        epochs=2,
        num_minibatches=32,
        learning_rate=5e-4,
        final_fraction=0.0,
        epsilon=EpsilonConfig(end=0.05, fraction=0.1),
        network=replace(NETWORK, torso="minatar", hidden_sizes=(128,)),
    ),
)

ACCELERATOR = replace(
    DEFAULTS,
    total_steps=10_000_000,
    num_envs=128,
    half_pools=True,
    agent=replace(DEFAULTS.agent, epsilon=replace(DEFAULTS.agent.epsilon, fraction=0.02)),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS, {"paper": PAPER, "minatar": MINATAR, "accelerator": ACCELERATOR})
