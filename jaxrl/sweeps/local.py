"""Runs a sweep's jobs on this machine, several at once."""

import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TextIO

from jaxrl.errors import RunError
from jaxrl.process.console import say
from jaxrl.process.machine import available_cpus
from jaxrl.process.signals import StopRequest, stop_requests
from jaxrl.runs.code import edited_files
from jaxrl.runs.folder import CONFIG_FILE
from jaxrl.runs.locks import is_training, try_lock
from jaxrl.sweeps.job_status import log_of, read_job_status, write_job_status
from jaxrl.sweeps.jobs import Job, lone_environment
from jaxrl.sweeps.packs import joined_commands, make_packs

POLL_SECONDS = 0.05
GPU_FRACTION = 0.75  # what JAX takes for one process; the rest is for each one's CUDA context
_REFUSED = "Its flags were refused, so no more runs start."


@dataclass(frozen=True)
class SweepResult:
    """How a sweep's jobs ended: their failures, and the signal that stopped them."""

    failures: list[str]
    signal: int  # 0 if none stopped it


def run_here(jobs: Sequence[Job], at_once: int | None, pack_size: int = 1) -> SweepResult:
    """Runs jobs here in `at_once` processes; by default one, or one for each GPU.

    After a signal no job starts, and those in progress save.
    """
    gpus = visible_gpus()
    failures: list[str] = []
    if (at_once or 1) > 1 and _would_open_tpu(jobs[0]):
        say("A TPU serves one process, so the runs take turns. -- --device cpu runs them at once.")
        at_once = 1
    shares = share_machine(min(at_once or len(gpus) or 1, len(jobs)), available_cpus(), gpus)
    waiting = deque(make_packs(jobs, pack_size, len(shares)))

    def work(share: dict[str, str]) -> None:
        while not stop.signal:
            try:
                job, *others = pack = waiting.popleft()
            except IndexError:
                return
            if others:
                waiting.extendleft(reversed(_run_pack(pack, lone_environment() | share, stop)))
            elif failure := _run(job, lone_environment() | share, stop):
                failures.append(f"{job.run_dir}: {failure} See {log_of(job.run_dir)}")
                say(f"{job.run_dir}: failed")
                if failure.startswith(_REFUSED):  # as the rest would be, one after another
                    waiting.clear()

    with stop_requests() as stop, ThreadPoolExecutor(len(shares)) as pool:
        list(pool.map(work, shares))
    return SweepResult(failures, stop.signal)


def _would_open_tpu(job: Job) -> bool:
    on_cpu = re.search("--device[ =]cpu", " ".join(job.train))
    return bool(find_spec("libtpu")) and os.environ.get("JAX_PLATFORMS") != "cpu" and not on_cpu


def visible_gpus() -> list[str]:
    """Lists the GPUs that CUDA_VISIBLE_DEVICES names, or else those that nvidia-smi finds."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        answer = subprocess.run(command, capture_output=True, text=True)
        listed = "" if answer.returncode else answer.stdout
    return [gpu for gpu in (listed or "").replace(",", " ").split() if gpu != "-1"]


def share_machine(count: int, cpus: int, gpus: Sequence[str]) -> list[dict[str, str]]:
    """Divides CPUs and GPUs among `count` runs, and returns each one's environment variables."""
    # `available_cpus` obeys this anywhere, and unlike an affinity mask it ties no run to a core.
    shares = [{"SLURM_CPUS_PER_TASK": str(max(cpus // count, 1))} for _ in range(count)]
    user_set = {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & set(os.environ)
    for slot, share in enumerate(shares if gpus else []):
        # Equal numbers, so that a batch that divides over one run's devices does over all.
        each = max(len(gpus) // count, 1)
        first = slot * each % len(gpus)
        share["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first : first + each])
        if count > len(gpus) and not user_set:
            fraction = GPU_FRACTION / math.ceil(count / len(gpus))
            share["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{fraction:.3g}"
    return shares


def _run(job: Job, environment: dict[str, str], stop: StopRequest) -> str | None:
    """Runs a job's remaining commands, and returns the cause of any failure."""
    with ExitStack() as stack:
        if not (log := _claim(job, stack)):
            say(f"{job.run_dir}: another process is on it")
            return None
        if not (failed := _run_stages([job], environment, log, stop)):
            return None
        failure = _describe_failure(job, *failed)
        write_job_status(job.run_dir, replace(read_job_status(job.run_dir), failure=failure))
        return failure


def _run_pack(pack: list[Job], environment: dict[str, str], stop: StopRequest) -> list[list[Job]]:
    """Runs a pack's commands. If that fails, returns smaller packs, which find the run at fault."""
    alone, first = [[job] for job in pack], pack[0].run_dir
    with ExitStack() as stack:
        logs = [log for job in pack if (log := _claim(job, stack))]
        if len(logs) < len(pack):
            return alone
        for other in logs[1:]:
            print(f"Packed with {first}. See {log_of(first)}", file=other, flush=True)
        if not (failed := _run_stages(pack, environment, logs[0], stop)):
            return []
    if stop.signal:
        say(f"{first} and its pack could not save. See {log_of(first)}")
        return []
    stage, status = failed  # 2 is a refusal, which smaller packs would mostly get too
    return alone if status == 2 or stage == "Scoring" else [pack[::2], pack[1::2]]


def _run_stages(
    pack: list[Job], environment: dict[str, str], log: TextIO, stop: StopRequest
) -> tuple[str, int] | None:
    """Trains and scores the jobs, and returns the stage and exit status of any failure."""
    others = f" and {len(pack) - 1} more" if len(pack) > 1 else ""
    for stage, command in joined_commands(pack).items():
        if edited_files(pack[0].files):
            return None
        say(f"{pack[0].run_dir}{others}: {stage.lower()}")
        print(f"$ {shlex.join(command)}", file=log, flush=True)
        status = _call(command, environment, log, stop)
        if stop.signal and status != 1:  # 1 is a save that failed
            return None
        if status:
            return stage, status
    return None


def _claim(job: Job, stack: ExitStack) -> TextIO | None:
    """Opens and locks a run's log until `stack` closes. None if another process has the run.

    The log's lock covers a run that is starting or being scored, when its folder is not locked.
    """
    try:
        log = stack.enter_context(log_of(job.run_dir).open("a"))
        return log if try_lock(log) and not is_training(job.run_dir) else None
    except OSError as error:
        raise RunError(f"Cannot write the log of {job.run_dir}: {error}") from error


def _describe_failure(job: Job, stage: str, status: int) -> str:
    if status == 2 and not (job.run_dir / CONFIG_FILE).exists():
        said = log_of(job.run_dir).read_text(errors="replace").splitlines()[-1]
        return f"{_REFUSED} {said.removeprefix('error: ')}"
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"{stage} failed ({cause})."


def _call(command: list[str], environment: dict[str, str], log: TextIO, stop: StopRequest) -> int:
    child = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
    )
    while child.poll() is None and not stop.signal:
        time.sleep(POLL_SECONDS)
    child.terminate()  # if it is still alive, it saves
    return child.wait()
