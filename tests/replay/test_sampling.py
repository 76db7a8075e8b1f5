import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.core import ReplayConfig, TimeStep, Trajectory
from jaxrl.replay.ring import Ring
from jaxrl.replay.sampling import Priorities, draw_uniformly
from jaxrl.replay.sum_tree import SumTree

ROWS, ENVS = np.arange(4), np.zeros(4, int)


def add(ring, priorities, count):
    no = np.zeros((count + 1, 1), bool)
    before = ring.starts
    ring.add(Trajectory(TimeStep(no, no, no, no, no), no[1:], (), None, no[0]), no[1:])
    priorities.follow(before)


def four_windows(alpha=1.0, beta=1.0):
    no = np.zeros((1, 1), bool)
    ring = Ring(Trajectory(TimeStep(no, no, no, no, no), no, (), None, no[0]), 1, 4, 1)
    ring.allocate()
    priorities = Priorities(ring, ReplayConfig(priority_exponent=alpha, importance_exponent=beta))
    add(ring, priorities, 4)
    priorities.update(ROWS, ENVS, np.array([1, -2, 3, 4], "f"))
    return ring, priorities


@pytest.mark.parametrize(
    ("alpha", "beta", "progress", "beta_now"),
    [(1, 1, 0, 1), (0.5, 0.4, 0, 0.4), (1, 0.4, 0.5, 0.7)],
)
def test_frequencies_and_importance_weights(alpha, beta, progress, beta_now):
    _, priorities = four_windows(alpha, beta)
    draw = priorities.draw((200, 50), np.random.default_rng(0), progress)
    weights = np.array([1, 2, 3, 4]) ** alpha
    frequencies = np.bincount(draw.rows.ravel()) / 10_000
    np.testing.assert_allclose(frequencies, weights / weights.sum(), atol=0.005)
    np.testing.assert_allclose(draw.weight, (1 / weights[draw.rows]) ** beta_now, rtol=1e-5)


def test_uniform_draws_cover_the_ring_evenly():
    draw = draw_uniformly(four_windows()[0], (100, 100), np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(draw.rows.ravel()) / 10_000, 0.25, atol=0.015)
    assert (draw.weight == 1).all()


def test_new_windows_get_the_highest_priority_and_overwritten_ones_no_update():
    ring, priorities = four_windows()
    add(ring, priorities, 3)
    priorities.update(ROWS, ENVS, np.array([9, 9, 9, 0.5], "f"))
    assert ring.starts == range(3, 7)
    weights = priorities.tree.weights[ring.slots(np.arange(3, 8), 0)]
    np.testing.assert_allclose(weights, [0.5, 4, 4, 4, 0], rtol=1e-5)


@given(st.lists(st.sampled_from([0, 0, 1e-9, 0.3, 1, 7e5]), min_size=1, max_size=40).filter(any))
def test_the_tree_inverts_the_running_sum_and_never_finds_a_zero(weights):
    tree, weights = SumTree(len(weights)), np.array(weights)
    tree.set(np.arange(len(weights)), 5.0)
    tree.set(np.arange(len(weights)), weights)
    assert tree.total == pytest.approx(weights.sum())
    inside = np.random.default_rng(0).random(200)
    expected = np.searchsorted(np.cumsum(weights), inside * weights.sum(), side="right")
    np.testing.assert_array_equal(tree.find(inside), expected)
    assert weights[tree.find(np.array([0.0, np.nextafter(1, 0), 1.0]))].all()
