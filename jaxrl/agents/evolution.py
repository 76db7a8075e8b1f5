"""What CEM and CMA-ES share: a Gaussian over a policy's parameters, from which candidates come.

A rollout is a generation, in which each environment runs one candidate. A candidate's fitness comes
from the first episode of each of its environments. Without exploration, and so in evaluation, the
policy uses the Gaussian's mean.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxrl.agents.forks import Forkable
from jaxrl.agents.normalise import NormaliseConfig, Normaliser
from jaxrl.agents.wrapper import Wrapper
from jaxrl.core import Agent, Array, Metrics, Plan, PyTree, Spec, State, TimeStep, Trajectory
from jaxrl.errors import require, require_range
from jaxrl.maths.returns import first_episode_returns
from jaxrl.networks.inputs import Prepare, example_inputs
from jaxrl.networks.layers import Dense
from jaxrl.networks.torsos import NetworkConfig, Torso
from jaxrl.spaces.choices import best_actions
from jaxrl.spaces.shapes import select


class Cloud(NamedTuple):
    """The search distribution: a Gaussian with samples mean + root z, for standard normal z."""

    mean: Array
    root: Array  # of the covariance: a symmetric matrix, or its diagonal

    def offsets(self, z: Array) -> Array:
        """Maps standard normal samples [N, parameters] to offsets from the mean."""
        if self.root.ndim == 2:
            return jnp.dot(z, self.root, precision="highest")
        return z * self.root[None]


class Search(Protocol):
    """An evolution strategy: the rule that updates the search distribution."""

    def start(self, mean: Array) -> tuple[Cloud, PyTree]:
        """Returns the initial search distribution, and any other state of the search."""

    def update(
        self, cloud: Cloud, memory: PyTree, z: Array, progress: Array
    ) -> tuple[Cloud, PyTree]:
        """Returns the next distribution and state, from one generation.

        `z` [population, parameters] holds the candidates' standard normal samples, fittest first.
        """


@dataclass(frozen=True, kw_only=True)
class EvolutionConfig:
    """The settings that CEM and CMA-ES share."""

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
        """Builds the evolution strategy. Each subclass implements this."""
        raise NotImplementedError

    def build(self, spec: Spec) -> Agent:
        """Builds the agent, wrapped in normalisation, with one generation in each rollout."""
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
        return Wrapper(
            partial(Evolution, self, spec, plan), Normaliser(self.normalise, spec, self.discount)
        )


class Network(nn.Module):
    """A deterministic policy network: a torso, and a linear layer that starts at zero."""

    config: NetworkConfig
    outputs: int

    @nn.compact
    def __call__(self, inputs: PyTree) -> Array:
        """Maps prepared observations to action scores or unsquashed actions, [B, outputs]."""
        return Dense(self.outputs, 0.0, name="policy")(Torso(self.config, name="torso")(inputs))


class Carry(NamedTuple):
    """Each environment's candidate parameters, and the standard normal sample behind them."""

    z: Array
    candidate: Array


@dataclass(frozen=True)
class Evolution(Forkable):
    """An agent that searches for a policy's parameters with an evolution strategy."""

    config: EvolutionConfig
    spec: Spec
    plan: Plan
    prepare: Prepare

    @property
    def network(self) -> Network:
        """The policy network."""
        return Network(self.config.network, self.spec.action.size)

    def search(self, parameters: int) -> Search:
        """Builds the evolution strategy for a policy with this many parameters."""
        return self.config.search(self.spec.num_envs // self.config.evaluations, parameters)

    def flat_params(self, key: Array) -> tuple[Array, Callable[[Array], PyTree]]:
        """Returns initial parameters as one vector, and the function that restores their tree."""
        inputs = select(example_inputs(self.spec), self.spec.actor_keys)
        return ravel_pytree(self.network.init(key, inputs))

    def init(self, key: Array) -> State:
        """Centres the search distribution on a newly initialised network."""
        mean, _ = self.flat_params(key)
        return State(*self.search(len(mean)).start(mean))

    def init_carry(self, policy: Cloud, env_ids: Array, key: Array) -> Carry:
        """Samples a generation. Each candidate goes to `evaluations` neighbouring environments."""

        def draw(candidate: Array) -> Array:
            return jax.random.normal(jax.random.fold_in(key, candidate), policy.mean.shape)

        z = jax.vmap(draw)(env_ids // self.config.evaluations)
        return Carry(z, policy.mean[None] + policy.offsets(z))

    def act(
        self, policy: Cloud, carry: Carry, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, Carry, PyTree]:
        """Acts with each environment's candidate, or with the mean when not exploring."""
        _, unravel = self.flat_params(key)

        def play(flat: Array, obs: PyTree) -> Array:
            inputs = select(self.prepare(obs), self.spec.actor_keys)
            return self.network.apply(unravel(flat), inputs)  # type: ignore[return-value]

        if explore:
            alone = jax.tree.map(lambda x: x[:, None], step.obs)
            output = jax.vmap(play)(carry.candidate, alone)[:, 0]
        else:
            output = play(policy.mean, step.obs)
        return best_actions(self.spec.action, output, step.action_mask, jnp.tanh), carry, ()

    def fitness(self, steps: TimeStep) -> Array:
        """Returns each candidate's fitness: its mean return, less the standard error if so set."""
        config = self.config
        returns = first_episode_returns(steps, config.discount).reshape(-1, config.evaluations)
        if config.ranking == "mean":
            return returns.mean(axis=1)
        return returns.mean(axis=1) - returns.std(axis=1, ddof=1) / config.evaluations**0.5

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, None]:
        """Ranks the candidates by fitness, and updates the search distribution."""
        fitness, z = self.fitness(batch.steps), batch.carry.z[:: self.config.evaluations]
        ranked = z[jnp.argsort(-fitness)]
        cloud, memory = self.search(z.shape[1]).update(*state, ranked, progress)
        metrics = {
            "mean_fitness": fitness.mean(),
            "best_fitness": fitness.max(),
            "parameter_std": jnp.sqrt(jnp.sum(cloud.root**2) / len(cloud.mean)),
        }
        return State(cloud, memory), metrics, None
