"""CMA-ES with negative weights. Equations are those of Hansen 2016 (arXiv:1604.00772).

The diagonal form is that of Ros and Hansen 2008. Candidates are drawn through the symmetric root
of C, so C^-1/2 y is simply the draw z.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.evolution import Cloud, EvolutionConfig, Search
from jaxrl.core import Array
from jaxrl.errors import require
from jaxrl.ops import linalg

MAX_FULL_PARAMETERS = 4000  # each generation decomposes a matrix with this many rows
MAX_CONDITION = 1e7  # of C; float32 resolves no more
STD_RANGE = 1e-15, 1e6  # when all candidates tie, the step size drifts without end


@dataclass(frozen=True, kw_only=True)
class CMAESConfig(EvolutionConfig):
    """Covariance matrix adaptation."""

    diagonal: bool = False
    """Adapt each parameter's variance only, for large policies."""

    def search(self, population: int, parameters: int) -> Search:
        """Builds the CMA-ES search. Raises if the policy is too large for a full covariance."""
        require(
            self.diagonal or parameters <= MAX_FULL_PARAMETERS,
            f"A full covariance takes up to {MAX_FULL_PARAMETERS:,} parameters, and this policy "
            f"has {parameters:,}. Use --agent.diagonal, or smaller --agent.network.hidden-sizes.",
        )
        return CMAES(self, Rates.of(population, parameters, self.diagonal))


class Rates(NamedTuple):
    """The strategy parameters of CMA-ES: recombination weights, learning rates and damping."""

    weights: np.ndarray  # by rank; the positive ones sum to 1
    mu_eff: float
    c_sigma: float
    d_sigma: float
    c_c: float
    c_1: float
    c_mu: float

    @staticmethod
    def of(population: int, n: int, diagonal: bool) -> "Rates":
        """Computes the defaults of table 1, for a population size and `n` parameters."""
        raw = math.log((population + 1) / 2) - np.log(np.arange(1, population + 1))
        good, bad = np.maximum(raw, 0), np.maximum(-raw, 0)
        mu_eff, mu_eff_bad = (float(w.sum() ** 2 / (w**2).sum()) for w in (good, bad))
        c_sigma = (mu_eff + 2) / (n + mu_eff + 5)
        d_sigma = 1 + 2 * max(0, math.sqrt((mu_eff - 1) / (n + 1)) - 1) + c_sigma
        c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)
        boost = (n + 2) / 3 if diagonal else 1  # there are n numbers to learn, not n^2 / 2
        c_1 = boost * 2 / ((n + 1.3) ** 2 + mu_eff)
        c_mu = min(1 - c_1, boost * 2 * (mu_eff + 1 / mu_eff - 1.75) / ((n + 2) ** 2 + mu_eff))
        bad_share = min(
            1 + c_1 / c_mu, 1 + 2 * mu_eff_bad / (mu_eff + 2), (1 - c_1 - c_mu) / (n * c_mu)
        )
        weights = good / good.sum() - bad_share * bad / bad.sum()
        return Rates(weights.astype(np.float32), mu_eff, c_sigma, d_sigma, c_c, c_1, c_mu)


class Memory(NamedTuple):
    """The state of CMA-ES: the step size, the covariance and the two evolution paths."""

    sigma: Array
    covariance: Array  # C, or its diagonal, with a mean variance of 1
    sigma_path: Array
    covariance_path: Array
    generation: Array


@dataclass(frozen=True)
class CMAES:
    """The CMA-ES search, with a full or a diagonal covariance."""

    config: CMAESConfig
    rates: Rates

    def start(self, mean: Array) -> tuple[Cloud, Memory]:
        """Returns an isotropic Gaussian around `mean`, and zeroed evolution paths."""
        sigma, zeros = jnp.float32(self.config.initial_std), jnp.zeros_like(mean)
        identity = jnp.ones_like(mean) if self.config.diagonal else jnp.eye(len(mean))
        return Cloud(mean, sigma * identity), Memory(sigma, identity, zeros, zeros, jnp.int32(0))

    @jax.default_matmul_precision("highest")  # type: ignore[untyped-decorator]
    def update(
        self, cloud: Cloud, memory: Memory, z: Array, progress: Array
    ) -> tuple[Cloud, Memory]:
        """Updates the mean, the step size and the covariance from one ranked generation."""
        weights, mu_eff, c_sigma, d_sigma, c_c, c_1, c_mu = self.rates
        n, y, parents = len(cloud.mean), cloud.offsets(z) / memory.sigma, np.maximum(weights, 0)
        mean = cloud.mean + memory.sigma * (parents @ y)  # eq. 42

        def follow(path: Array, rate: float, move: Array) -> Array:  # eq. 43 and 45
            return (1 - rate) * path + math.sqrt(rate * (2 - rate) * mu_eff) * move

        sigma_path = follow(memory.sigma_path, c_sigma, parents @ z)
        generation = memory.generation + 1
        length = jnp.linalg.norm(sigma_path) / (math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2)))
        sigma = memory.sigma * jnp.exp(c_sigma / d_sigma * (length - 1))  # eq. 44
        steady = length / jnp.sqrt(1 - (1 - c_sigma) ** (2.0 * generation)) < 1.4 + 2 / (n + 1)
        path = follow(memory.covariance_path, c_c, steady * (parents @ y))

        kept = 1 + c_1 * ~steady * c_c * (2 - c_c) - c_1 - c_mu * weights.sum()
        shares = weights * jnp.where(weights < 0, n / jnp.sum(z**2, axis=1), 1)  # eq. 46
        covariance = (  # eq. 47
            kept * memory.covariance
            + c_1 * self.scatter(path[None], jnp.ones(1))
            + c_mu * self.scatter(y, shares)
        )
        # Moving C's size into sigma changes no candidate, and keeps both within float32.
        size = jnp.mean(covariance if self.config.diagonal else jnp.diag(covariance))
        sigma, path = jnp.clip(sigma * jnp.sqrt(size), *STD_RANGE), path / jnp.sqrt(size)
        covariance, root = self.with_root(covariance / size)
        return Cloud(mean, sigma * root), Memory(sigma, covariance, sigma_path, path, generation)

    def scatter(self, rows: Array, weights: Array) -> Array:
        """Returns the weighted sum of the rows' outer products, or only its diagonal."""
        return weights @ rows**2 if self.config.diagonal else rows.T @ (weights[:, None] * rows)

    def with_root(self, covariance: Array) -> tuple[Array, Array]:
        """Returns the covariance with its condition number bounded, and its symmetric root."""
        if self.config.diagonal:
            covariance = jnp.maximum(covariance, covariance.max() / MAX_CONDITION**2)
            return covariance, jnp.sqrt(covariance)
        covariance = (covariance + covariance.T) / 2
        variances, axes = linalg.eigh(covariance)
        floor = variances[-1] / MAX_CONDITION
        root = (axes * jnp.sqrt(jnp.maximum(variances, floor))[None]) @ axes.T
        return covariance + jnp.maximum(floor - variances[0], 0) * jnp.eye(len(axes)), root
