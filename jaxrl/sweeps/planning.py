"""Plans a sweep's jobs, and checks their flags once, before any job starts."""

import os
import runpy
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from jaxrl.config import Config
from jaxrl.console import say
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec
from jaxrl.errors import InputError, require
from jaxrl.parallel.runtime import jax_option
from jaxrl.runner import instead_of_training
from jaxrl.runs import stored
from jaxrl.runs.checkpoints import latest_record
from jaxrl.runs.command import Command
from jaxrl.runs.folder import CONFIG_FILE
from jaxrl.sweeps.grid import MAX_RUNS, Method
from jaxrl.sweeps.jobs import Job, lone_environment
from jaxrl.sweeps.packs import kind_of
from jaxrl.sweeps.progress import Budget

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
            flags = [*method.flags, "--env", env]
            make = partial(_jobs, method, flags, seeds, root, episodes)
            cells.append(_dry_run(method, flags, make))
    return list({job.run_dir: job for jobs in zip(*cells, strict=True) for job in jobs}.values())


def config_of(method: Method, env: str) -> Config[Any]:
    """The config that a method trains on an environment."""
    return _dry_run(method, [*method.flags, "--env", env], lambda config, _: config)


def _dry_run(
    method: Method, flags: list[str], use: Callable[[Config[Any], Command | None], T]
) -> T:
    """Runs the experiment's own file up to its training, since only it knows its flags."""
    module, file, folder = (
        method.experiment.module,
        method.experiment.file,
        method.experiment.folder,
    )
    shown = shlex.join([method.experiment.name, *flags])

    def instead(config: Config[Any], command: Command | None) -> NoReturn:
        require(config.env == flags[-1], "It ignores --env. It must call jaxrl.run_experiment.")
        raise _Planned(use(config, command))

    try:
        with (
            instead_of_training(instead),
            _as_a_process(["", *flags], [str(folder)] if folder else []),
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


@contextmanager
def _as_a_process(arguments: list[str], folders: list[str]) -> Iterator[None]:
    """Gives the experiment's file the arguments, path and variables that its own process gets."""
    before, variables, alone = (sys.argv, sys.path), dict(os.environ), lone_environment()
    sys.argv, sys.path = arguments, [*folders, *sys.path]
    os.environ.clear()
    os.environ.update(alone)
    try:
        yield
    finally:
        sys.argv, sys.path = before
        os.environ.clear()
        os.environ.update(variables)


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
    config = ids.resolve(config)
    spec = find_spec(config, config.num_envs)
    needs = config.agent.build(spec).plan  # it refuses spaces that do not suit it
    require(not config.fresh, "With --fresh, every resume would start again. Choose another --dir.")
    program = method.experiment.command
    kind = kind_of([*program, *flags], config, spec, needs)

    scorer = [*method.experiment.python, "-m", "jaxrl", "evaluate", "--trust"]
    scorer += ["--device", config.device, *([] if config.cpu_kernel else ["--no-cpu-kernel"])]
    if episodes:
        scorer += ["--episodes", str(episodes)]
    if file := method.experiment.file:  # the scorer imports a fork's agent by its module's name
        path = filter(None, [str(file.parent), os.environ.get("PYTHONPATH")])
        scorer = ["env", f"PYTHONPATH={os.pathsep.join(path)}", *scorer]

    jobs, kept = [], {}
    for seed in seeds:
        run_dir, asked = root / method.name / ids.folder_name(config) / f"seed{seed}", config
        if (run_dir / CONFIG_FILE).exists() and latest_record(run_dir).step:
            asked = ids.resolve(command.as_it_began(run_dir).config) if command else config
            spaces = spec if asked == config else find_spec(asked, asked.num_envs)
            try:
                stored.continued(run_dir, replace(asked, seed=seed), spaces, {})
            except InputError as error:
                raise InputError(str(error).replace("--run-dir", "--dir")) from error
        kept["".join(stored.learning_changes(asked, config).values())] = run_dir
        own = [f"--seed={seed}", f"--experiment={method.name}", f"--run-dir={run_dir}"]
        train = [*program, *flags, *own]
        evaluate = [*scorer, str(run_dir.absolute() if str(run_dir)[0] == "-" else run_dir)]
        budget, name = Budget.of(config), ids.full_name(config.env, config.atari.ram)
        jobs.append(Job(run_dir, budget, train, evaluate, episodes, kind, len(program), name))
    for changes in filter(None, kept):
        notice = f"{kept[changes]} keeps the values with which it began:{changes}"
        require(
            len(kept) == 1, f"{notice}\nOther seeds would not. Give those values, or another --dir."
        )
        say(notice)
    return jobs
