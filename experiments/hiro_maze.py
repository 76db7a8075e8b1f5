"""HIRO on tasks with goals: python -m experiments.hiro_maze --env AntMaze"""

from dataclasses import replace

from jaxrl import Config, run_experiment
from jaxrl.agents.hiro import HIROConfig, LevelConfig
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.core import ReplayConfig

DEFAULTS = Config(
    experiment="hiro_maze",
    env="PointMaze_UMaze-v3",
    total_steps=500_000,
    num_envs=16,
    xla_threads=1,
    agent=HIROConfig(
        high=LevelConfig(noise="ornstein-uhlenbeck", noise_scale=0.3, target_rate=0.05),
        low_updates=2,
        replay=ReplayConfig(batch_size=128, warm_up_steps=10_000, steps_per_update=32),
        normalise=NormaliseConfig(observations=True, rewards=True),
    ),
)

ANT_MAZE = replace(
    DEFAULTS,
    env="AntMaze",
    total_steps=3_000_000,
    agent=replace(
        DEFAULTS.agent,
        subgoal_range=10.0,
        low_updates=5,
        high=LevelConfig(
            discount=0.997, actor_learning_rate=3e-4, target_rate=0.03, noise_scale=0.4
        ),
        low=LevelConfig(discount=0.95, actor_learning_rate=2e-4, target_rate=0.02, noise_scale=0.3),
    ),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS, {"antmaze": ANT_MAZE})
