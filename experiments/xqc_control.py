"""XQC on vector observations: python -m experiments.xqc_control --env Hopper"""

import math
from dataclasses import replace

from jaxrl import Config, run_experiment
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.agents.xqc import XQCConfig
from jaxrl.auto import AUTO
from jaxrl.core import ReplayConfig
from jaxrl.networks.torsos import NetworkConfig

DEFAULTS = Config(
    experiment="xqc_control",
    env="Hopper-v5",
    total_steps=100_000,
    num_envs=1,
    xla_threads=1,
    agent=XQCConfig(
        rollout_length=48,
        learning_rate=1e-3,
        actor_sizes=(128, 128),
        replay=ReplayConfig(batch_size=128, warm_up_steps=5000, warm_up_noise=AUTO),
        network=NetworkConfig(hidden_sizes=(128, 128, 128), activation="relu"),
    ),
)

# Palenicek et al. 2025, as in the authors' code.
PAPER = replace(
    DEFAULTS,
    total_steps=1_000_000,
    xla_threads=None,
    agent=XQCConfig(rollout_length=1, normalise=NormaliseConfig(rewards=True)),
)

# FlashSAC's settings for one environment.
FLASH = replace(
    PAPER,
    agent=XQCConfig(
        rollout_length=1,
        discount=0.99,
        target_rate=0.01,
        target_entropy=0.5 * math.log(2 * math.pi * math.e * 0.15**2),  # of a Gaussian's sd of 0.15
        final_fraction=0.5,
        policy_delay=2,
        actor_sizes=(128, 128),
        residual=True,
        noise_hold=16,
        replay=ReplayConfig(batch_size=512, warm_up_steps=10_000),
        network=NetworkConfig(hidden_sizes=(256, 256), activation="relu"),
    ),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS, {"paper": PAPER, "flash": FLASH})
