"""Keeps threads that take turns on one core. It needs Linux, and does nothing elsewhere.

A rollout passes from XLA's thread to EnvPool's and back in every step. On two cores each pass
wakes an idle one, which can take longer than the step.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from jaxrl.process.machine import THREADS, thread_ids

_XLA_NAME = "tf_XLAEigen\n"
_LAST_CORE = 36  # the field of a thread's stat file, counted from the end of its name


class SharedCore:
    """One core for the thread that steps a pool, and for XLA's CPU thread if it has only one."""

    def __init__(self, stepping_thread: int | None) -> None:
        xla = [x for x in thread_ids() if _read(x, "comm") == _XLA_NAME]
        self._threads = [*xla, stepping_thread] if len(xla) == 1 and stepping_thread else []

    @contextmanager
    def held(self) -> Iterator[None]:
        """Pins both threads to the core where XLA last ran. Outside it, they may move."""
        with ExitStack() as release:
            with suppress(OSError, IndexError):  # no such threads, or a sandbox that forbids it
                core = int(_read(self._threads[0], "stat").rpartition(")")[2].split()[_LAST_CORE])
                for thread in self._threads:
                    mask = os.sched_getaffinity(thread)
                    os.sched_setaffinity(thread, {core})
                    release.callback(_restore, thread, mask)
            yield


def _restore(thread: int, mask: set[int]) -> None:
    with suppress(ProcessLookupError):
        os.sched_setaffinity(thread, mask)


def _read(thread: int, name: str) -> str:
    try:
        return (THREADS / str(thread) / name).read_text()
    except OSError:  # it has just ended
        return ""
