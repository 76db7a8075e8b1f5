"""An experiment's config as a command line."""

import json
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Annotated, Any, NoReturn, TypeVar

import tyro

from jaxrl.cli.deadline import deadline_after_signals
from jaxrl.cli.running import exit_with, parse, split_at_and, take, whole_number
from jaxrl.cli.short_help import short_help
from jaxrl.config import Config, config_type
from jaxrl.core import AgentConfig
from jaxrl.data.opening import with_its_task
from jaxrl.envs.envpool.registry import families
from jaxrl.envs.ids import find_in_envpool
from jaxrl.errors import InputError, require
from jaxrl.parallel.runtime import open_only_the_cpu
from jaxrl.process.console import quietly, say
from jaxrl.runs.command import Command
from jaxrl.training.train import Request, train_requests
from jaxrl.user_code.names import name_of_main

T = TypeVar("T")

NO_PRESET = "none"


@dataclass
class _EarlyFlags:
    """The flags that are not fields of a config, or are needed before its defaults are known."""

    preset: str | None = None
    algorithm: str | None = None
    env: str | None = None
    dataset: str | None = None
    seed: tuple[str, ...] | None = None
    json: bool = False
    help: Annotated[bool, tyro.conf.arg(aliases=["-h"])] = False
    help_all: bool = False


def run_experiment(
    defaults: Config[Any],
    presets: Mapping[str, Config[Any]] | None = None,
    args: Sequence[str] | None = None,
    *,
    algorithms: Mapping[str, AgentConfig] | None = None,
) -> NoReturn:
    """Train `defaults`, or the preset that --preset names, as changed by the other flags.

    Without --preset, one whose name is a word of the environment's id applies, and "procgen"
    to that family. --preset none takes `defaults` even then.
    --algorithm NAME puts one of `algorithms` in the place of that config's agent.
    """
    args = sys.argv[1:] if args is None else args
    read = partial(_read, defaults, presets or {}, algorithms or {})
    exit_with(lambda: _train([read(own) for own in split_at_and(args)]))


def _train(parsed: list[tuple[Request, bool]]) -> int:
    requests, as_json = zip(*parsed, strict=True)
    config = requests[0].config
    if config.device == "cpu":
        open_only_the_cpu()
    deadline = nullcontext() if config.debug else deadline_after_signals()  # a debugger may wait
    with deadline, redirect_stdout(sys.stderr):  # whatever an environment prints
        results = train_requests(requests)
    if any(as_json):
        runs = [asdict(result) for result in results]
        print(json.dumps(runs[0] if len(runs) == 1 else {"runs": runs}))
    return max(128 + result.stopped_by if result.stopped_by else 0 for result in results)


def _read(
    defaults: Config[Any],
    presets: Mapping[str, Config[Any]],
    algorithms: Mapping[str, AgentConfig],
    args: Sequence[str],
) -> tuple[Request, bool]:
    """One run's flags as a request, and whether they ask for JSON."""
    early, args = take(tyro.conf.DisallowNone[_EarlyFlags], args)
    require(early.seed != (), "--seed takes one number or several.")
    try:
        seeds = [whole_number(seed) for seed in early.seed or ()]
    except ValueError as error:
        raise InputError(f"--seed takes one number or several: {error}.") from error
    if early.dataset is not None:
        args += [f"--demonstrations={early.dataset}"]
    if early.env is not None:
        args += [f"--env={early.env}"]
    implied = _preset_for(early.env, presets) if early.env and early.preset is None else None
    if implied:
        with quietly("--quiet" in args):
            say(f"Preset: {implied}, as the environment's id implies")
    declined = early.preset == NO_PRESET and NO_PRESET not in presets
    preset = None if declined else implied or early.preset
    flags = {arg.split("=")[0].replace("_", "-") for arg in args}
    require(
        not {"--total-steps", "--total-episodes"} <= flags,
        "Give --total-steps or --total-episodes, not both.",
    )
    takes_datas_env = "--demonstrations" in flags and early.env is None
    description = (
        f"Train an agent; the same command again resumes the run. --preset NAME starts from "
        f"other defaults ({', '.join([*presets, NO_PRESET])}). "
        + (f"--algorithm NAME picks the agent ({', '.join(algorithms)}). " if algorithms else "")
        + "--seed 1 2 3 trains several seeds together, and --and starts the flags of another run "
        "that trains with them. "
        "--json prints the result as one JSON object."
    )
    prog = f"python -m {name_of_main()}"
    args += ["--help"] * early.help_all

    def apply_flags(default: Config[Any]) -> Config[Any]:
        shape = config_type(type(default.agent))
        repeated = ("env_option", "env_param", "log_info")
        config = parse(shape, args, *repeated, default=default, prog=prog, description=description)
        require(
            not (config.total_updates and "--total-steps" in flags),
            "An offline run's budget is --total-updates. To learn online for --total-steps, use "
            + ("--preset online." if "online" in presets else "--total-updates None."),
        )
        return with_its_task(config, takes_datas_env)

    def command_of(preset: str | None) -> Command:
        bases, base = (defaults, *presets.values()), _choose("preset", preset, presets, defaults)
        agent = _choose("algorithm", early.algorithm, algorithms, base.agent)
        # Another algorithm gets another default folder.
        experiment = base.experiment + ("" if agent == base.agent else f"_{early.algorithm}")
        return Command(
            " ".join(filter(None, [experiment, preset])),
            replace(base, agent=agent, experiment=experiment),
            [replace(x, agent=one) for x in bases for one in (x.agent, *algorithms.values())],
            apply_flags,
            is_sized_for_cpu=preset is None and "accelerator" in presets,
        )

    command = replace(command_of(preset), without_preset=command_of(None) if implied else None)
    if early.help and not early.help_all:
        print(short_help(prog, command.defaults, presets, algorithms))
        sys.exit(0)
    return Request(command.config, seeds or [command.config.seed], command), early.json


def _preset_for(env: str, presets: Collection[str]) -> str | None:
    """The first preset whose name is a word of this id, or its first two words joined.

    Procgen's ids do not name their family, so EnvPool is asked.
    """
    if "procgen" in presets and families().get(find_in_envpool(env) or "") == "procgen":
        return "procgen"
    words = re.findall("[a-z0-9]+", env.lower())
    return next((word for word in [*words, "".join(words[:2])] if word in presets), None)


def _choose(kind: str, name: str | None, choices: Mapping[str, T], default: T) -> T:
    require(
        name is None or name in choices,
        f"There is no {kind} {name!r}. This experiment has: {', '.join(choices) or 'none'}.",
    )
    return default if name is None else choices[name]
