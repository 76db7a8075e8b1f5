"""Ctrl-C, SIGTERM and SIGUSR1 ask the loop to save and stop between two updates."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1


class _Interrupted(BaseException):
    pass


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0  # the first that was received
        self._interrupts = False

    def unless_asked(self, work: Callable[[], object]) -> None:
        """For long work that is not training: a signal ends it at once."""
        with suppress(_Interrupted):
            try:
                self._interrupts = True
                if not self.signal:
                    work()
            finally:
                self._interrupts = False

    def receive(self, number: int, frame: object) -> None:
        """A second Ctrl-C does not wait for the save."""
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or number
        if self._interrupts:
            self._interrupts = False
            raise _Interrupted


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {x: signal.signal(x, request.receive) for x in _SIGNALS if in_main_thread}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
