"""Ends a command that is stuck after a signal, and shows where.

A simulator can hang while it holds Python's lock, and then no handler and no thread runs. So a
small child process keeps the time. It hears of signals through Python's wake-up pipe.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from jaxrl.process.signals import STOP_SIGNALS

SECONDS = 27.0  # schedulers allow 30

_WATCHER = """
import os, select, sys, time
from signal import *
parent, seconds = os.getppid(), float(sys.argv[1])
stops = {SIGINT, SIGTERM, SIGUSR1}

def command_ends_within(seconds):
    end = time.monotonic() + seconds
    while select.select([0], [], [], max(end - time.monotonic(), 0))[0]:
        if not os.read(0, 99):
            return True
    return os.getppid() != parent

while numbers := os.read(0, 99):
    if stops & set(numbers):
        if not command_ends_within(seconds):
            print(f"error: Stuck for {seconds:g} s after a signal, so it ends here:", flush=True)
            os.kill(parent, SIGUSR2)
            command_ends_within(2) or os.kill(parent, SIGKILL)
        break
"""


@contextmanager
def deadline_after_signals() -> Iterator[None]:
    """Kills the process if the block still runs `SECONDS` after Ctrl-C, SIGTERM or SIGUSR1."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # It inherits this mask, and so outlasts a signal that goes to the whole job.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        command = [sys.executable, "-I", "-S", "-c", _WATCHER, str(SECONDS)]
        watcher = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert watcher.stdin
    os.set_blocking(pipe := watcher.stdin.fileno(), False)
    faulthandler.register(signal.SIGUSR2, file=2, chain=True)  # prints the stacks, and then ends
    before = signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        faulthandler.unregister(signal.SIGUSR2)
        watcher.kill()  # a forked simulator may hold the pipe open
        watcher.communicate()
