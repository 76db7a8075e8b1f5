"""SAC with hindsight replay, on tasks with goals: python -m experiments.sac_her --env FetchReach"""

from jaxrl import Config, run_experiment
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.agents.sac import SACConfig
from jaxrl.core import ReplayConfig
from jaxrl.networks.torsos import NetworkConfig

# Tuned on FetchPush, where most new goals are ones that an untouched object has met already.
# Uncorrected priorities replay the few pushes, and a fixed temperature keeps the arm moving.
DEFAULTS = Config(
    experiment="sac_her",
    env="FetchReach-v4",
    total_steps=100_000,
    num_envs=1,
    xla_threads=1,
    agent=SACConfig(
        rollout_length=50,
        discount=0.95,
        n_steps=2,
        learning_rate=1e-3,
        final_fraction=0.3,
        target_rate=0.05,
        temperature=0.02,
        learn_temperature=False,
        replay=ReplayConfig(
            batch_size=256,
            warm_up_steps=1000,
            hindsight="future",
            prioritised=True,
            priority_exponent=1.0,
            importance_exponent=0.0,
            final_importance_exponent=0.0,
        ),
        network=NetworkConfig(hidden_sizes=(128, 128, 128), activation="relu", norm="layer"),
        normalise=NormaliseConfig(observations=True, clip=5.0, min_std=0.01),
    ),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS)
