"""DQN on Atari from pixels: python -m experiments.dqn_atari --env Pong"""

from dataclasses import replace

from jaxrl import AtariProtocol, Config, run_experiment
from jaxrl.agents.dqn import DQNConfig
from jaxrl.agents.epsilon import EpsilonConfig
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.core import ReplayConfig
from jaxrl.networks.torsos import NetworkConfig

NETWORK = NetworkConfig(torso="nature", hidden_sizes=(512,), activation="relu")

DEFAULTS = Config(
    experiment="dqn_atari",
    env="Pong",
    total_steps=1_000_000,
    num_envs=16,
    agent=DQNConfig(
        rollout_length=16,
        n_steps=5,
        learning_rate=2.5e-4,
        optimiser_epsilon=1e-5,
        target_period=2000,
        epsilon=EpsilonConfig(end=0.01, fraction=0.05),
        replay=ReplayConfig(
            capacity=100_000,
            batch_size=64,
            warm_up_steps=8000,
            steps_per_update=16,
            prioritised=True,
        ),
        network=replace(NETWORK, norm="layer"),
        normalise=NormaliseConfig(observations=True, clip=5.0),
    ),
)

# Mnih et al. 2015, extended data table 1. It sums the loss over a batch of 32, where jaxrl takes
# the mean, so RMSProp's epsilon of 0.01 becomes 0.01 / 32^2.
PAPER = replace(
    DEFAULTS,
    total_steps=50_000_000,
    num_envs=1,
    agent=DQNConfig(
        rollout_length=4,
        n_steps=1,
        double=False,
        dueling=False,
        optimiser="rmsprop",
        learning_rate=2.5e-4,
        optimiser_epsilon=0.01 / 32**2,
        max_gradient_norm=None,
        target_period=10_000,
        epsilon=EpsilonConfig(end=0.1, fraction=0.02, evaluation=0.05),
        replay=ReplayConfig(
            capacity=1_000_000, batch_size=32, warm_up_steps=50_000, steps_per_update=4
        ),
        network=NETWORK,
    ),
)

RAM = replace(
    DEFAULTS,
    atari=AtariProtocol(ram=True),
    agent=replace(
        DEFAULTS.agent,
        network=replace(DEFAULTS.agent.network, torso="mlp", hidden_sizes=(256, 256)),
    ),
)

# Its replay takes 7 GB. A GPU of under 20 GB needs --replay-on device to be given it.
ACCELERATOR = replace(
    DEFAULTS,
    total_steps=10_000_000,
    num_envs=64,
    half_pools=True,
    agent=replace(
        DEFAULTS.agent,
        epsilon=replace(DEFAULTS.agent.epsilon, fraction=0.01),
        replay=replace(
            DEFAULTS.agent.replay, capacity=1_000_000, batch_size=128, steps_per_update=32
        ),
    ),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS, {"paper": PAPER, "ram": RAM, "accelerator": ACCELERATOR})
