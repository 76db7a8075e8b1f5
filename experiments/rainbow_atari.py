"""Rainbow on Atari from pixels: python -m experiments.rainbow_atari --env Pong"""

from dataclasses import replace

from experiments import dqn_atari
from jaxrl import run_experiment
from jaxrl.agents.epsilon import EpsilonConfig
from jaxrl.agents.rainbow import RainbowConfig
from jaxrl.core import ReplayConfig

# The defaults of dqn_atari, with the two extensions that those lack.
DEFAULTS = replace(
    dqn_atari.DEFAULTS,
    experiment="rainbow_atari",
    agent=replace(
        RainbowConfig(**vars(dqn_atari.DEFAULTS.agent)),
        categorical=True,
        noisy=True,
        epsilon=RainbowConfig.epsilon,
    ),
)

# Hessel et al. 2018, table 1, whose frames are 4 to a step.
PAPER = replace(
    DEFAULTS,
    total_steps=50_000_000,
    num_envs=1,
    agent=RainbowConfig(
        rollout_length=4,
        learning_rate=6.25e-5,
        optimiser_epsilon=1.5e-4,
        target_period=8000,
        replay=ReplayConfig(
            capacity=1_000_000,
            batch_size=32,
            warm_up_steps=20_000,
            steps_per_update=4,
            prioritised=True,
            priority_exponent=0.5,
        ),
        network=dqn_atari.NETWORK,
    ),
)

# Data-efficient Rainbow (van Hasselt et al. 2019), in Dopamine's settings.
ATARI100K = replace(
    PAPER,
    total_steps=100_000,
    agent=replace(
        PAPER.agent,
        rollout_length=8,
        n_steps=10,
        learning_rate=1e-4,
        max_gradient_norm=None,
        target_period=2000,
        noisy_std=0.1,  # the Rainbow paper has 0.5
        epsilon=EpsilonConfig(start=0.01, end=0.01),
        replay=replace(
            PAPER.agent.replay,
            capacity=100_000,
            warm_up_steps=1600,
            steps_per_update=1,
            importance_exponent=0.5,
            final_importance_exponent=0.5,
        ),
        network=replace(dqn_atari.NETWORK, torso="nature-padded"),
    ),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS, {"paper": PAPER, "atari100k": ATARI100K})
