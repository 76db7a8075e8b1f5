"""The score of uniformly random play: python -m experiments.random_agent --env Pong"""

from jaxrl import Config, run_experiment
from jaxrl.agents.uniform import RandomConfig

DEFAULTS = Config(
    experiment="random_agent", env="CartPole-v1", total_steps=100_000, agent=RandomConfig()
)

if __name__ == "__main__":
    run_experiment(DEFAULTS)
