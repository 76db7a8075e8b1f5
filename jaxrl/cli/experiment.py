"""An experiment's config as a command line."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from typing import Any, NoReturn

from jaxrl.cli.running import exit_with, parse
from jaxrl.errors import require
from jaxrl.training.config import Config, config_type
from jaxrl.training.loop import train


def run_experiment(
    defaults: Config[Any],
    presets: Mapping[str, Config[Any]] | None = None,
    args: Sequence[str] | None = None,
) -> NoReturn:
    """Train `defaults`, or the preset that --preset names, as changed by the other flags."""
    exit_with(lambda: _run(defaults, presets or {}, sys.argv[1:] if args is None else args))


def _run(defaults: Config[Any], presets: Mapping[str, Config[Any]], args: Sequence[str]) -> int:
    # These flags are not fields, or are read before the defaults are known.
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
    parser.add_argument("--preset")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--env-option", "--env_option", action="extend", nargs="+", default=[])
    early, args = parser.parse_known_args(args)
    names = ", ".join(presets) or "none"
    require(
        early.preset is None or early.preset in presets,
        f"There is no preset {early.preset!r}. This experiment has: {names}.",
    )
    flags = {arg.split("=")[0].replace("_", "-") for arg in args}
    require(
        not {"--total-steps", "--total-episodes"} <= flags,
        "Give --total-steps or --total-episodes, not both.",
    )
    base = presets.get(early.preset, defaults)
    config = parse(
        config_type(type(base.agent)),
        args,
        default=base,
        prog=f"python -m experiments.{base.experiment}",
        description=(
            f"Train an agent; the same command again resumes the run. --preset NAME starts from "
            f"other defaults ({names}). --json prints the result as one JSON object."
        ),
    )
    config = replace(config, env_option=(*config.env_option, *early.env_option))

    with redirect_stdout(sys.stderr):  # whatever an environment prints
        result = train(config)
    if early.json:
        print(json.dumps(asdict(result)))
    return 0 if result.stopped_by is None else 128 + result.stopped_by
