"""Episode boundaries and return estimators. Time is the leading axis."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxrl.core import Array, PyTree, TimeStep


class Transitions(NamedTuple):
    """Row t describes the move from step t to step t + 1. Each field is [T, B]."""

    valid: Array  # false where the move is a reset; such rows enter no loss
    reward: Array
    discount: Array  # of the next value: 0 at an ending, but not at a time limit
    continues: Array  # false where a trace is cut


def transitions(steps: TimeStep, discount: float) -> Transitions:
    """The one place that reads episode ends from a stream of T + 1 steps."""
    return Transitions(
        valid=~steps.last[:-1],
        reward=steps.reward[1:],
        discount=jnp.where(steps.terminal[1:], 0.0, discount),
        continues=~steps.last[1:],
    )


def generalised_advantages(moves: Transitions, values: Array, lambda_: float) -> Array:
    """A_t = delta_t + gamma lambda A_t+1 (Schulman et al. 2016, eq. 16).

    `values` is [T+1, B]. The result is [T, B], and 0 where the move is not valid.
    """
    chex.assert_equal_shape([moves.reward, values[1:]])
    delta = moves.reward + moves.discount * values[1:] - values[:-1]
    decay = lambda_ * moves.discount * moves.continues

    def step_back(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        delta_t, decay_t = row
        advantage = delta_t + decay_t * later
        return advantage, advantage

    _, advantages = jax.lax.scan(step_back, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)
    return jnp.where(moves.valid, advantages, 0.0)


def lambda_returns(moves: Transitions, values: Array, lambda_: float) -> Array:
    """G_t = r + gamma ((1 - lambda) V_t+1 + lambda G_t+1). With V = max Q, Peng's Q(lambda)."""
    return values[:-1] + generalised_advantages(moves, values, lambda_)


class Lookahead(NamedTuple):
    """The target of a window's first move is reward + discount * value(obs). Each field is [B]."""

    reward: Array
    discount: Array
    obs: PyTree


def n_step_lookahead(steps: TimeStep, discount: float) -> Lookahead:
    """Follows windows of n + 1 steps for n moves, or to an earlier end of the episode."""
    moves = transitions(steps, discount)
    taken = jnp.cumsum(~moves.valid, axis=0) == 0
    discounts = jnp.cumprod(jnp.where(taken, moves.discount, 1.0), axis=0)
    weights = jnp.vstack([jnp.ones_like(discounts[:1]), discounts[:-1]])
    row, column = jnp.sum(taken, axis=0), jnp.arange(taken.shape[1])
    return Lookahead(
        reward=jnp.sum(weights * moves.reward, axis=0, where=taken),
        discount=discounts[-1],
        obs=jax.tree.map(lambda x: x[row, column], steps.obs),
    )
