"""The cross-entropy method with decaying extra noise (Szita and Lorincz 2006)."""

from dataclasses import dataclass

import jax.numpy as jnp

from jaxrl.agents.evolution import Cloud, EvolutionConfig, Search
from jaxrl.core import Array, PyTree
from jaxrl.errors import require_range


@dataclass(frozen=True, kw_only=True)
class CEMConfig(EvolutionConfig):
    """The cross-entropy method."""

    elite_fraction: float = 0.2
    """The fittest share of the population, at least two, gives the next mean and variance."""
    extra_std: float = 0.25
    """Its square is added to the elite's variance, so that the search does not stop early."""
    extra_fraction: float = 0.7
    """That extra variance falls linearly to 0 over this fraction of the schedule."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "elite_fraction extra_fraction", 1e-6, 1)
        require_range(self, "extra_std", 0)

    def search(self, population: int, parameters: int) -> Search:
        """Builds the cross-entropy search."""
        return CEM(self)


@dataclass(frozen=True)
class CEM:
    """The cross-entropy method, with a diagonal Gaussian."""

    config: CEMConfig

    def start(self, mean: Array) -> tuple[Cloud, PyTree]:
        """Returns a Gaussian around `mean`. The search has no other state."""
        return Cloud(mean, jnp.full_like(mean, self.config.initial_std)), ()

    def update(
        self, cloud: Cloud, memory: PyTree, z: Array, progress: Array
    ) -> tuple[Cloud, PyTree]:
        """Refits the Gaussian to the elite candidates, and adds the decaying extra variance."""
        config = self.config
        elite = cloud.offsets(z[: max(round(config.elite_fraction * len(z)), 2)])
        extra = config.extra_std**2 * jnp.maximum(1 - progress / config.extra_fraction, 0)
        return Cloud(cloud.mean + elite.mean(axis=0), jnp.sqrt(elite.var(axis=0) + extra)), ()
