"""Whether each run under a folder is waiting, running, stale, failed, pruned or done."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

from jaxrl.errors import InputError, require
from jaxrl.runs.checkpoints import latest_record
from jaxrl.runs.events import read_events
from jaxrl.runs.folder import CONFIG_FILE, STAGE, find_files
from jaxrl.runs.locks import LOCK_FILE, is_training
from jaxrl.sweeps.job_status import STATUS_FILE, in_slurm_queue, log_of, read_job_status
from jaxrl.sweeps.progress import Budget, evaluation_at, read_budget

State: TypeAlias = Literal["waiting", "running", "stale", "failed", "pruned", "done"]


@dataclass(frozen=True)
class RunStatus:
    """One row of `jaxrl status`: a run's state, progress and score."""

    run_dir: str
    state: State
    used: int = 0  # of the budget, at the latest checkpoint
    budget: Budget | None = None
    score: float | None = None
    note: str = ""


def find_planned_runs(path: Path) -> list[Path]:
    """The run folders at or under `path`, with those that a sweep has yet to start."""
    # A run killed as it starts has no log yet.
    marks = find_files(path, "episodes.csv", LOCK_FILE, STATUS_FILE)
    logged = {file.parent for file in marks if file.name != STATUS_FILE}
    started = {run for run in logged if (run / CONFIG_FILE).is_file() and run.name != STAGE}
    return sorted(started | {file.parent for file in marks if file.name == STATUS_FILE})


def statuses(paths: Sequence[Path]) -> list[RunStatus]:
    """Returns the status of every run at or under these paths."""
    runs = []
    for path in paths:
        runs += (found := find_planned_runs(path))
        require(found, f"There is no run in or under {path}. Name a folder that holds some.")
    queued = in_slurm_queue(runs)
    return [_status(run, queued.get(run)) for run in dict.fromkeys(runs)]


def _status(run_dir: Path, slurm_job: str | None) -> RunStatus:
    running = is_training(run_dir)  # before the rest, or a run that ends now looks stale
    record, budget = latest_record(run_dir), None
    if (run_dir / CONFIG_FILE).exists():
        try:
            budget = read_budget(run_dir)
        except InputError as error:
            return RunStatus(str(run_dir), "failed", note=str(error))
    evaluation = evaluation_at(run_dir, record.step)
    status = partial(
        RunStatus,
        str(run_dir),
        used=budget.used_by(record) if budget else 0,
        budget=budget,
        score=evaluation.mean_return if evaluation else None,
    )
    last, noted = next(reversed(read_events(run_dir)), None), read_job_status(run_dir)
    job = f"SLURM job {slurm_job}" if slurm_job else ""
    log = f" See {log_of(run_dir)}" if log_of(run_dir).exists() else ""

    if running:
        return status(state="running", note=job)
    if noted.pruned:
        return status(state="pruned")
    if budget and budget.is_spent(record) and (evaluation or not noted.failure):
        return status(state="done", note="" if evaluation else "not scored yet")
    if slurm_job and not noted.failure:
        return status(state="waiting", note=job)
    if last and last.kind == "failed":
        return status(state="failed", note=last.detail.partition("\n")[0] + log)
    if noted.failure:
        return status(state="failed", note=noted.failure + log)
    if not budget:
        return status(state="waiting", note="not started")
    stopped = last and last.kind == "stopped"
    return status(state="stale", note="stopped and saved" if stopped else "no process is on it")
