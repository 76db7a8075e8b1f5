"""The CPUs and memory that this job was given, which on a cluster are not all of the machine's."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def available_cpus() -> int:
    """The least of the affinity mask, SLURM's allocation and a container's quota."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    if (allocated := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        limits.append(int(allocated))
    if len(quota := _numbers("cpu.max")) == 2:
        limits.append(math.ceil(quota[0] / quota[1]))
    return min(filter(None, limits), default=1)


def available_bytes() -> int:
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_numbers("memory.max")])


def cache_folder() -> Path:
    """Where compiled programs are kept between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl"


def _numbers(control: str) -> list[int]:
    """Of a control group's file, where the word max stands for no limit."""
    path = _CGROUP / control
    return [int(x) for x in path.read_text().split() if x.isdecimal()] if path.exists() else []
