"""File locks, which keep two processes from one run, one log or one search.

The system frees a lock when its process dies. Asking whether one is held needs no right to write.
"""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from jaxrl.errors import InputError, require

LOCK_FILE = ".lock"


@contextmanager
def sole_use(
    folder: Path, flag: str, check: Callable[[Path], None] = lambda _: None
) -> Iterator[None]:
    """Creates the folder that `flag` names, and locks it. `check` may refuse it before that."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            check(folder)
            require(
                try_lock(stack.enter_context((folder / LOCK_FILE).open("ab"))),
                f"Another process is using {folder}. Stop it, or choose another {flag}.",
            )
        except OSError as error:
            raise InputError(f"Cannot use {folder} ({error}). Choose another {flag}.") from error
        yield


def try_lock(file: IO[Any]) -> bool:
    """Locks a file until it is closed, if it is free. NFS needs it to be open for writing."""
    if _flock(file, fcntl.LOCK_EX):
        return True
    time.sleep(0.2)  # `is_locked` holds the lock for a moment
    return _flock(file, fcntl.LOCK_EX)


def is_training(run_dir: Path) -> bool:
    """Whether a process holds the run folder's lock."""
    return is_locked(run_dir / LOCK_FILE)


def is_locked(path: Path) -> bool:
    """Whether a process holds this file's lock."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        return not _flock(file, fcntl.LOCK_SH)


def _flock(file: IO[Any], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
