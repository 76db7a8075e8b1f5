"""DQN on vector observations: python -m experiments.dqn_control --env LunarLander"""

from dataclasses import replace

from jaxrl import Config, run_experiment
from jaxrl.agents.dqn import DQNConfig
from jaxrl.agents.epsilon import EpsilonConfig
from jaxrl.core import ReplayConfig
from jaxrl.networks.torsos import NetworkConfig

DEFAULTS = Config(
    experiment="dqn_control",
    env="CartPole-v1",
    total_steps=100_000,
    num_envs=4,
    xla_threads=1,
    agent=DQNConfig(
        rollout_length=50,
        n_steps=5,
        loss="squared",  # Huber would play down the rare, large errors at a failure
        learning_rate=1e-3,
        final_fraction=0.02,
        target_period=128,
        epsilon=EpsilonConfig(end=0.05, fraction=0.2),
        replay=ReplayConfig(capacity=100_000, batch_size=64, steps_per_update=4),
        network=NetworkConfig(hidden_sizes=(128, 128), activation="relu", norm="layer"),
    ),
)

# The network and replay size of Young and Tian 2019, with fewer and larger updates.
MINATAR = replace(
    DEFAULTS,
    env="gymnax/Breakout-MinAtar",
    total_steps=2_000_000,
    num_envs=32,
    agent=DQNConfig(
        rollout_length=8,
        learning_rate=5e-4,
        target_period=4096,
        epsilon=EpsilonConfig(end=0.05, fraction=0.1),
        replay=ReplayConfig(
            capacity=100_000, batch_size=64, warm_up_steps=5000, steps_per_update=16
        ),
        network=NetworkConfig(torso="minatar", hidden_sizes=(128,), activation="relu"),
    ),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS, {"minatar": MINATAR})
