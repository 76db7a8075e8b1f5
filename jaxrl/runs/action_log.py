"""actions/<origin>.bin: the log of all actions, which is replayed to restore the environments."""

import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

MAX_BYTES = 2_000_000_000
_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class Mark:
    """A checkpoint's position in an action log: which log, how many bytes, and their checksum."""

    origin: int  # the step whose seeds opened the pools
    size: int = 0
    checksum: int = 0


class ActionLog:
    """An append-only file of every action taken since the environments were created."""

    def __init__(self, run_dir: Path, mark: Mark) -> None:
        """Opens the log at `mark`, and drops what was written after it."""
        path = _path(run_dir, mark.origin)
        path.parent.mkdir(exist_ok=True)
        self._mark, self._file = mark, path.open("ab")
        self._file.truncate(mark.size)

    def add(self, actions: np.ndarray) -> None:
        """Appends actions, unless the log has outgrown `MAX_BYTES`."""
        if self._mark.size <= MAX_BYTES:
            content, mark = actions.tobytes(), self._mark
            self._file.write(content)
            checksum = zlib.crc32(content, mark.checksum)
            self._mark = replace(mark, size=mark.size + len(content), checksum=checksum)

    def mark(self) -> Mark | None:
        """Flushes the log to disk and returns its position, or None once it is over its limit."""
        self._file.flush()
        os.fsync(self._file.fileno())
        return self._mark if self._mark.size <= MAX_BYTES else None

    def close(self) -> None:
        """Closes the file."""
        self._file.close()


def is_intact(run_dir: Path, mark: Mark) -> bool:
    """Whether the log can be read up to `mark`, and matches its checksum."""
    checksum = 0
    try:
        for chunk in _chunks(run_dir, mark, _CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    except OSError:
        return False
    return checksum == mark.checksum


def read_rollouts(run_dir: Path, mark: Mark, rollout: np.dtype) -> Iterator[np.ndarray]:
    """Yields the logged actions up to `mark`, one rollout at a time.

    `rollout` is the dtype of one rollout's actions, with their shape.
    """
    return (np.frombuffer(x, rollout)[0] for x in _chunks(run_dir, mark, rollout.itemsize))


def prune(run_dir: Path, marks: Iterable[Mark | None]) -> None:
    """Deletes the logs that none of these marks refers to."""
    needed = {_path(run_dir, mark.origin) for mark in marks if mark}
    for path in set(run_dir.glob("actions/*.bin")) - needed:
        path.unlink()


def _chunks(run_dir: Path, mark: Mark, size: int) -> Iterator[bytes]:
    with _path(run_dir, mark.origin).open("rb") as file:
        for start in range(0, mark.size, size):
            yield file.read(min(size, mark.size - start))


def _path(run_dir: Path, origin: int) -> Path:
    return run_dir / "actions" / f"{origin}.bin"
