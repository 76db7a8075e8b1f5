"""Writes files atomically, and reads JSON files that state their format's version."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from jaxrl.errors import InputError, require

T = TypeVar("T")

RESTORE_ADVICE = "Restore it from a copy, or train a new run."


def as_json(value: Any) -> bytes:
    """Encodes a value as indented JSON, with a final newline."""
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Writes a file so that readers see either the old content or all of the new."""
    with written_atomically(path, durable) as file:
        file.write(content)


@contextmanager
def written_atomically(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path` on success, and is removed on failure."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_output(path: Path, content: bytes, replace: bool = False) -> None:
    """Writes a file at a path that the user chose, and reports a failure as bad input.

    It creates the parent folders, and overwrites a file only with `replace`.
    """
    require(replace or not path.exists(), f"{path} exists. Remove it, or choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error}). Choose another place.") from error


def damaged(path: Path, cause: object, fix: str = RESTORE_ADVICE) -> InputError:
    """Returns the error to raise for a damaged file, with its cause and a fix."""
    return InputError(f"{path} is damaged ({cause}). {fix}")


@dataclass(frozen=True)
class _Versioned:
    format_version: int


def decode_versioned(text: str | bytes, shape: type[T], newest: int, owner: Path) -> T:
    """Decodes JSON as `shape`. Raises if its format version is above `newest`."""
    version = msgspec.json.decode(text, type=_Versioned).format_version
    require(
        version <= newest,
        f"{owner} has format {version}, and this jaxrl reads up to {newest}. Upgrade jaxrl.",
    )
    return msgspec.json.decode(text, type=shape)


def read_versioned(path: Path, shape: type[T], newest: int, fix: str = RESTORE_ADVICE) -> T:
    """Reads a JSON file as `shape`. Raises if it is of a later format, or with `fix` if damaged."""
    try:
        return decode_versioned(path.read_text("utf-8-sig"), shape, newest, path)
    except (msgspec.DecodeError, UnicodeError, OSError) as error:
        raise damaged(path, error, fix) from error
