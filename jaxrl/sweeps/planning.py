"""Plans a sweep's jobs, and checks their flags once, before any job starts."""

import os
import runpy
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar
from unittest.mock import patch

from jaxrl.config import Config
from jaxrl.core import Spec
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec
from jaxrl.errors import InputError, require
from jaxrl.parallel.runtime import jax_option
from jaxrl.process.console import say
from jaxrl.runs import admission
from jaxrl.runs.code import files_of
from jaxrl.runs.command import Command
from jaxrl.runs.folder import CONFIG_FILE
from jaxrl.runs.identity import SOURCE, Identity, changed_settings, differences_among, identity_of
from jaxrl.sweeps.grid import MAX_RUNS, Method
from jaxrl.sweeps.jobs import Job, lone_environment
from jaxrl.sweeps.packs import kind_of
from jaxrl.sweeps.progress import Budget
from jaxrl.training.train import instead_of_training

T = TypeVar("T")


class _Planned(BaseException):
    """Ends an experiment at the point where it would train."""

    def __init__(self, result: Any) -> None:
        self.result = result


def plan(
    methods: Sequence[Method],
    envs: Sequence[str],
    seeds: Sequence[int],
    root: Path,
    episodes: int | None,
) -> list[Job]:
    """Returns a job for each method, environment and seed.

    They are ordered by seed, so that an unfinished sweep already has something of each method.
    """
    count = len(methods) * len(envs) * len(seeds)
    require(
        count <= MAX_RUNS, f"This sweep has {count:,} runs. Split it into {MAX_RUNS:,} or less."
    )
    cells = []
    for env in envs:
        for method in methods:
            flags = [*method.flags, *env_flags(env)]
            make = partial(_jobs, method, flags, seeds, root, episodes)
            cells.append(_dry_run(method, flags, make))
    _require_one_schedule([job for jobs in cells for job in jobs])
    return list({job.run_dir: job for jobs in zip(*cells, strict=True) for job in jobs}.values())


def env_flags(env: str) -> list[str]:
    """The flags for an environment. The empty name leaves it to the data set."""
    return ["--env", env] if env else []


class Description(NamedTuple):
    """What a method would train on an environment, if it started now."""

    config: Config[Any]
    identity: Identity
    files: dict[Path, str]  # of its code, with their digests


def describe(method: Method, env: str) -> Description:
    """Finds what a method trains on an environment."""

    def described(config: Config[Any], _: Command | None) -> Description:
        config = ids.resolve(config)
        identity = _identity_if_new(config, find_spec(config, config.num_envs))
        return Description(config, identity, files_of(*identity.code))

    return _dry_run(method, [*method.flags, *env_flags(env)], described)


def earlier_defaults(method: Method, env: str, run_dir: Path) -> dict[str, Any]:
    """The values by flag in which a method would differ, had it the defaults of a folder's run."""

    def changed(config: Config[Any], command: Command | None) -> dict[str, Any]:
        began = command.as_it_began(run_dir).config if command else config
        return {x.name: x.values[0] for x in changed_settings(began, config)}

    return _dry_run(method, [*method.flags, *env_flags(env)], changed)


def _identity_if_new(config: Config[Any], spec: Spec) -> Identity:
    return identity_of(replace(config, schedule_steps=config.schedule_horizon), spec.masked)


def _require_one_schedule(jobs: Sequence[Job]) -> None:
    """Refuses to put runs that are extended beside runs whose schedules span the whole budget."""
    examples: dict[str, Job] = {}
    for job in jobs:
        other = examples.setdefault(job.env, job)
        rival, extended = sorted((job, other), key=lambda x: x.extended_from or 0)
        require(
            job.extended_from == other.extended_from,
            f"{extended.run_dir} would be extended, and its schedules end at step "
            f"{extended.extended_from or 0:,}, unlike those of {rival.run_dir}. "
            "Give all one --schedule-steps after --, or choose another --dir.",
        )


