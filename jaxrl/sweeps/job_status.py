""".sweep.json: what a sweep records about each of its runs, even before the run starts."""

import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from jaxrl.errors import RunError
from jaxrl.runs.files import as_json, write_output
from jaxrl.runs.sharing import shareable

STATUS_FILE = ".sweep.json"  # hidden, since a run starts only in a folder that looks empty


@dataclass(frozen=True)
class JobStatus:
    """A run's SLURM job id, and whether it failed or was pruned."""

    slurm_job: str | None = None
    failure: str | None = None  # a process that crashes cannot note it itself
    pruned: bool = False  # a search gave it up


def read_job_status(run_dir: Path) -> JobStatus:
    """Reads a run's job status, which is empty if the file is missing or damaged."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((run_dir / STATUS_FILE).read_bytes(), type=JobStatus)
    return JobStatus()


def write_job_status(run_dir: Path, status: JobStatus) -> None:
    """Writes a run's job status, and creates the run folder if needed."""
    status = replace(status, failure=status.failure and shareable(status.failure, run_dir))
    write_output(run_dir / STATUS_FILE, as_json(status), replace=True)


def log_of(run_dir: Path) -> Path:
    """Returns the path of the file that takes a run's output, beside its folder."""
    return run_dir.with_name(f"{run_dir.name}.log")


def in_slurm_queue(run_dirs: list[Path]) -> dict[Path, str]:
    """Returns the SLURM job id of each run that is still pending or running there."""
    jobs = {run: job for run in run_dirs if (job := read_job_status(run).slurm_job)}
    if not (jobs and shutil.which("squeue")):
        return {}
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise RunError(f"Cannot tell which runs are queued: {answer.stderr.strip()}")
    queued = set(answer.stdout.split())
    return {run: job for run, job in jobs.items() if job in queued}
