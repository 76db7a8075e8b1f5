"""CEM on vector observations: python -m experiments.cem_control --env Swimmer"""

from jaxrl import Config, run_experiment
from jaxrl.agents.cem import CEMConfig

DEFAULTS = Config(
    experiment="cem_control",
    env="CartPole-v1",
    total_steps=1_000_000,
    num_envs=40,
    xla_threads=1,
    evaluate_every=100_000,  # so that the score shown is the saved mean's, not the candidates'
    agent=CEMConfig(initial_std=1.0),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS)
