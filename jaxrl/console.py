"""Progress on stderr: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from contextlib import suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

LINE_SECONDS = 10


def say(message: str) -> None:
    """Prints a line to stderr, and ignores a closed pipe."""
    # Ctrl-C also ends the reader of `train | tee log`, and the run still has to save.
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


class Display:
    """A run's progress display: a bar on a terminal, else a line every `LINE_SECONDS`."""

    def __init__(self, unit: str, done: int, total: int, shown: bool = True) -> None:
        self._unit, self._total, self._shown = unit, total, shown
        self._began, self._done_at_start = time.monotonic(), done
        self._line, self._next_line = "", 0.0
        self._bar = None
        if shown and sys.stderr.isatty():
            columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
            self._task = self._bar.add_task("compiling", total=total, completed=done)
            self._bar.start()

    def update(self, done: int, score: float | None, steps_per_second: float) -> None:
        """Shows the progress so far, the score, the speed and the estimated time left."""
        if not self._shown:
            return
        now, gained = time.monotonic(), done - self._done_at_start
        seconds = (now - self._began) * max(self._total - done, 0) / max(gained, 1)
        left = timedelta(seconds=round(min(seconds, 1e9))) if gained else "?"
        mean = "" if score is None else f"  score {score:.1f}"
        self._line = (
            f"{done:,}/{self._total:,} {self._unit}{mean}"
            f"  {steps_per_second:,.0f} steps/s  {left} left"
        )
        if self._bar:
            self._bar.update(self._task, completed=done, description=self._line)
        elif now >= self._next_line:
            say(self._line)
            self._line, self._next_line = "", now + LINE_SECONDS

    def close(self) -> None:
        """Stops the bar, or prints the latest line if it has not been shown."""
        if self._bar:
            self._bar.stop()
        elif self._line:
            say(self._line)
