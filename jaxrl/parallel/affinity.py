"""Keeps threads that take turns on one core. It needs Linux, and does nothing elsewhere.

A rollout passes from XLA's thread to the simulator's and back in every step. On two cores each pass
wakes an idle one, which can take longer than the step.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from jaxrl.process.machine import THREADS, thread_ids

_XLA_NAME = "tf_XLAEigen\n"
_LAST_CORE = 36  # the field of a thread's stat file, counted from the end of its name


class SharedCore:
    """One core for the threads that step a pool, and for XLA's CPU thread if it has only one."""

    def __init__(self, *stepping: int | None) -> None:
        xla = [x for x in thread_ids() if _read(x, "comm") == _XLA_NAME]
        self._threads = [*filter(None, stepping), *xla] if len(xla) == 1 and all(stepping) else []

    @contextmanager
    def held(self, is_wanted: bool = True) -> Iterator[None]:
        """Pins the threads to one core. Afterwards they may move, as may any that they started."""
        with ExitStack() as release:
            with suppress(OSError):  # a sandbox may forbid it
                if is_wanted and self._threads:
                    self._pin(release)
            yield

    def _pin(self, release: ExitStack) -> None:
        # The core that the system last chose for one of them.
        own = threading.get_native_id()
        leader = own if own in self._threads else self._threads[-1]
        core = int((THREADS / f"{leader}/stat").read_text().rpartition(")")[2].split()[_LAST_CORE])
        if leader == own:  # it runs the user's code
            release.callback(_free_offspring, own, _offspring(own), {core}, os.sched_getaffinity(0))
        for thread in self._threads:
            mask = os.sched_getaffinity(thread)
            os.sched_setaffinity(thread, {core})
            release.callback(_restore, thread, mask)


def _offspring(thread: int) -> set[int]:
    """This process's threads, and the processes that one of them has started."""
    return thread_ids() | set(map(int, _read(thread, "children").split()))


def _free_offspring(thread: int, earlier: set[int], inherited: set[int], mask: set[int]) -> None:
    for new in _offspring(thread) - earlier:
        with suppress(OSError):  # it has ended
            if os.sched_getaffinity(new) == inherited:
                os.sched_setaffinity(new, mask)


def _restore(thread: int, mask: set[int]) -> None:
    with suppress(ProcessLookupError):
        os.sched_setaffinity(thread, mask)


def _read(thread: int, name: str) -> str:
    try:
        return (THREADS / str(thread) / name).read_text()
    except OSError:  # it has just ended
        return ""
