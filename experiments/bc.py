"""Behaviour cloning: python -m experiments.bc --env CartPole --demonstrations DIR

Its networks are those of ppo_control, and with --preset atari those of ppo_atari.
"""

from dataclasses import replace

from experiments import ppo_atari, ppo_control
from jaxrl import Config, run_experiment
from jaxrl.agents.bc import BCConfig
from jaxrl.core import CloningConfig

DEFAULTS = Config(
    experiment="bc",
    env="CartPole-v1",
    total_steps=50_000,
    num_envs=2,
    xla_threads=1,
    log_every=2500,
    agent=BCConfig(
        learning_rate=3e-3,
        network=ppo_control.DEFAULTS.agent.network,
        normalise=ppo_control.DEFAULTS.agent.normalise,
    ),
)

ATARI = replace(
    DEFAULTS,
    env="Pong",
    xla_threads=None,
    agent=BCConfig(
        learning_rate=3e-4,
        shared_torso=True,
        cloning=CloningConfig(batch_size=64, updates=16),
        network=ppo_atari.DEFAULTS.agent.network,
        normalise=ppo_atari.DEFAULTS.agent.normalise,
    ),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS, {"atari": ATARI})
