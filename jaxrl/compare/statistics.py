"""The estimates of Agarwal et al. 2021, "Deep RL at the Edge of the Statistical Precipice".

`Scores` has an array for each environment, with the runs along its last axis. Any axes before
that are kept, so one call serves a batch of resamples.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Scores: TypeAlias = Sequence[np.ndarray]

_BATCH = 200  # resamples in memory at once


class Estimate(NamedTuple):
    """A value with its 95% interval, which is NaN where there is no second run."""

    value: Any  # a number, or an array of them
    low: Any = np.nan
    high: Any = np.nan


def iqm(scores: Scores) -> np.ndarray:
    """Returns the interquartile mean: that of the middle half of all runs."""
    from scipy.stats import trim_mean  # slow to import, and `import jaxrl` loads this module

    return trim_mean(np.concatenate(scores, -1), 0.25, axis=-1)


def median(scores: Scores) -> np.ndarray:
    """Returns the median over environments of the mean over runs."""
    return np.median([runs.mean(-1) for runs in scores], 0)


def mean(scores: Scores) -> np.ndarray:
    """Returns the mean over environments of the mean over runs."""
    return np.mean([runs.mean(-1) for runs in scores], 0)


def optimality_gap(scores: Scores) -> np.ndarray:
    """Returns how far runs fall short of 1, on average."""
    return 1 - mean([np.minimum(runs, 1) for runs in scores])


def improvement(ours: Scores, theirs: Scores) -> np.ndarray:
    """Returns the chance that our run beats theirs on a random environment. A tie counts half."""
    from scipy.stats import rankdata

    def chance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Mann and Whitney's U, as a share of all pairs."""
        ranks = rankdata(np.concatenate([x, y], -1), axis=-1)[..., : x.shape[-1]]
        return (ranks.mean(-1) - (x.shape[-1] + 1) / 2) / y.shape[-1]

    return np.mean([chance(x, y) for x, y in zip(ours, theirs, strict=True)], 0)


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """Returns the share of runs above each threshold, with the thresholds along the first axis."""
    return np.mean([np.less.outer(thresholds, runs).mean(-1) for runs in scores], 0)


def bootstrap(statistic: Callable[..., np.ndarray], *methods: Scores, resamples: int) -> Estimate:
    """Estimates a statistic with its 95% bootstrap interval.

    Percentile intervals, stratified: runs are drawn anew within each method and environment.
    """
    from scipy import stats

    value, samples = statistic(*methods), [runs for scores in methods for runs in scores]
    if any(all(runs.shape[-1] == 1 for runs in scores) for scores in methods):
        return Estimate(value, value * np.nan, value * np.nan)

    def resampled(*drawn: np.ndarray, axis: int) -> np.ndarray:
        own = (new[..., : runs.shape[-1]] for new, runs in zip(drawn, samples, strict=True))
        return statistic(*([next(own) for _ in scores] for scores in methods))

    # SciPy refuses a sample of one, so a lone run goes in twice and counts once.
    padded = [runs.repeat(2, -1) if runs.shape[-1] == 1 else runs for runs in samples]
    result = stats.bootstrap(
        padded, resampled, n_resamples=resamples, batch=_BATCH, axis=-1, method="percentile", rng=0
    )
    return Estimate(value, *result.confidence_interval)
