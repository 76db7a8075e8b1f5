"""TRPO on vector observations: python -m experiments.trpo_control --env Hopper"""

from jaxrl import Config, run_experiment
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.agents.trpo import TRPOConfig

DEFAULTS = Config(
    experiment="trpo_control",
    env="CartPole-v1",
    total_steps=1_000_000,
    num_envs=16,
    xla_threads=1,
    agent=TRPOConfig(
        rollout_length=125,
        gae_lambda=0.99,
        max_kl=0.01,
        final_fraction=0.01,
        fisher_fraction=0.5,
        initial_log_std=-0.7,
        normalise_values=True,
        normalise=NormaliseConfig(observations=True),
    ),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS)
