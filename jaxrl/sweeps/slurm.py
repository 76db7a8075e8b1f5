"""Runs a sweep's jobs as a SLURM array, whose tasks requeue themselves at the time limit."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from jaxrl.errors import InputError, RunError, require, require_extra
from jaxrl.process.console import say
from jaxrl.runs.checkpoints import latest_record
from jaxrl.sweeps.job_status import JobStatus, write_job_status
from jaxrl.sweeps.jobs import Job
from jaxrl.sweeps.local import run_here
from jaxrl.sweeps.packs import make_packs

WARNING_SECONDS = 60  # before the time limit; a save takes at most 30
_SET_BY_SWEEP = {"array", "signal", "output", "error", "nodes", "ntasks", "ntasks_per_node"}


def read_sbatch_options(words: Sequence[str]) -> dict[str, str | bool]:
    """Parses --sbatch's NAME=VALUE words into options for submitit. A bare NAME is a switch."""
    options: dict[str, str | bool] = {}
    for word in words:
        if not (match := re.fullmatch(r"([a-z][a-z_-]+)(?:=(.+))?", word)):
            raise InputError(f"--sbatch takes NAME=VALUE, such as time=4:00:00, not {word!r}.")
        name = match[1].replace("-", "_")  # as submitit spells them
        require(name not in _SET_BY_SWEEP, f"A sweep sets sbatch's --{match[1]} itself.")
        options[name] = match[2] or True
    return options


def submit(
    jobs: Sequence[Job],
    root: Path,
    at_once: int,
    pack_size: int,
    limit: int,
    options: dict[str, str | bool],
) -> str:
    """Submits the jobs as a SLURM array with `at_once` packs in each task, and returns its id."""
    require_extra("slurm", "submitit", "--slurm")
    import submitit

    require(shutil.which("sbatch"), "There is no sbatch here. Use a login node, or drop --slurm.")
    folder = root.absolute() / "slurm"
    require("%" not in str(folder), f"SLURM reads the % in {folder}. Choose another --dir.")
    executor = submitit.SlurmExecutor(folder, python=shlex.join([sys.executable, "-P"]))
    executor.update_parameters(
        job_name="jaxrl",
        time=None,  # the partition's own, and not submitit's five minutes
        ntasks_per_node=1,
        array_parallelism=limit,
        stderr_to_stdout=True,
        # SLURM signals the runs too, which submitit's SIGUSR2 would kill before they save.
        additional_parameters={"requeue": True, "signal": f"USR1@{WARNING_SECONDS}"} | options,
    )
    packs = make_packs(jobs, pack_size, at_once)
    groups = [[*chain(*packs[i : i + at_once])] for i in range(0, len(packs), at_once)]
    try:
        tasks = executor.map_array(partial(run_task, at_once=at_once, pack_size=pack_size), groups)
    except submitit.core.utils.FailedJobError as error:
        raise InputError("SLURM refused the array, as it says above. Change --sbatch.") from error
    for task, group in zip(tasks, groups, strict=True):
        for job in group:
            write_job_status(job.run_dir, JobStatus(task.job_id))
    return str(tasks[0].job_id).partition("_")[0]


def run_task(jobs: Sequence[Job], at_once: int = 1, pack_size: int = 1) -> None:
    """Runs one array task's jobs, and requeues the task if its time limit comes first.

    SLURM itself requeues a task that it preempts, or whose node fails.
    """
    before = _progress(jobs)
    outcome = run_here(jobs, at_once, pack_size)
    if outcome.signal == signal.SIGUSR1 and any(job.remaining() for job in jobs):
        if _progress(jobs) == before:
            stuck = "It got nowhere within SLURM's time limit. Raise --sbatch time."
            for job in filter(Job.remaining, jobs):
                write_job_status(job.run_dir, JobStatus(failure=stuck))
            raise RunError(stuck)
        say("The time limit is near. Requeueing.")
        subprocess.run(["scontrol", "requeue", _own_id()], check=True)
    elif outcome.failures:
        raise RunError("\n".join(outcome.failures))


def _own_id() -> str:
    """Returns this task's SLURM id. An array's last task's plain id would name the whole array."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    return os.environ["SLURM_JOB_ID"]


def _progress(jobs: Sequence[Job]) -> list[tuple[int, int]]:
    return [(latest_record(job.run_dir).step, len(job.remaining())) for job in jobs]
