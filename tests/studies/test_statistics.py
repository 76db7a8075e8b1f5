from functools import partial

import numpy as np
import pytest

from jaxrl.compare import statistics
from jaxrl.compare.comparison import AGGREGATES
from jaxrl.compare.curves import mean_curve
from jaxrl.figures.curves import Curve

# [runs, environments], as rliable takes them.
OURS = np.array([[0.1, 0.9, 1.4], [0.3, 0.7, 0.2], [0.5, 1.1, 0.8], [0.2, 0.4, 2.5], [0.6, 0.9, 1]])
THEIRS = np.array(
    [[0.2, 0.5, 0.9], [0, 0.7, 0.3], [0.3, 0.2, 0.6], [0.1, 0.9, 1.2], [0.4, 0.6, 0.1]]
)

# Value, low and high from rliable 1.2.0, which does not import beside pandas 3. They are the
# output of library.get_interval_estimates for metrics.aggregate_* (reps=20000) and
# metrics.probability_of_improvement (reps=5000), and of library.create_performance_profile at
# 0.5 and 1 (reps=5000).
RLIABLE = {
    "IQM": (0.67777778, 0.47777778, 0.86666667),
    "median": (0.8, 0.52, 0.98),
    "mean": (0.77333333, 0.54666667, 1.02666667),
    "optimality gap": (0.36, 0.24666667, 0.48666667),
    "improvement": (0.72, 0.51333333, 0.9),
    "profile": ([0.6, 0.2], [0.4, 0], [0.8, 0.4]),
}


@pytest.mark.parametrize("name", RLIABLE)
def test_estimates_agree_with_rliable(name):
    profile = partial(statistics.profile, thresholds=np.array([0.5, 1]))
    statistic = (AGGREGATES | {"improvement": statistics.improvement, "profile": profile})[name]
    methods = [OURS.T, THEIRS.T][: 1 + (name == "improvement")]
    value, *interval = statistics.bootstrap(statistic, *methods, resamples=10_000)
    np.testing.assert_allclose(value, RLIABLE[name][0], atol=1e-8)
    np.testing.assert_allclose(interval, RLIABLE[name][1:], atol=0.021)


def test_unequal_numbers_of_seeds_by_hand():
    ours, theirs = [np.array([1.0, 3, 8]), np.array([2.0])], [np.array([3.0]), np.array([0.0, 1])]
    assert statistics.iqm(ours) == 2.5
    assert statistics.mean(ours) == 3
    assert statistics.improvement(ours, theirs) == ((0 + 0.5 + 1) / 3 + 1) / 2
    assert statistics.profile(ours, np.array([2])) == pytest.approx([(2 / 3 + 0) / 2])


def test_resampling_stays_within_each_environment():
    scores = [np.zeros(3), np.ones(3)]
    assert statistics.bootstrap(statistics.mean, scores, resamples=250) == (0.5, 0.5, 0.5)


def test_an_environment_s_lone_run_counts_once():
    scores = [np.zeros(1), np.full(2, 3.0)]
    assert statistics.bootstrap(statistics.iqm, scores, resamples=100) == (2, 2, 2)


def test_one_seed_gives_no_interval():
    value, *interval = statistics.bootstrap(statistics.iqm, [np.ones(1)] * 3, resamples=100)
    assert value == 1 and np.isnan(interval).all()


def test_a_curve_spans_what_all_seeds_cover():
    x, mean, low, _ = mean_curve([Curve([0, 10], [0, 10]), Curve([2, 12], [4, 14])])
    assert (x[0], x[-1]) == (2, 10)
    np.testing.assert_allclose(mean, x + 1)
    np.testing.assert_allclose(mean - low, 12.706, atol=1e-3)  # Student's t of two values
