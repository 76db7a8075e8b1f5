"""What would make a comparison unfair."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from jaxrl.compare.results import PROTOCOL, SCORE_KIND, Cells, Result, envs_of, info_keys
from jaxrl.errors import require
from jaxrl.runs.code import Code
from jaxrl.runs.identity import Identity, differences_among
from jaxrl.tables import INFO

# A log of finished episodes misses the last steps, and a library rounds up to whole rollouts.
INEXACT_BUDGET_TOLERANCE = 0.05


def require_sound(results: Sequence[Result]) -> None:
    """Refuses scores that are not finite, and a seed given twice. --force does not skip this."""
    seen: dict[tuple[str, str, str], Result] = {}
    for result in results:
        require(math.isfinite(result.score), f"{result.source} has the score {result.score}.")
        first = seen.setdefault((result.method, result.env, result.seed), result)
        require(
            first is result,
            f"{first.source} and {result.source} are both seed {result.seed} of {result.method} "
            f"on {result.env}. Leave one out, or name their methods apart as NAME=PATH.",
        )


def problems(cells: Cells) -> Iterator[str]:
    """Describes each missing seed, and each difference in settings, protocol or budget."""
    fullest = max((runs for row in cells.values() for runs in row.values()), key=len)
    for env in envs_of(cells):
        for method, row in cells.items():
            runs = row.get(env, [])
            if len(runs) < len(fullest):
                yield _missing_seeds(f"{method} on {env}", runs, fullest)
            seeds = [(x.source, x.identity.without(*PROTOCOL)) for x in runs if x.identity]
            yield from (
                f"Runs of {method} on {env} differ in {x}." for x in differences_among(seeds)
            )
        runs = [run for row in cells.values() for run in row.get(env, [])]
        yield from _unequal_protocols(env, runs)
        firsts = [row[env][0] for row in cells.values() if env in row]
        played = [(x.source, _environment_code(x.identity)) for x in firsts if x.identity]
        yield from (f"Protocols on {env} differ in {x}." for x in differences_among(played))
        yield from _unequal_budgets(env, runs)


def missing_info(cells: Cells) -> Iterator[str]:
    """Describes each key of --log-info that only some of an environment's runs have."""
    for env in envs_of(cells):
        column = {method: row[env] for method, row in cells.items() if env in row}
        for key, (method, runs) in product(info_keys(column.values()), column.items()):
            if lacking := [run for run in runs if key not in run.info]:
                first = lacking[0]
                can_add = first.protocol.get(SCORE_KIND) == "evaluation"
                yield (
                    f"{INFO}{key} of {method} on {env} is left empty, as {first.source} lacks it."
                    + f" To add it, run jaxrl evaluate on each run with --log-info {key}." * can_add
                )


def _environment_code(identity: Identity) -> Identity:
    return Identity({}, code=tuple(Code(x.environment) for x in identity.code[-1:]))


def _unequal_protocols(env: str, runs: list[Result]) -> Iterator[str]:
    """Another library's file tells little of its protocol, so it counts only for what it tells."""
    for name in dict.fromkeys(name for run in runs for name in run.protocol):
        examples: list[tuple[Any, str]] = []
        for run in (x for x in runs if name in x.protocol):
            if all(value != run.protocol[name] for value, _ in examples):
                examples.append((run.protocol[name], run.source))
        if len(examples) > 1:
            shown = ", ".join(f"{json.dumps(value)} in {source}" for value, source in examples)
            yield f"Protocols on {env} differ in {name}: {shown}."


def _missing_seeds(cell: str, runs: list[Result], fullest: list[Result]) -> str:
    own, full = {run.seed for run in runs}, {run.seed for run in fullest}
    numbered = own <= full and all(map(str.isdecimal, full))
    absent = f" Missing: seed {', '.join(sorted(full - own, key=int))}." if numbered else ""
    return f"{cell} has {len(runs)} of {len(fullest)} seeds.{absent}"


def _unequal_budgets(env: str, runs: list[Result]) -> Iterator[str]:
    examples = {run.budget: run.source for run in reversed(runs) if run.budget}
    exact = {run.budget for run in runs if run.budget and run.budget_is_exact}
    sizes = [budget.size for budget in examples] or [0]
    apart = min(sizes) < (1 - INEXACT_BUDGET_TOLERANCE) * max(sizes)
    if len(exact) > 1 or apart or len({budget.unit for budget in examples}) > 1:
        shown = ", ".join(f"{budget} in {source}" for budget, source in examples.items())
        yield f"Budgets on {env} differ: {shown}."
