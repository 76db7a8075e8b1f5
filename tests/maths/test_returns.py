import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.core import TimeStep
from jaxrl.maths.returns import (
    generalised_advantages,
    lambda_returns,
    n_step_lookahead,
    transitions,
    v_trace,
)


@jax.jit
def advantages(reward, last, terminal, values, discount, lambda_):
    steps = TimeStep(None, reward, np.zeros(last.shape, bool), last, terminal)
    return generalised_advantages(transitions(steps, discount), values, lambda_)


def column(*values, dtype=np.float32):
    return np.array(values, dtype)[:, None]


def test_a_time_limit_bootstraps_from_the_final_observation_and_an_ending_does_not():
    reward, values = column(0, 1, 1, 0, 1), column(2, 2, 2, 50, 50)
    last = column(0, 0, 1, 0, 0, dtype=bool)
    at_limit = advantages(reward, last, last & False, values, 0.9, 0.5)
    np.testing.assert_allclose(at_limit[:, 0], [0.8 + 0.45 * 0.8, 0.8, 0, -4], rtol=1e-6)
    at_ending = advantages(reward, last, last, values, 0.9, 0.5)
    np.testing.assert_allclose(at_ending[:, 0], [0.8 - 0.45, -1, 0, -4], rtol=1e-6)


@given(st.integers(0, 1000), st.floats(0, 1, width=32), st.floats(0, 1, width=32))
def test_advantages_equal_the_forward_sum_of_td_errors(seed, discount, lambda_):
    rng = np.random.default_rng(seed)
    reward, values = rng.normal(size=(2, 13, 3)).astype(np.float32)
    last = rng.random((13, 3)) < 0.25
    terminal = last & (rng.random((13, 3)) < 0.5)
    expected = np.zeros((12, 3))
    for start, env in np.ndindex(12, 3):
        for t in range(start, 12):
            if last[t, env]:
                break
            following = 0 if terminal[t + 1, env] else values[t + 1, env]
            delta = reward[t + 1, env] + discount * following - values[t, env]
            expected[start, env] += (discount * lambda_) ** (t - start) * delta
    found = advantages(reward, last, terminal, values, discount, lambda_)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("terminal", "expected"), [(False, [2, 3, 4]), (True, [0.5, 0, 4])])
def test_q_lambda_by_hand(terminal, expected):
    ends = column(0, 0, terminal, 0, dtype=bool)
    moves = transitions(TimeStep(None, column(0, 0, 0, 0), ends, ends, ends), 1.0)
    moves = moves._replace(valid=np.ones((3, 1), bool))  # as if no step went to the reset
    np.testing.assert_allclose(lambda_returns(moves, column(9, 1, 2, 4), 0.5)[:, 0], expected)


@pytest.mark.parametrize(
    ("last", "terminal", "expected"),
    [
        ((0, 0, 0, 0), False, (2.71, 0.729, 3)),
        ((0, 1, 0, 0), False, (1, 0.9, 1)),
        ((0, 1, 0, 0), True, (1, 0, 1)),
        ((0, 0, 1, 0), False, (1.9, 0.81, 2)),
        ((0, 0, 0, 1), True, (2.71, 0, 3)),
    ],
)
def test_three_step_returns_by_hand(last, terminal, expected):
    last = column(*last, dtype=bool)
    steps = TimeStep(jnp.arange(4)[:, None], column(5, 1, 1, 1), last, last, last & terminal)
    np.testing.assert_allclose(np.ravel(n_step_lookahead(steps, 0.9)[:3]), expected, rtol=1e-6)


def test_an_ending_in_the_next_episode_does_not_reach_back():
    last, terminal = column(0, 1, 0, 1, dtype=bool), column(0, 0, 0, 1, dtype=bool)
    steps = TimeStep(jnp.arange(4)[:, None], column(5, 1, 7, 7), last, last, terminal)
    np.testing.assert_allclose(np.ravel(n_step_lookahead(steps, 0.9)[:3]), (1, 0.9, 1), rtol=1e-6)


def test_v_trace_bootstraps_from_the_final_observation_at_a_time_limit():
    last = column(0, 1, 0, 0, dtype=bool)
    moves = transitions(TimeStep(None, column(0, 0, 0, 0), last, last, last & False), 0.9)
    target, advantage = v_trace(moves, column(2, 2, 50, 50), column(1, 1, 1), 1.0, 1.0, 1.0)
    np.testing.assert_allclose(advantage[:, 0], [-0.2, 0, -5], rtol=1e-5)
    np.testing.assert_allclose(target[:, 0], [1.8, 2, 45], rtol=1e-5)


@given(st.integers(0, 1000), st.sampled_from([1.0, 0.8]))
def test_v_trace_equals_the_forward_sum_of_weighted_errors(seed, lambda_):
    rng = np.random.default_rng(seed)
    reward, values = rng.normal(size=(2, 9, 3)).astype(np.float32)
    ratio = np.exp(rng.normal(size=(8, 3))).astype(np.float32)
    last = rng.random((9, 3)) < 0.25
    terminal = last & (rng.random((9, 3)) < 0.5)
    moves = transitions(TimeStep(None, reward, last, last, terminal), 0.9)
    target, advantage = jax.jit(v_trace)(moves, values, ratio, lambda_, 1.5, 0.9)

    def v(start, env):
        total, weight = values[start, env], 1.0
        for t in range(start, 8):
            if last[t, env]:
                break
            following = 0 if terminal[t + 1, env] else values[t + 1, env]
            error = reward[t + 1, env] + 0.9 * following - values[t, env]
            total += weight * min(ratio[t, env], 1.5) * error
            weight *= 0.9 * lambda_ * min(ratio[t, env], 0.9)
        return total

    for t, env in np.argwhere(~last[:-1]):
        following = lambda_ * v(t + 1, env) + (1 - lambda_) * values[t + 1, env]
        q = reward[t + 1, env] + 0.9 * following * ~terminal[t + 1, env]
        expected = v(t, env), min(ratio[t, env], 1.5) * (q - values[t, env])
        assert (target[t, env], advantage[t, env]) == pytest.approx(expected, abs=1e-4)
