"""jaxrl <verb>"""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Literal, NoReturn

import jax
import tyro

from jaxrl.cli.running import exit_with, parse, take_env_options
from jaxrl.errors import near_matches, require, require_range
from jaxrl.evaluation.controller import ActionChoice
from jaxrl.evaluation.evaluator import evaluate
from jaxrl.evaluation.exported import write_export
from jaxrl.evaluation.keyboard import PlayOptions, play
from jaxrl.evaluation.options import EvaluationOptions
from jaxrl.evaluation.plots import plot_runs
from jaxrl.evaluation.result import EvaluationResult
from jaxrl.evaluation.saved import open_controller
from jaxrl.evaluation.viewer import WatchOptions, watch
from jaxrl.runs.checkpoints import CheckpointName
from jaxrl.training.devices import find_device

USAGE = """usage: jaxrl evaluate RUN_DIR [--video]          score a run or an exported file
       jaxrl plot RUN_DIR...                     draw learning curves
       jaxrl watch RUN_DIR                       see the policy play in a window
       jaxrl play --env ID [--record DIR]        play by keyboard
       jaxrl export RUN_DIR                      write the policy as one file
       python -m experiments.<name> --env ID     train: ppo_atari, sac_control, ...
Each takes --help."""


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(EvaluationOptions):
    """Score a saved run over whole games, and render its videos."""

    run_dir: tyro.conf.Positional[str]
    """The run folder, or an exported file."""
    json: bool = False
    """Print the result as one JSON object."""


def _evaluate(args: Sequence[str]) -> None:
    flags = asdict(parse(EvaluateFlags, args, prog="jaxrl evaluate"))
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
        f"{len(result.returns)} episodes{interval}",
        f"Median {result.median_return:g}, standard deviation {result.std_return:.2f}, "
        f"from {min(result.returns):g} to {max(result.returns):g}.",
    ]
    if result.human_normalised is not None:
        lines.append(f"Human-normalised: {result.human_normalised:.1%}.")
    if result.success_rate is not None:
        lines.append(f"{result.success_rate:.0%} were at the goal at their last step.")
    if result.capped:
        lines.append(f"{result.capped} were stopped at {result.max_episode_steps:,} steps.")
    for number, row in enumerate(result.rows, 1):
        lines.append(
            f"Row {number}, {json.dumps(row.parameters)}: mean return {row.mean_return:.2f}"
        )
    curve = [str(Path(result.out, "curve.png"))] if result.curve else []
    return [*lines, *result.videos, *curve, str(Path(result.out, "result.json"))]


@dataclass(frozen=True, kw_only=True)
class PlotFlags:
    """Draw the training episodes of one run or many, with a panel for each environment."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, or folders that hold some."""
    x: Literal["steps", "episodes", "time"] = "steps"
    """What the curves run along."""
    window: int = 100
    """Episodes in the moving average."""
    out: str = "curves.png"
    """A .png or .pdf file, which is replaced."""


def _plot(args: Sequence[str]) -> None:
    flags = parse(PlotFlags, args, prog="jaxrl plot")
    require(flags.runs, "Name a run folder, or a folder that holds some.")
    require_range(flags, "window", 1, 10**15)
    out = Path(flags.out).expanduser()
    plot_runs([Path(run).expanduser() for run in flags.runs], out, flags.x, flags.window)
    print(out)


@dataclass(frozen=True, kw_only=True)
class WatchFlags(WatchOptions):
    """See a policy play in a window. On a run in progress, each new checkpoint takes over."""

    run_dir: tyro.conf.Positional[str]
    """The run folder, or an exported file."""


def _watch(args: Sequence[str]) -> None:
    flags = parse(WatchFlags, args, prog="jaxrl watch")
    watch(Path(flags.run_dir).expanduser(), flags)


def _play(args: Sequence[str]) -> None:
    env_option, args = take_env_options(args)
    play(replace(parse(PlayOptions, args, prog="jaxrl play"), env_option=env_option))


@dataclass(frozen=True, kw_only=True)
class ExportFlags:
    """Write a policy as one file that runs on a CPU with only JAX and flatbuffers."""

    run_dir: tyro.conf.Positional[str]
    """The run folder."""
    out: str | None = None
    """A new file. None is RUN_DIR/policy-<step>.zip."""
    checkpoint: CheckpointName = "latest"
    """The latest, the best, or a kept step."""
    actions: ActionChoice = "auto"
    """As for jaxrl evaluate."""
    trust: bool = False
    """Import the agent, wrapper or environment module that the run folder names."""


def _export(args: Sequence[str]) -> None:
    flags = parse(ExportFlags, args, prog="jaxrl export")
    run_dir = Path(flags.run_dir).expanduser()
    require(not run_dir.is_file(), f"{run_dir} is a file. Name a run folder.")
    with jax.default_device(find_device("cpu")), redirect_stdout(sys.stderr):
        controller = open_controller(run_dir, flags.checkpoint, flags.actions, flags.trust)
        out = Path(flags.out or run_dir / f"policy-{controller.step}.zip").expanduser()
        write_export(controller, out)
    print(out)


VERBS: dict[str, Callable[[Sequence[str]], None]] = {
    "evaluate": _evaluate,
    "plot": _plot,
    "watch": _watch,
    "play": _play,
    "export": _export,
}


def _dispatch(args: Sequence[str]) -> int:
    require(args, f"Name a command.\n{USAGE}")
    if args[0] in ("-h", "--help", "--version"):
        print(metadata.version("jaxrl") if args[0] == "--version" else USAGE)
        return 0
    require(args[0] in VERBS, f"No command {args[0]!r}.{near_matches(args[0], VERBS)}\n{USAGE}")
    VERBS[args[0]](args[1:])
    return 0


def main(args: Sequence[str] | None = None) -> NoReturn:
    exit_with(lambda: _dispatch(sys.argv[1:] if args is None else args))
