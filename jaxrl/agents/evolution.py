"""What CEM and CMA-ES share: a Gaussian over a policy's parameters, one draw for each environment.

A rollout is a generation. A candidate's fitness comes from the first episode of each of its
environments. Without exploration, and so in evaluation, the Gaussian's mean plays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxrl.agents.normalise import NormaliseConfig, Normalised
from jaxrl.core import (
    Agent,
    Array,
    Discrete,
    Metrics,
    Plan,
    PyTree,
    Spec,
    State,
    TimeStep,
    Trajectory,
)
from jaxrl.errors import require, require_range
from jaxrl.maths.returns import first_episode_returns
from jaxrl.networks.inputs import Prepare, example_inputs
from jaxrl.networks.layers import Dense
from jaxrl.networks.torsos import NetworkConfig, Torso


class Cloud(NamedTuple):
    """Candidates are mean + root z, for standard normal z."""

    mean: Array
    root: Array  # of the covariance: a symmetric matrix, or its diagonal

    def offsets(self, z: Array) -> Array:
        return (
            jnp.dot(z, self.root, precision="highest")
            if self.root.ndim == 2
            else z * self.root[None]
        )


class Search(Protocol):
    def start(self, mean: Array) -> tuple[Cloud, PyTree]:
        """The first cloud, and whatever else the search remembers."""

    def update(
        self, cloud: Cloud, memory: PyTree, z: Array, progress: Array
    ) -> tuple[Cloud, PyTree]:
        """`z` [population, parameters] drew the candidates, and is sorted from the fittest."""


@dataclass(frozen=True, kw_only=True)
class EvolutionConfig:
    rollout_length: int | None = None
    """Steps of each environment in a generation. None is the episode's time limit."""
    evaluations: int = 1
    """Environments for each candidate. The population is num-envs / evaluations."""
    ranking: Literal["mean", "mean-less-error"] = "mean"
    """The mean of a candidate's returns, or that less its standard error."""
    discount: float = 1.0
    """Gamma. With 1, returns are plain sums."""
    initial_std: float = 0.5
    """Of every parameter, at the start."""
    network: NetworkConfig = NetworkConfig(hidden_sizes=())
    normalise: NormaliseConfig = NormaliseConfig()

    def __post_init__(self) -> None:
        require_range(self, "rollout_length evaluations", 1)
        require_range(self, "discount", 0, 1)
        require_range(self, "initial_std", 1e-12)
        self.network.require_support()
        require(
            self.ranking == "mean" or self.evaluations >= 2,
            "A standard error needs --agent.evaluations of at least 2.",
        )

    def search(self, population: int, parameters: int) -> Search:
        raise NotImplementedError

    def build(self, spec: Spec) -> Agent:
        population, left_over = divmod(spec.num_envs, self.evaluations)
        require(
            population >= 4 and not left_over,
            f"{spec.num_envs} environments do not make a population of at least 4 with "
            f"{self.evaluations} for each. Change --num-envs or --agent.evaluations.",
        )
        length = self.rollout_length or spec.time_limit or 0
        require(
            length,
            "This environment states no time limit. Give --max-episode-steps, or the steps of a "
            "generation as --agent.rollout-length.",
        )
        plan = Plan(length, evaluation_epsilon=0.0, tolerates_lag=False, restarts=True)
        return Normalised(partial(Evolution, self, spec, plan), self.normalise, spec, self.discount)


class Network(nn.Module):
    config: NetworkConfig
    outputs: int

    @nn.compact
    def __call__(self, inputs: PyTree) -> Array:
        return Dense(self.outputs, 0.0, name="policy")(Torso(self.config, name="torso")(inputs))


class Carry(NamedTuple):
    z: Array
    candidate: Array


@dataclass(frozen=True)
class Evolution:
    config: EvolutionConfig
    spec: Spec
    plan: Plan
    prepare: Prepare

    @property
    def network(self) -> Network:
        return Network(self.config.network, self.spec.action.size)

    def search(self, parameters: int) -> Search:
        return self.config.search(self.spec.num_envs // self.config.evaluations, parameters)

    def flat_params(self, key: Array) -> tuple[Array, Callable[[Array], PyTree]]:
        return ravel_pytree(self.network.init(key, example_inputs(self.spec)))

    def init(self, key: Array) -> State:
        mean, _ = self.flat_params(key)
        return State(*self.search(len(mean)).start(mean))

    def init_carry(self, policy: Cloud, env_ids: Array, key: Array) -> Carry:
        def draw(candidate: Array) -> Array:
            return jax.random.normal(jax.random.fold_in(key, candidate), policy.mean.shape)

        z = jax.vmap(draw)(env_ids // self.config.evaluations)
        return Carry(z, policy.mean[None] + policy.offsets(z))

    def act(
        self, policy: Cloud, carry: Carry, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, Carry, PyTree]:
        _, unravel = self.flat_params(key)

        def play(flat: Array, obs: PyTree) -> Array:
            return self.network.apply(unravel(flat), self.prepare(obs))  # type: ignore[return-value]

        if explore:
            alone = jax.tree.map(lambda x: x[:, None], step.obs)
            output = jax.vmap(play)(carry.candidate, alone)[:, 0]
        else:
            output = play(policy.mean, step.obs)
        discrete = isinstance(self.spec.action, Discrete)
        return output.argmax(-1) if discrete else jnp.tanh(output), carry, ()

    def fitness(self, steps: TimeStep) -> Array:
        config = self.config
        returns = first_episode_returns(steps, config.discount).reshape(-1, config.evaluations)
        if config.ranking == "mean":
            return returns.mean(axis=1)
        return returns.mean(axis=1) - returns.std(axis=1, ddof=1) / config.evaluations**0.5

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, None]:
        fitness, z = self.fitness(batch.steps), batch.carry.z[:: self.config.evaluations]
        ranked = z[jnp.argsort(-fitness)]
        cloud, memory = self.search(z.shape[1]).update(*state, ranked, progress)
        metrics = {
            "mean_fitness": fitness.mean(),
            "best_fitness": fitness.max(),
            "parameter_std": jnp.sqrt(jnp.sum(cloud.root**2) / len(cloud.mean)),
        }
        return State(cloud, memory), metrics, None