def _dry_run(
    method: Method, flags: list[str], use: Callable[[Config[Any], Command | None], T]
) -> T:
    """Runs the experiment's own file up to its training, since only it knows its flags."""
    module, file = method.experiment.module, method.experiment.file
    folders = [str(method.experiment.folder)] if method.experiment.folder else []
    shown = shlex.join([method.experiment.name, *flags])

    def instead(config: Config[Any], command: Command | None) -> NoReturn:
        if "--env" in flags:
            require(config.env == flags[-1], "It ignores --env. It must call jaxrl.run_experiment.")
        require(
            "--env" in flags or config.demonstrations,
            "Name the environments, as in --env CartPole Pendulum.",
        )
        raise _Planned(use(config, command))

    try:
        with (
            instead_of_training(instead),
            # As in the experiment's own process.
            patch.multiple(sys, argv=["", *flags], path=[*folders, *sys.path]),
            patch.dict(os.environ, lone_environment(), clear=True),
            jax_option("jax_platforms", "cpu"),  # the GPUs are for the runs
            redirect_stdout(sys.stderr),
        ):
            if module:
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(str(file), run_name="__main__")
    except _Planned as planned:
        return planned.result
    except SystemExit as refusal:  # it has said why
        raise InputError(f"Nothing was started, because of the above from: {shown}") from refusal
    except (ImportError, SyntaxError) as error:
        raise InputError(f"Cannot run {module or file}: {error}") from error
    raise InputError(f"{module or file} trains nothing. It must call jaxrl.run_experiment.")


def _jobs(
    method: Method,
    flags: list[str],
    seeds: Sequence[int],
    root: Path,
    episodes: int | None,
    config: Config[Any],
    command: Command | None,
) -> list[Job]:
    config.wandb.check()
    config = ids.resolve(typed := config)
    spec = find_spec(config, config.num_envs)
    needs = config.agent.build(spec).plan  # it refuses spaces that do not suit it
    require(not config.fresh, "With --fresh, every resume would start again. Choose another --dir.")
    program = [*method.experiment.python, *method.experiment.target]
    kind = kind_of([*program, *flags], config, spec, needs)

    scorer = [*method.experiment.python, "-m", "jaxrl", "evaluate", "--trust"]
    scorer += ["--device", config.device, *([] if config.cpu_kernel else ["--no-cpu-kernel"])]
    if episodes:
        scorer += ["--episodes", str(episodes)]
    if file := method.experiment.file:  # the scorer imports a fork's agent by its module's name
        path = filter(None, [str(file.parent), os.environ.get("PYTHONPATH")])
        scorer = ["env", f"PYTHONPATH={os.pathsep.join(path)}", *scorer]

    new, budget = _identity_if_new(config, spec), Budget.of(config)
    jobs, identities, notices = [], [], {}
    for seed in seeds:
        run_dir = root / method.name / ids.folder_name(config) / f"seed{seed}"
        identity, edits, extended_from = new, list[str](), None
        if (run_dir / CONFIG_FILE).exists() and admission.has_progress(run_dir):
            began, _ = admission.as_it_began(run_dir, typed, command)
            spaces = spec if began == config else find_spec(began, began.num_envs)
            try:
                own, identity, edits = admission.continued(
                    run_dir, replace(began, seed=seed), spaces, *new.code
                )
            except InputError as error:
                raise InputError(str(error).replace("--run-dir", "--dir")) from error
            edits += identity.edits
            if not config.schedule_steps and (own.schedule_steps or 0) < config.last_step:
                extended_from = own.schedule_steps
            if kept := admission.kept_values(began, config):
                notices[kept] = f"{run_dir} keeps the values with which it began:{kept}"
            if SOURCE in identity.inputs and not config.init_from:
                notices[SOURCE] = f"Warning: {run_dir} began with --init-from."
        identities.append((str(run_dir), replace(identity, code=())))
        places = [f"--seed={seed}", f"--experiment={method.name}", f"--run-dir={run_dir}"]
        evaluate = [*scorer, str(run_dir.absolute() if str(run_dir)[0] == "-" else run_dir)]
        evaluate = [] if config.backend == "none" else evaluate
        job = Job(
            run_dir, budget, [*program, *flags, *places], evaluate, episodes, kind, len(program)
        )
        name = ids.full_name(config.env, config.atari.ram)
        jobs.append(replace(job, env=name, edits=tuple(edits), extended_from=extended_from))
    for notice in notices.values():
        say(notice)
    unlike = [f"\n  {line}" for line in differences_among(identities)]
    require(
        not unlike,
        f"The seeds of {method.name} would differ in:{''.join(unlike)}\nGive the values with which "
        "they began after --, or choose another --dir.",
    )
    return jobs
