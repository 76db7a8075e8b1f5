"""actions/<origin>.bin: the log of all actions, which is replayed to restore the environments."""

import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxrl.runs.contents import named_files
from jaxrl.runs.deleter import delete
from jaxrl.runs.durable import flush_to_disk

MAX_BYTES = 2_000_000_000
_CHUNK_BYTES = 1 << 22
_HELD_BYTES = 1 << 18


@dataclass(frozen=True)
class Mark:
    """A checkpoint's position in an action log: which log, how many bytes, and their checksum."""

    origin: int  # the step whose seeds opened the pools
    size: int = 0
    checksum: int = 0


class ActionLog:
    """An append-only file of every action taken since the environments were created.

    It is open only while it is written, as hundreds of runs may share a process.
    """

    def __init__(self, run_dir: Path, mark: Mark) -> None:
        """Opens the log at `mark`, and drops what was written after it."""
        self.run_dir, self._mark, self._held = run_dir, mark, bytearray()
        os.truncate(self._write(), mark.size)

    def add(self, actions: np.ndarray) -> None:
        """Appends actions, unless the log has outgrown `MAX_BYTES`."""
        if self._mark.size <= MAX_BYTES:
            content, mark = actions.tobytes(), self._mark
            self._held += content
            checksum = zlib.crc32(content, mark.checksum)
            self._mark = replace(mark, size=mark.size + len(content), checksum=checksum)
            if len(self._held) > _HELD_BYTES:
                self._write()

    def mark(self) -> Mark | None:
        """Flushes the log to disk and returns its position, or None once it is over its limit."""
        if self._mark.size > MAX_BYTES:
            return None
        flush_to_disk(self._write())
        return self._mark

    def _write(self) -> Path:
        (path := _path(self.run_dir, self._mark.origin)).parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(self._held)
        self._held.clear()
        return path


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
    delete(set(named_files(run_dir, "actions")) - needed, run_dir)


def _chunks(run_dir: Path, mark: Mark, size: int) -> Iterator[bytes]:
    with _path(run_dir, mark.origin).open("rb") as file:
        for start in range(0, mark.size, size):
            yield file.read(min(size, mark.size - start))


def _path(run_dir: Path, origin: int) -> Path:
    return run_dir / "actions" / f"{origin}.bin"
