"""Packs: jobs that one process trains together, and another scores in turn."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from jaxrl.config import Config
from jaxrl.core import Plan, Spec
from jaxrl.errors import InputError
from jaxrl.runs.checkpoints import latest_record
from jaxrl.runs.folder import read_manifest
from jaxrl.sweeps.jobs import Job
from jaxrl.training.varied import obstacles_to_sharing, shared_settings

DEFAULT_SIZE = 32
LARGEST_OBSERVATION = 2048  # numbers. One run on larger ones keeps a machine busy by itself


def kind_of(command: Sequence[str], config: Config[Any], spec: Spec, plan: Plan) -> str | None:
    """A text that is equal for runs that can share a pack, or None if this one trains alone."""
    large = sum(space.size for space in jax.tree.leaves(spec.obs)) > LARGEST_OBSERVATION
    # Gymnasium's environments would still step one after another.
    if large or config.backend == "gymnasium" or obstacles_to_sharing(config):
        return None
    # An experiment may read flags of its own, and would take one run's value for all.
    others, of_agent = list[str](), False
    for word in command:
        of_agent = word.startswith("--agent.") if word.startswith("--") else of_agent
        others += [] if of_agent else [word]
    return repr((others, shared_settings(config), plan))


def make_packs(jobs: Sequence[Job], size: int, slots: int) -> list[list[Job]]:
    """Packs of up to `size` jobs of one kind at one step, and enough of them to fill `slots`."""
    groups: dict[object, list[Job]] = {}
    steps = _steps_to_resume([job.run_dir for job in jobs if job.kind and size > 1])
    for job in jobs:
        key = (job.kind, steps[job.run_dir]) if job.run_dir in steps else job.run_dir
        groups.setdefault(key, []).append(job)
    packs: list[list[Job]] = []
    for group in groups.values():
        count = max(math.ceil(len(group) / size), math.ceil(slots / len(groups)))
        packs += filter(None, (group[start::count] for start in range(count)))
    return packs


def _steps_to_resume(run_dirs: Sequence[Path]) -> dict[Path, int]:
    """Each run's latest step that all have with which it last trained."""
    groups: dict[object, list[Path]] = {}
    for run_dir in run_dirs:
        group = None
        with suppress(InputError):  # it has not begun
            group = read_manifest(run_dir).starts[-1].group
        groups.setdefault(group or run_dir, []).append(run_dir)
    steps = {key: min(latest_record(x).step for x in group) for key, group in groups.items()}
    return {run_dir: steps[key] for key, group in groups.items() for run_dir in group}


def joined_commands(pack: Sequence[Job]) -> dict[str, list[str]]:
    """The commands that a pack still needs. Each has the flags of the jobs that need it."""
    joined: dict[str, list[str]] = {"Training": [], "Scoring": []}
    for job in pack:
        for stage, command in job.remaining().items():
            if joined[stage]:
                start = job.first_flag if stage == "Training" else command.index("evaluate") + 1
                joined[stage] += ["--and", *command[start:]]
            else:
                joined[stage] += command
    return {stage: command for stage, command in joined.items() if command}
