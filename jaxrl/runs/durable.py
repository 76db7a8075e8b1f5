"""Checksums that detect damaged files, and flushes that make files survive a power cut."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from jaxrl.runs.files import as_json

CHECKSUMS = "checksums.json"
FLUSHES = 8  # at once


def checksum(path: Path) -> int:
    """Returns the CRC-32 of a file."""
    return zlib.crc32(path.read_bytes())


def verify(path: Path, expected: int) -> None:
    """Raises `ValueError` unless the file has the expected checksum."""
    if checksum(path) != expected:
        raise ValueError(f"{path.name} has changed since it was saved")


def write_checksums(folder: Path) -> None:
    """Writes checksums.json, with the checksum of every file under `folder`."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    sums = {path.relative_to(folder).as_posix(): checksum(path) for path in files}
    (folder / CHECKSUMS).write_bytes(as_json(sums))


def verify_checksums(folder: Path) -> None:
    """Raises if a file that the folder's checksums.json lists has changed or is missing.

    Orbax would miss a changed byte, and reports a missing file with pages of tracebacks.
    """
    sums = msgspec.json.decode((folder / CHECKSUMS).read_bytes(), type=dict[str, int])
    for name, expected in sums.items():
        if expected or (folder / name).exists():  # some ways of copying leave out empty files
            verify(folder / name, expected)


def flush_to_disk(*paths: Path) -> None:
    """Forces files, or folders' entries, to disk. Side by side, they share the disk's waits."""
    with ThreadPoolExecutor(FLUSHES) as threads:
        list(threads.map(_fsync, paths))


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
