"""Driving from a camera: python -m experiments.ddpg_pixels --env CarRacing --algorithm sac"""

from dataclasses import replace
from typing import Any

from jaxrl import Config, TransformConfig, run_experiment
from jaxrl.agents.ddpg import DDPGConfig
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.agents.sac import SACConfig
from jaxrl.agents.td3 import TD3Config
from jaxrl.core import AgentConfig, ReplayConfig
from jaxrl.networks.torsos import NetworkConfig

# After DrQ-v2 (Yarats et al. 2021), with smaller images and networks.
SHARED: dict[str, Any] = {
    "rollout_length": 16,
    "discount": 0.98,
    "n_steps": 3,
    "learning_rate": 3e-4,
    "actor_learning_rate": 1e-4,
    "target_rate": 0.01,
    "random_shift": 2,
    "replay": ReplayConfig(capacity=100_000, batch_size=64, warm_up_steps=2000, steps_per_update=2),
    "network": NetworkConfig(torso="nature", hidden_sizes=(256, 256), activation="relu"),
    "normalise": NormaliseConfig(rewards=True),
}
ALGORITHMS: dict[str, AgentConfig] = {
    "ddpg": DDPGConfig(**SHARED, noise_scale=0.3),
    "td3": TD3Config(**SHARED, noise_scale=0.3),
    "sac": SACConfig(**SHARED, temperature=0.01),
}

DEFAULTS = Config(
    experiment="ddpg_pixels",
    env="CarRacing-v3",
    total_steps=100_000,
    num_envs=4,
    log_every=2000,
    transform=TransformConfig(grey=True, resize=(52, 52), frame_stack=3, action_repeat=4),
    agent=ALGORITHMS["ddpg"],
)

# The simulator repeats actions itself, and so draws a quarter of the frames. The sky is cut off,
# and the wheels only turn forward.
DUCKIETOWN = replace(
    DEFAULTS,
    env="Duckietown-loop_empty",
    env_option=("frame_skip=4",),
    total_steps=50_000,
    num_envs=1,
    transform=replace(DEFAULTS.transform, crop=(40, 0, 0, 0), action_repeat=1, action_low=(0.0,)),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS, {"duckietown": DUCKIETOWN}, algorithms=ALGORITHMS)
