"""The CPUs and memory that this job was given, which on a cluster are not all of the machine's."""

import ctypes
import gc
import math
import os
import resource
import time
from functools import cache
from pathlib import Path

THREADS = Path("/proc/self/task")
_RLIMITS = resource.RLIMIT_AS, resource.RLIMIT_DATA
_CGROUP, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_cpus() -> int:
    """The number of usable CPUs: the least of the affinity mask, SLURM's and a cgroup's limits."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    if (allocated := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        limits.append(int(allocated))
    for group in _groups("cpu"):
        quota = _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        limits += [math.ceil(quota[0] / quota[1])] if len(quota) == 2 else []
    return min(filter(None, limits), default=1)


def available_bytes() -> int:
    """The usable memory: the least of the machine's, `ulimit` and the job's cgroup limits."""
    files = "memory.max", "memory.limit_in_bytes"
    limits = [limit for group in _groups("memory") for limit in _numbers(group, *files)]
    limits += {resource.getrlimit(x)[0] for x in _RLIMITS} - {resource.RLIM_INFINITY}
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def thread_ids() -> set[int]:
    """The system's ids of this process's threads. There are none outside Linux."""
    return set(map(int, os.listdir(THREADS))) if THREADS.is_dir() else set()  # noqa: PTH208


def resident_bytes() -> int:
    """This process's resident memory, less what it has freed. It is 0 outside Linux."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps freed pages for reuse
        trim(0)
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * resource.getpagesize() if status.exists() else 0


@cache
def process_start() -> float:
    """When this process began, in the seconds of `time.time`. It is 0 outside Linux."""
    if not (status := Path("/proc/self/stat")).exists():
        return 0.0
    ticks = int(status.read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def cache_folder() -> Path:
    """Where compiled programs are kept between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl"


def _groups(controller: str) -> list[Path]:
    """The folders of this process's control group and those above it, in cgroup v2 or v1."""
    groups = [_CGROUP]
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            groups += [_CGROUP / controllers / folder for folder in (own, *own.parents)]
    return groups


def _numbers(group: Path, *files: str) -> list[int]:
    """Reads the numbers in a control group's files, skipping max and -1, which mean no limit."""
    texts = [(group / name).read_text() for name in files if os.access(group / name, os.R_OK)]
    return [int(word) for text in texts for word in text.split() if word.isdecimal()]
