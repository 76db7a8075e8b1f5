"""Observation and reward normalisation, as a wrapper around any agent.

The statistics are leaves of the policy, so actors, checkpoints and the evaluator get them with
the weights. They change only after an update, so without lag `learn` sees what `act` saw.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.agents.forks import Forkable
from jaxrl.core import (
    Agent,
    Array,
    Box,
    Metrics,
    Plan,
    PyTree,
    Space,
    Spec,
    State,
    TimeStep,
    Trajectory,
)
from jaxrl.errors import require, require_range
from jaxrl.maths.statistics import Moments
from jaxrl.networks.inputs import Prepare, mask_keys, to_floats


@dataclass(frozen=True)
class NormaliseConfig:
    """Normalisation of observations and rewards by their running statistics."""

    observations: bool = False
    """Shift and scale each element of the observation, each pixel too, to mean 0 and variance 1."""
    rewards: bool = False
    """Divide rewards by the standard deviation of the discounted return."""
    clip: float = 10.0
    """Normalised observations and rewards are clipped to this size."""
    min_std: float = 0.0
    """No element of an observation is divided by less. Pixels lie between 0 and 1."""
    max_return: float | None = None
    """Rewards are divided by more if need be, so that no return so far is larger than this."""

    def __post_init__(self) -> None:
        require_range(self, "clip max_return", 1e-6)
        require_range(self, "min_std", 0)
        require(
            self.rewards or not self.max_return,
            "max-return is for normalised rewards. Use --agent.normalise.rewards, or "
            "--agent.normalise.max-return None.",
        )


class Policy(NamedTuple):
    """The wrapped agent's policy, and the running statistics of observations and returns."""

    agent: PyTree
    observations: PyTree  # Moments for each normalised entry, else None
    returns: Moments
    fork_state: PyTree = None  # a fork's own
    largest_return: Any = None  # in size, with `max_return`


@dataclass(frozen=True)
class Normalised:
    """An agent wrapper that normalises observations and rewards by running statistics.

    It adds the running discounted return to the wrapped agent's carry and extras, and calls the
    hooks of a `Forkable` one.
    """

    make_agent: Callable[[Prepare], Agent]
    config: NormaliseConfig
    spec: Spec
    discount: float

    @property
    def plan(self) -> Plan:
        """The wrapped agent's plan."""
        return self._agent(None).plan

    @property
    def needed_keys(self) -> tuple[str, ...] | None:
        """The entries of an observation that the actions depend on. None is all."""
        return self.spec.actor_keys

    def init(self, key: Array) -> State:
        """Initialises the wrapped agent, with empty statistics."""

        def moments(space: Space) -> Moments | None:
            wanted = self.config.observations and space.continuous
            return Moments.empty(space.shape) if wanted else None

        observations = jax.tree.map(moments, self.spec.obs)
        for name in mask_keys(self.spec):
            observations[name] = None
        largest = jnp.zeros(()) if self.config.max_return else None
        policy = Policy(None, observations, Moments.empty(), largest_return=largest)
        if isinstance(agent := self._agent(policy), Forkable):
            policy = policy._replace(fork_state=agent.initial_fork_state(_hook_key(key)))
        state = self._agent(policy).init(key)
        return State(policy._replace(agent=state.policy), state.learner)

    def init_carry(self, policy: Policy, env_ids: Array, key: Array) -> PyTree:
        """Returns the wrapped agent's carry, and a discounted return of zero."""
        return self._agent(policy).init_carry(policy.agent, env_ids, key), jnp.zeros(len(env_ids))

    def act(
        self, policy: Policy, carry: PyTree, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """Lets the wrapped agent act on normalised observations, and tracks the return."""
        (carry, returns), agent = carry, self._agent(policy)
        returns = jnp.where(step.first, 0.0, self.discount * returns + step.reward)
        action, carry, extras = agent.act(policy.agent, carry, step, key, explore=explore)
        return action, (carry, returns), (extras, returns)

    def unwrapped(self, policy: Policy, carry: PyTree) -> tuple[Agent, PyTree, PyTree]:
        """The wrapped agent on these statistics, with its own policy and carry."""
        return self._agent(policy), policy.agent, carry[0]

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, Array | None]:
        """Lets the wrapped agent learn from the normalised batch, then updates the statistics."""
        policy: Policy = state.policy
        steps, rewards, (extras, returns) = batch.steps, batch.steps.reward, batch.extras
        if self.config.rewards:
            floor = policy.largest_return / limit if (limit := self.config.max_return) else 0.0
            steps = steps._replace(
                reward=self._clip(rewards / jnp.maximum(policy.returns.std, floor))
            )
        batch = batch._replace(steps=steps, extras=extras, carry=batch.carry and batch.carry[0])
        agent, fork_state = self._agent(policy), policy.fork_state
        state, metrics, priority = agent.learn(
            State(policy.agent, state.learner), _with_intrinsic_reward(agent, batch), progress, key
        )
        if isinstance(agent, Forkable):
            fork_state, own_metrics = agent.update_fork_state(state, batch, _hook_key(key))
            metrics |= own_metrics
        if self.plan.replay:  # a window counts as its first move, whose reward may be the last
            rows, counted = 1, None
            returns = self.discount * returns[0] + rewards[1]
        else:  # the last row is the next rollout's first, and is counted there
            rows, counted = len(returns), ~steps.first[:-1]

        def updated(space: Box, x: Array, moments: Moments | None) -> Moments | None:
            return moments and moments.update(x[:rows], scale=space.scale)

        observations = jax.tree.map(updated, self.spec.obs, steps.obs, policy.observations)
        # Demonstrations carry no running returns.
        scale = policy.returns if self.plan.cloning else policy.returns.update(returns, counted)
        if (largest := policy.largest_return) is not None:
            largest = jnp.maximum(largest, jnp.abs(returns).max())
        policy = Policy(state.policy, observations, scale, fork_state, largest)
        return State(policy, state.learner), metrics, priority

    def _agent(self, policy: Policy | None) -> Agent:
        agent: Any = self.make_agent(partial(self._prepare, policy and policy.observations))
        fork_state = policy and policy.fork_state
        return agent if fork_state is None else replace(agent, fork_state=fork_state)

    def _prepare(self, observations: PyTree, obs: PyTree) -> PyTree:
        def normalise(x: Array, moments: Moments | None) -> Array:
            return x if moments is None else self._clip(moments.normalise(x, self.config.min_std))

        return jax.tree.map(normalise, to_floats(self.spec, obs), observations)

    def _clip(self, x: Array) -> Array:
        return jnp.clip(x, -self.config.clip, self.config.clip)


def _with_intrinsic_reward(agent: Agent, batch: Trajectory) -> Trajectory:
    bonus = agent.added_to_rewards(batch) if isinstance(agent, Forkable) else None
    if bonus is None:
        return batch
    reward = batch.steps.reward
    require(
        bonus.shape == reward[1:].shape,
        f"added_to_rewards must give a number for each transition, {reward[1:].shape}, and not "
        f"{bonus.shape}. The observations that they lead to are batch.steps.obs[1:].",
    )
    return batch._replace(steps=batch.steps._replace(reward=reward.at[1:].add(bonus)))


def _hook_key(key: Array) -> Array:
    """A key for the hooks, which matches none that the agent splits off."""
    return jax.random.fold_in(key, 2**31 + 1)
