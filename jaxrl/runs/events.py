"""events.jsonl: how each process that trained in a run folder began and ended."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec

from jaxrl.runs.sharing import shareable

EVENTS_FILE = "events.jsonl"

EventKind: TypeAlias = Literal[
    "started",
    "resumed exactly",
    "resumed after an edit",
    "resumed afresh",
    "fell back",
    "stopped",
    "failed",
    "done",
]


@dataclass(frozen=True)
class Event:
    """One line of events.jsonl: a start, a resume or an end of training, at a step."""

    kind: EventKind
    step: int
    detail: str = ""
    time: datetime = field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))


def add_event(run_dir: Path, event: Event) -> None:
    """Appends an event to the run's events.jsonl."""
    detail = re.sub(rf"(?<!\S){re.escape(str(run_dir))}(?![\w-])", ".", event.detail)
    event = replace(event, detail=shareable(detail, run_dir))
    with (run_dir / EVENTS_FILE).open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read() not in (b"", b"\n"):  # a full disk cut the last line short
            file.write(b"\n")
        file.write(msgspec.json.encode(event) + b"\n")


def read_events(run_dir: Path) -> list[Event]:
    """Reads a run's events, oldest first.

    A process that was killed leaves no ending. A line that a full disk cut short is skipped.
    """
    path, events = run_dir / EVENTS_FILE, []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(msgspec.DecodeError):
            events.append(msgspec.json.decode(line, type=Event))
    return events
