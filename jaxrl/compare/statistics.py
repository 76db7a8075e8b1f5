"""The estimates of Agarwal et al. 2021, "Deep RL at the Edge of the Statistical Precipice".

`Scores` has an array for each environment, with the runs along its last axis. Any axes before
that are kept, so one call serves a batch of resamples.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

Scores: TypeAlias = Sequence[np.ndarray]

_BATCH = 200  # resamples in memory at once


class Estimate(NamedTuple):
    """A value with its 95% interval, which is NaN where no environment has a second run."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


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
    signs = [np.sign(x[..., :, None] - y[..., None, :]) for x, y in zip(ours, theirs, strict=True)]
    return (1 + np.mean([sign.mean((-2, -1)) for sign in signs], 0)) / 2


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """Returns the share of runs above each threshold."""
    shares = ((runs[..., None] > thresholds).sum(-2, np.int32) / runs.shape[-1] for runs in scores)
    return np.asarray(sum(shares)) / len(scores)


def bootstrap(statistic: Callable[..., np.ndarray], *methods: Scores, resamples: int) -> Estimate:
    """Estimates a statistic with its 95% bootstrap interval.

    Percentile intervals, stratified: runs are drawn anew within each method and environment.
    """
    value, random = statistic(*methods), np.random.default_rng(0)
    if any(all(len(runs) == 1 for runs in scores) for scores in methods):
        return Estimate(value, value * np.nan, value * np.nan)
    drawn = []
    for start in range(0, resamples, _BATCH):
        count = min(_BATCH, resamples - start)
        batch = [[random.choice(x, (count, len(x))) for x in scores] for scores in methods]
        drawn.append(statistic(*batch))
    return Estimate(value, *np.percentile(np.concatenate(drawn), [2.5, 97.5], axis=0))
