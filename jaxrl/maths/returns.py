"""Episode boundaries and return estimators. Time is the leading axis."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxrl.core import Array, TimeStep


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
