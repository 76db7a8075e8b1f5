"""jaxrl evaluate: scores a run or an exported file."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path

import tyro

from jaxrl.cli.running import parse, split_at_and, take_repeated
from jaxrl.console import counted
from jaxrl.evaluation.evaluator import evaluate
from jaxrl.evaluation.options import EvaluationOptions
from jaxrl.evaluation.result import EvaluationResult
from jaxrl.parallel.runtime import open_only_the_cpu


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(EvaluationOptions):
    """Score a saved run over whole episodes, and render its videos."""

    run_dir: tyro.conf.Positional[str]
    """The run folder, or an exported file."""
    json: bool = False
    """Print the result as one JSON object."""


def run(args: Sequence[str]) -> None:
    """Evaluates each run that `args` name, and prints its result."""
    for own in split_at_and(args):
        _evaluate(own)


def _evaluate(args: Sequence[str]) -> None:
    repeated, args = take_repeated(args, "env_option", "env_param")
    options = parse(EvaluateFlags, args, prog="jaxrl evaluate")
    if options.chosen_device == "cpu":
        open_only_the_cpu()
    flags = asdict(options) | repeated
    as_json = flags.pop("json")
    with redirect_stdout(sys.stderr):  # whatever an environment prints
        result = evaluate(**flags)
    print(json.dumps(asdict(result)) if as_json else "\n".join(_describe(result)))


def _describe(result: EvaluationResult) -> list[str]:
    interval = (
        " (95% interval {:.2f} to {:.2f})".format(*result.interval) if result.interval else ""
    )
    lines = [
        f"{result.env} at step {result.step:,}: mean return {result.mean_return:.2f} over "
        f"{counted(len(result.returns), 'episode')}{interval}",
        f"Median {result.median_return:g}, standard deviation {result.std_return:.2f}, "
        f"from {min(result.returns):g} to {max(result.returns):g}.",
    ]
    if result.human_normalised is not None:
        lines.append(f"Human-normalised: {result.human_normalised:.1%}.")
    if result.success_rate is not None:
        lines.append(f"{result.success_rate:.0%} were at the goal at their last step.")
    if result.capped:
        lines.append(f"{result.capped} reached the cap of {result.max_episode_steps:,} steps.")
    for number, row in enumerate(result.rows, 1):
        lines.append(
            f"Row {number}, {json.dumps(row.parameters)}: mean return {row.mean_return:.2f}"
        )
    curve = [str(Path(result.out, "curve.png"))] if result.curve else []
    return [*lines, *result.videos, *curve, str(Path(result.out, "result.json"))]
