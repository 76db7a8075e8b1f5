"""jaxrl <verb>"""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import NoReturn

import tyro

from jaxrl.cli.running import exit_with, parse
from jaxrl.errors import near_matches, require
from jaxrl.evaluation.evaluator import EvaluationOptions, evaluate

USAGE = """usage: jaxrl evaluate RUN_DIR [--video] [--help]   score a saved run
       python -m experiments.<name> --env ID       train: ppo_atari, sac_control, ..."""


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(EvaluationOptions):
    """Score a saved run over whole games, and render its videos."""

    run_dir: tyro.conf.Positional[str]
    """The run folder."""
    json: bool = False
    """Print the result as one JSON object."""


def _evaluate(args: Sequence[str]) -> int:
    flags = asdict(parse(EvaluateFlags, args, prog="jaxrl evaluate"))
    as_json = flags.pop("json")
    with redirect_stdout(sys.stderr):  # whatever an environment prints
        result = evaluate(**flags)
    if as_json:
        print(json.dumps(asdict(result)))
        return 0
    print(
        f"{result.env} at step {result.step:,}: mean return {result.mean_return:.2f} over "
        f"{len(result.returns)} episodes (standard deviation {result.std_return:.2f}, "
        f"from {min(result.returns):g} to {max(result.returns):g})"
    )
    if result.success_rate is not None:
        print(f"{result.success_rate:.0%} were at the goal at their last step.")
    if result.capped:
        print(f"{result.capped} were stopped at {result.max_episode_steps:,} steps.")
    print(*result.videos, Path(result.out, "result.json"), sep="\n")
    return 0


VERBS: dict[str, Callable[[Sequence[str]], int]] = {"evaluate": _evaluate}


def _dispatch(args: Sequence[str]) -> int:
    require(args, f"Name a command.\n{USAGE}")
    if args[0] in ("-h", "--help", "--version"):
        print(metadata.version("jaxrl") if args[0] == "--version" else USAGE)
        return 0
    require(args[0] in VERBS, f"No command {args[0]!r}.{near_matches(args[0], VERBS)}\n{USAGE}")
    return VERBS[args[0]](args[1:])


def main(args: Sequence[str] | None = None) -> NoReturn:
    exit_with(lambda: _dispatch(sys.argv[1:] if args is None else args))
