"""From runs' results to the numbers of a paper."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaxrl.compare import checks, statistics
from jaxrl.compare.results import (
    Cells,
    Result,
    Unusable,
    by_method_and_env,
    envs_of,
    with_one_spelling,
)
from jaxrl.compare.scales import Scale, choose_scale
from jaxrl.compare.statistics import Estimate, bootstrap
from jaxrl.errors import require

AGGREGATES = {
    "IQM": statistics.iqm,
    "median": statistics.median,
    "mean": statistics.mean,
    "optimality gap": statistics.optimality_gap,
}
MAX_PROBLEMS_SHOWN, THRESHOLDS = 20, 201


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """All the numbers that a comparison's tables and figures show."""

    cells: Cells
    scale: Scale
    aggregates: dict[str, dict[str, Estimate]]  # by method and statistic
    improvements: dict[tuple[str, str], Estimate]  # of the first method over the second
    thresholds: np.ndarray
    profiles: dict[str, Estimate]
    warnings: list[str]

    @property
    def runs(self) -> list[Result]:
        """All the results."""
        return [run for row in self.cells.values() for runs in row.values() for run in runs]

    @property
    def statistics(self) -> list[str]:
        """The names of the aggregates that it has."""
        return [*next(iter(self.aggregates.values()))]


def compare(
    found: Sequence[Result | Unusable], normalise: str, resamples: int, force: bool
) -> Comparison:
    """Checks that the runs compare fairly, normalises their scores and estimates the statistics."""
    cells, warnings = checked(found, force)
    warnings += checks.missing_info(cells)
    shared = [env for env in envs_of(cells) if all(env in row for row in cells.values())]
    require(shared, "No environment has runs of every method. Compare fewer methods.")
    if left_out := [env for env in envs_of(cells) if env not in shared]:
        warnings.append(
            f"Left out of the aggregates, as a method lacks them: {', '.join(left_out)}."
        )
    raw = {
        method: [np.sort([run.score for run in row[env]]) for env in shared]  # as order is chance
        for method, row in cells.items()
    }
    scale = choose_scale(
        normalise, {env: [x.score for row in cells.values() for x in row[env]] for env in shared}
    )
    scale = replace(scale, bounds={env: scale.bounds[env] for env in shared})
    warnings += filter(None, [scale.warning])
    scores = {method: list(map(scale.normalise, shared, runs)) for method, runs in raw.items()}
    pooled = np.concatenate([runs for row in scores.values() for runs in row])
    highest = np.clip(pooled.max(), 1, scale.highest_shown)
    thresholds = np.linspace(min(pooled.min(), 0), highest, THRESHOLDS)
    estimate = partial(bootstrap, resamples=resamples)
    # Of one environment, the median is the mean again.
    shown = {k: x for k, x in AGGREGATES.items() if k != "median" or len(shared) > 1}
    return Comparison(
        cells=cells,
        scale=scale,
        aggregates={
            method: {name: estimate(statistic, row) for name, statistic in shown.items()}
            for method, row in scores.items()
        },
        improvements={
            (ours, theirs): estimate(statistics.improvement, raw[ours], raw[theirs])
            for ours, theirs in itertools.combinations(cells, 2)
        },
        thresholds=thresholds,
        profiles={
            method: estimate(partial(statistics.profile, thresholds=thresholds), row)
            for method, row in scores.items()
        },
        warnings=warnings,
    )


def checked(found: Sequence[Result | Unusable], force: bool) -> tuple[Cells, list[str]]:
    """Groups the runs, and lists what makes them unfair to compare. Only `force` allows any."""
    results = with_one_spelling([x for x in found if isinstance(x, Result)])
    checks.require_sound(results)
    cells = by_method_and_env(results)
    problems = [x.reason for x in found if isinstance(x, Unusable)]
    problems += checks.problems(cells) if cells else []
    listed = "".join(f"\n  {problem}" for problem in problems[:MAX_PROBLEMS_SHOWN])
    if len(problems) > MAX_PROBLEMS_SHOWN:
        listed += f"\n  And {len(problems) - MAX_PROBLEMS_SHOWN} more."
    require(cells, f"No run has a score:{listed}")
    require(
        force or not problems,
        f"These runs make no fair comparison:{listed}\nMend that, or add --force to go on.",
    )
    return cells, problems
