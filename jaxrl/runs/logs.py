"""episodes.csv, metrics.jsonl and evaluations.jsonl."""

import csv
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrl.runs.folder import damaged, write_atomically

EPISODES_HEADER = "step,env,return,length,seconds\n"


class Episode(NamedTuple):
    """A whole game, with its raw score."""

    step: int  # of the run, when the game ended
    env: int
    score: float
    length: int


def has_rows(run_dir: Path) -> bool:
    """Whether any training was logged."""
    sizes = {"episodes.csv": len(EPISODES_HEADER), "metrics.jsonl": 0}
    return any(
        (run_dir / name).exists() and (run_dir / name).stat().st_size > empty
        for name, empty in sizes.items()
    )


def read_episodes(run_dir: Path) -> np.ndarray:
    """A record for each row. A last line that is still being written is left out."""
    path, columns = run_dir / "episodes.csv", EPISODES_HEADER.strip().split(",")
    try:
        header, *rows = path.read_text(encoding="utf-8-sig").split("\n")[:-1]
        if header.replace('"', "").split(",") != columns:
            raise ValueError(f"its first line is not {EPISODES_HEADER.strip()}")
        records = [tuple(map(float, row)) for row in csv.reader(rows) if any(row)]
        return np.array(records, [(name, float) for name in columns])
    except (OSError, ValueError, csv.Error) as error:
        raise damaged(path, error) from error


class Logs:
    """Opening the logs drops what was written after `step`, the checkpoint that is resumed."""

    def __init__(self, run_dir: Path, step: int) -> None:
        episodes, metrics = run_dir / "episodes.csv", run_dir / "metrics.jsonl"
        self.episodes_kept = _cut_back(
            episodes, EPISODES_HEADER, lambda line: int(line.split(",")[0]) <= step
        )
        _cut_back(metrics, "", lambda line: json.loads(line)["step"] <= step)
        self._evaluations = run_dir / "evaluations.jsonl"
        if self._evaluations.exists():  # step 0 is scored again by each start from there
            _cut_back(self._evaluations, "", lambda line: json.loads(line)["step"] <= step > 0)
        self._episodes, self._metrics = episodes.open("a"), metrics.open("a")

    def write_episodes(self, episodes: Iterable[Episode], seconds: float) -> None:
        self._episodes.writelines(
            f"{step},{env},{score:.10g},{length},{seconds:.2f}\n"
            for step, env, score, length in episodes
        )
        self._episodes.flush()

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._metrics.write(json.dumps({"step": step} | metrics) + "\n")
        self._metrics.flush()

    def write_evaluation(self, step: int, scores: dict[str, float]) -> None:
        with self._evaluations.open("a") as file:
            file.write(json.dumps({"step": step} | scores) + "\n")

    def flush_to_disk(self) -> None:
        for log in self._episodes, self._metrics:
            os.fsync(log.fileno())

    def close(self) -> None:
        self._episodes.close()
        self._metrics.close()


def _cut_back(path: Path, header: str, keep: Callable[[str], bool]) -> int:
    """Returns the number of rows that are left."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
        # What follows the last newline is a row that a kill cut short.
        rows = text.split("\n")[bool(header) : -1]
        kept = "".join(f"{row}\n" for row in rows if row.strip() and keep(row))
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error
    write_atomically(path, (header + kept).encode())
    return kept.count("\n")
