"""A search's decisions: which settings to try, which to prune, and which is best."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial

from jaxrl.tuning.trials import Trial

Bounds: TypeAlias = Sequence[tuple[float, float]]  # each environment's scores that count as 0 and 1

DIGITS = 3  # of a float, so that the final command is short and has exactly what was tried
ATTEMPTS = 50  # for each new trial
RANDOM_TRIALS = 8  # before the sampler follows the scores


def merits(trials: Sequence[Trial], rung: int, bounds: Bounds = ()) -> dict[int, float]:
    """For each trial that has this rung's scores, their mean over the environments.

    Without `bounds`, an environment's worst score at any rung counts as 0 and its best as 1. So no
    unit outweighs another, and a small gap between two finalists stays small.
    """
    scored = {i: trial.scores[rung] for i, trial in enumerate(trials) if len(trial.scores) > rung}
    if not scored:
        return {}
    every = np.array([scores for trial in trials for scores in trial.scores])
    low, high = np.transpose(bounds) if bounds else (every.min(axis=0), every.max(axis=0))
    shares = ([*scored.values()] - low) / np.maximum(high - low, 1e-12)
    return dict(zip(scored, shares.mean(axis=1).tolist(), strict=True))


def below_the_median(trials: Sequence[Trial], rung: int, bounds: Bounds = ()) -> set[int]:
    """The trials that at least half of all that reached this rung have beaten there."""
    found = merits(trials, rung, bounds)
    beaten_by = {i: sum(other > own for other in found.values()) for i, own in found.items()}
    return {i for i, count in beaten_by.items() if 2 * count >= len(found)}


def suggest(
    space: Mapping[str, BaseDistribution],
    trials: Sequence[Trial],
    rungs: int,
    count: int,
    bounds: Bounds = (),
) -> list[Trial]:
    """Asks Optuna's tree-structured Parzen estimator for new trials, given those so far."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=len(trials))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    by_rung = [merits(trials, rung, bounds) for rung in range(rungs)]
    for index, trial in enumerate(trials):
        # A trial that got further is the better one, and one that failed is the worst.
        reached = 0 if trial.state == "failed" else len(trial.scores)
        value = reached and reached + math.atan(by_rung[reached - 1][index]) / math.pi
        study.add_trial(
            create_trial(
                state=TrialState.COMPLETE,
                value=value,
                params=trial.values,
                distributions=dict(space),
            )
        )
    # A repeat would train the same runs again. After many, the choices have run out.
    tried, new = [trial.values for trial in trials], list[Trial]()
    for attempt in range(ATTEMPTS * count):
        if attempt == 2 * count:
            study.sampler = optuna.samplers.RandomSampler(len(trials))
        values = {k: _rounded(x, space[k]) for k, x in study.ask(dict(space)).params.items()}
        if values not in tried:
            tried.append(values)
            new.append(Trial(values))
        if len(new) == count:
            break
    return new


def _rounded(value: int | float | str, within: BaseDistribution) -> int | float | str:
    if not isinstance(within, FloatDistribution):
        return value
    # A narrow range far from 0, such as 0.99..0.999, needs more digits.
    spread = within.high / (within.high - within.low)
    digits = DIGITS + int(np.log10(max(abs(spread), 1)))
    return min(max(float(f"{value:.{digits}g}"), within.low), within.high)
