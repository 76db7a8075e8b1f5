"""A2C on vector observations: python -m experiments.a2c_control --env CartPole

--preset a3c and --preset impala collect in actor threads, beside the learner.
"""

from dataclasses import replace

from jaxrl import Config, run_experiment
from jaxrl.agents.a2c import A2CConfig, IMPALAConfig
from jaxrl.agents.normalise import NormaliseConfig

NORMALISE = NormaliseConfig(observations=True)

DEFAULTS = Config(
    experiment="a2c_control",
    env="CartPole-v1",
    total_steps=500_000,
    num_envs=16,
    xla_threads=1,
    agent=A2CConfig(
        rollout_length=16,
        learning_rate=1e-3,
        final_fraction=0.02,
        initial_log_std=-0.7,
        normalise_values=True,
        normalise=NORMALISE,
    ),
)

# Mnih et al. 2016: 16 workers, each an environment whose t_max = 5 steps make one
# step of the shared RMSProp. Four share a thread, which is quicker on cheap environments.
A3C = replace(
    DEFAULTS,
    actors=4,
    lag=1,
    agent=A2CConfig(
        rollout_length=5,
        num_minibatches=16,
        learning_rate=1e-4,
        final_fraction=0.0,
        max_gradient_norm=40.0,
        entropy_weight=0.01,
        initial_log_std=-0.7,
        normalise_values=True,
        normalise=NORMALISE,
    ),
)

IMPALA = replace(
    DEFAULTS,
    actors=2,
    lag=1,
    agent=IMPALAConfig(
        learning_rate=1e-3,
        final_fraction=0.02,
        initial_log_std=-0.7,
        normalise_values=True,
        normalise=NORMALISE,
    ),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS, {"a3c": A3C, "impala": IMPALA})
