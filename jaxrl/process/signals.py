"""Ctrl-C, SIGTERM and SIGUSR1 ask the loop to save and stop between two updates."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1


class _Interrupted(BaseException):
    pass


class StopRequest:
    """Records whether a signal has asked the process to stop."""

    def __init__(self) -> None:
        self.signal = 0  # the first that was received
        self._interrupts = False

    def unless_asked(self, work: Callable[[], object]) -> None:
        """Runs `work` unless a stop was requested, and interrupts it at once if a signal comes.

        It is for long work that is not training.
        """
        with suppress(_Interrupted):
            try:
                self._interrupts = True
                if not self.signal:
                    work()
            finally:
                self._interrupts = False

    def receive(self, number: int, frame: object) -> None:
        """The signal handler: records the request. A second Ctrl-C does not wait for the save."""
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or number
        if self._interrupts:
            self._interrupts = False
            raise _Interrupted


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Installs the signal handlers for the block, and yields the request that they set.

    Outside the main thread it installs none.
    """
    request = StopRequest()
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {x: signal.signal(x, request.receive) for x in STOP_SIGNALS if in_main_thread}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
