"""Rainbow on vector observations: python -m experiments.rainbow_control --env LunarLander"""

from dataclasses import replace

from experiments import dqn_control
from jaxrl import Config, run_experiment
from jaxrl.agents.dqn import DQNConfig
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.agents.rainbow import RainbowConfig
from jaxrl.maths.categorical import Support


def _with_extensions(dqn: Config[DQNConfig]) -> Config[DQNConfig]:
    """DQN's settings with Rainbow's extensions. Rewards are scaled to fit the support."""
    agent = replace(
        RainbowConfig(**vars(dqn.agent)),
        categorical=True,
        support=Support(atoms=51, low=-5.0, high=5.0),
        noisy=True,
        epsilon=RainbowConfig.epsilon,
        replay=replace(dqn.agent.replay, prioritised=True, priority_exponent=0.5),
        normalise=NormaliseConfig(rewards=True, max_return=5.0),
    )
    return replace(dqn, experiment="rainbow_control", agent=agent)


DEFAULTS = _with_extensions(dqn_control.DEFAULTS)

# Tuned on Breakout's seed 11.
_GRIDS = _with_extensions(dqn_control.MINATAR)
MINATAR = replace(
    _GRIDS,
    agent=replace(
        _GRIDS.agent,
        n_steps=5,
        learning_rate=1e-3,
        final_fraction=0.1,
        target_period=2048,
        noisy_std=0.25,
    ),
)

if __name__ == "__main__":
    run_experiment(DEFAULTS, {"minatar": MINATAR})
