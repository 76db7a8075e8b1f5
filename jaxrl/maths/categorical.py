"""Returns as distributions over fixed, evenly spaced atoms (Bellemare et al. 2017, 1707.06887)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxrl.core import Array
from jaxrl.errors import require, require_range
from jaxrl.ops.sums import linear_histogram


@dataclass(frozen=True, kw_only=True)
class Support:
    """The returns to which a categorical critic gives probabilities."""

    atoms: int = 51
    """How many there are."""
    low: float = -10.0
    """The least. Targets are clipped to these bounds, in the units of the agent's rewards."""
    high: float = 10.0
    """The greatest."""

    def __post_init__(self) -> None:
        require_range(self, "atoms", 2, 1001)
        require_range(self, "low high", -1e30, 1e30)
        require(
            self.low < self.high,
            f"--agent.support.low must be under --agent.support.high, not {self.low} and "
            f"{self.high}.",
        )

    @property
    def values(self) -> Array:
        """The atoms z, from the least to the greatest."""
        return jnp.linspace(self.low, self.high, self.atoms)

    def mean(self, logits: Array) -> Array:
        """The expected return: [..., atoms] -> [...]."""
        return jnp.sum(jax.nn.softmax(logits) * jnp.broadcast_to(self.values, logits.shape), -1)

    def backup(self, reward: Array, discount: Array, logits: Array) -> Array:
        """One sample's target probabilities [atoms], from the next state's logits (eq. 7).

        Each atom z moves to reward + discount * z, and its nearest two atoms share its mass.
        """
        moved = (reward + discount * self.values - self.low) / (self.high - self.low)
        return linear_histogram(jnp.clip(moved, 0, 1) * (self.atoms - 1), jax.nn.softmax(logits))
