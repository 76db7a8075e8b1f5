"""tune.json: a search's trials and their scores, from which it goes on after any stop."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from jaxrl.errors import require
from jaxrl.runs.files import as_json, read_versioned, write_output

FORMAT_VERSION = 1
SEARCH_FILE = "tune.json"


@dataclass
class Trial:
    """One setting of the searched flags."""

    values: dict[str, int | float | str]
    scores: list[list[float]] = field(default_factory=list)  # by rung and environment
    state: Literal["running", "pruned", "failed", "complete"] = "running"
    failure: str = ""


@dataclass
class Search:
    """The content of tune.json."""

    definition: dict[str, Any]  # what must stay the same when it goes on
    trials: list[Trial] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    @property
    def has_failed(self) -> bool:
        """Whether every trial has failed."""
        return all(trial.state == "failed" for trial in self.trials)

    def save(self, root: Path) -> None:
        """Writes the file."""
        write_output(root / SEARCH_FILE, as_json(self), replace=True)


def open_search(root: Path, definition: dict[str, Any]) -> Search:
    """The folder's search, or a new one. Raises if the folder's has another definition."""
    path, definition = root / SEARCH_FILE, msgspec.json.decode(as_json(definition))
    if not path.exists():
        return Search(definition)
    fix = "Restore it from a copy, or choose another --dir."
    search = read_versioned(path, Search, FORMAT_VERSION, fix)
    if search.has_failed:  # so that a corrected command may take its place
        shutil.rmtree(root / "trials", ignore_errors=True)
        return Search(definition)
    changes = [
        f"\n  {name}: {search.definition.get(name)} in the folder, {value} now"
        for name, value in definition.items()
        if search.definition.get(name) != value
    ]
    require(
        not changes,
        f"{root} holds another search:{''.join(changes)}\nGive those values, or another --dir.",
    )
    return search
