"""Deep deterministic policy gradients (Lillicrap et al. 2016, arXiv:1509.02971).

It is TD3 without that paper's three changes, so the mathematics is in td3.py. As there, the action
enters the critic's first layer, and there is no weight decay or batch normalisation.
"""

from dataclasses import dataclass

from jaxrl.agents.td3 import TD3Config


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(TD3Config):
    """Deep deterministic policy gradients."""

    num_critics: int = 1
    """The target takes the lowest of their values."""
    smoothing: float = 0.0
    """The standard deviation of the noise on the target's action."""
    policy_delay: int = 1
    """Critic updates for each update of the actor and the targets."""
