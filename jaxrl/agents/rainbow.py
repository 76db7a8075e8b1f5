"""Rainbow (Hessel et al. 2018, arXiv:1710.02298).

It is DQN with six extensions turned on, so the mathematics is in dqn.py. Unlike the paper's, the
dueling streams share their hidden layer, and the evaluator plays the mean weights.
"""

from dataclasses import dataclass

from jaxrl.agents.dqn import DQNConfig
from jaxrl.agents.epsilon import EpsilonConfig
from jaxrl.core import ReplayConfig
from jaxrl.errors import require


@dataclass(frozen=True, kw_only=True)
class RainbowConfig(DQNConfig):
    """DQN with a categorical head, noisy layers and prioritised replay."""

    categorical: bool = True
    """Learn each return's distribution over the support, by cross-entropy instead of `loss`."""
    noisy: bool = True
    """The dense layers have noisy weights, which explore."""
    epsilon: EpsilonConfig = EpsilonConfig(start=0.0, end=0.0)
    replay: ReplayConfig = ReplayConfig(
        capacity=100_000, batch_size=64, steps_per_update=4, prioritised=True, priority_exponent=0.5
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.noisy or self.epsilon.start > 0 or self.epsilon.end > 0,
            "Without noisy layers, nothing explores. Add --agent.epsilon.start 1 and "
            "--agent.epsilon.end 0.01.",
        )
