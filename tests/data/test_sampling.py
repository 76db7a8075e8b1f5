import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.core import TimeStep, Trajectory
from jaxrl.data.sum_tree import SumTree, WideSumTree
from tests.data.buffers import KINDS, Filled

ROWS, ENVS = np.arange(4), np.zeros(4, int)
both_kinds = pytest.mark.parametrize("kind", KINDS)


def blank(count):
    no = np.zeros((count + 1, 1), bool)
    return Trajectory(TimeStep(no, no, no, no, no), no[1:], (), None, no[0]), no[1:]


def four_windows(kind, alpha=1.0, beta=1.0, **exponents):
    exponents |= {"priority_exponent": alpha, "importance_exponent": beta}
    replay = Filled(kind, blank(1)[0], 1, 4, 1, prioritised=True, **exponents)
    replay.add(*blank(4))
    replay.reprioritise(ROWS, ENVS, np.array([1, -2, 3, 4], "f"))
    return replay


@both_kinds
@pytest.mark.parametrize(
    ("alpha", "beta", "progress", "beta_now"),
    [(1, 1, 0, 1), (0.5, 0.4, 0, 0.4), (1, 0.4, 0.5, 0.7)],
)
def test_frequencies_and_importance_weights(kind, alpha, beta, progress, beta_now):
    sample = four_windows(kind, alpha, beta).sample((200, 50), progress)
    weights = np.array([1, 2, 3, 4]) ** alpha
    frequencies = np.bincount(sample.rows.ravel()) / 10_000
    np.testing.assert_allclose(frequencies, weights / weights.sum(), atol=0.005)
    np.testing.assert_allclose(sample.weight, (1 / weights[sample.rows]) ** beta_now, rtol=1e-5)


@both_kinds
def test_the_importance_exponent_can_stay_where_it_starts(kind):
    sample = four_windows(kind, 1, 0.5, final_importance_exponent=0.5).sample((1, 50), 0.9)
    np.testing.assert_allclose(sample.weight, (sample.rows + 1) ** -0.5, rtol=1e-5)


@both_kinds
def test_uniform_samples_cover_the_buffer_evenly(kind):
    replay = Filled(kind, blank(1)[0], 1, 4, 1)
    replay.add(*blank(4))
    sample = replay.sample((100, 100))
    np.testing.assert_allclose(np.bincount(sample.rows.ravel()) / 10_000, 0.25, atol=0.015)
    assert (sample.weight == 1).all()


@both_kinds
def test_new_windows_get_the_highest_priority_and_overwritten_ones_no_update(kind):
    replay = four_windows(kind)
    replay.add(*blank(3))
    replay.reprioritise(ROWS, ENVS, np.array([9, 9, 9, 0.5], "f"))
    assert replay.starts == range(3, 7)
    np.testing.assert_allclose(replay.priorities[:, 0], [0.5, 4, 4, 4], rtol=1e-5)


WEIGHTS = st.lists(st.sampled_from([0, 0, 1e-9, 0.3, 1, 7e5]), min_size=1, max_size=40).filter(any)
INSIDE = np.random.default_rng(0).random(200)
EDGES = np.array([0.0, np.nextafter(1, 0), 1.0])


def at_the_running_sum(weights):
    return np.searchsorted(np.cumsum(weights), INSIDE * weights.sum(), side="right")


@given(WEIGHTS)
def test_the_tree_inverts_the_running_sum_and_never_finds_a_zero(weights):
    weights, everywhere = np.array(weights), np.arange(len(weights))
    tree = SumTree(len(weights)).set(everywhere, 5.0).set(everywhere, weights)
    np.testing.assert_array_equal(tree.find(INSIDE), at_the_running_sum(weights))
    assert weights[tree.find(EDGES)].all()


SET, FIND = jax.jit(WideSumTree.set), jax.jit(WideSumTree.find)


@given(WEIGHTS)
def test_so_does_the_tree_on_a_device_and_rebuilding_it_gives_the_same_bits(few):
    weights = np.zeros(600)  # three levels
    weights[np.arange(len(few)) * 14] = few
    tree = SET(WideSumTree.of(np.full(600, 5.0)), np.arange(600), weights)
    np.testing.assert_array_equal(FIND(tree, INSIDE), at_the_running_sum(weights))
    assert weights[FIND(tree, EDGES)].all()
    np.testing.assert_equal(jax.device_get(tree.levels), WideSumTree.of(weights).levels)
