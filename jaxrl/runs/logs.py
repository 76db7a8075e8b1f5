"""A run's logs: episodes.csv, metrics.jsonl and evaluations.jsonl."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrl.runs.durable import flush_to_disk
from jaxrl.runs.files import damaged, written_atomically

EPISODES_HEADER = "step,env,return,length,seconds\n"
_COLUMNS = EPISODES_HEADER.strip().split(",")


class Episodes(NamedTuple):
    """Whole episodes with their raw scores, as an array for each column. On Atari, whole games."""

    step: np.ndarray  # of the run, when each ended
    env: np.ndarray
    score: np.ndarray
    length: np.ndarray
    info: dict[str, np.ndarray]  # the sums of the keys of --log-info


def has_rows(run_dir: Path) -> bool:
    """Whether any training was logged."""
    for name, headers in ("episodes.csv", 1), ("metrics.jsonl", 0):
        with suppress(FileNotFoundError, NotADirectoryError), (run_dir / name).open("rb") as log:
            if any(islice(log, headers, None)):
                return True
    return False


def read_episodes(run_dir: Path) -> np.ndarray:
    """Reads episodes.csv as a structured array, without a last line that is still being written."""
    path = run_dir / "episodes.csv"
    try:
        with path.open(encoding="utf-8-sig") as file:
            header = next(csv.reader([file.readline().strip("\n")]))
            if header[: len(_COLUMNS)] != _COLUMNS:
                raise ValueError(f"its first line is not {EPISODES_HEADER.strip()}")
            names = [
                *_COLUMNS,
                *takewhile(lambda x: x.startswith("info/"), header[len(_COLUMNS) :]),
            ]
            rows = csv.reader(line for line in file if line.endswith("\n"))
            records = (tuple(map(float, row[: len(names)])) for row in rows if any(row))
            return np.fromiter(records, [(name, float) for name in names])
    except (OSError, ValueError, csv.Error) as error:
        raise damaged(path, error) from error


class Logs:
    """Appends to a run's episode, metric and evaluation logs.

    Opening them drops what was written after `step`, the checkpoint that is resumed. No file stays
    open, as hundreds of runs may share a process.
    """

    def __init__(self, run_dir: Path, step: int, info_keys: Sequence[str] = ()) -> None:
        episodes, metrics = run_dir / "episodes.csv", run_dir / "metrics.jsonl"
        columns = [*_COLUMNS, *(f"info/{key}" for key in info_keys)]
        csv.writer(header := io.StringIO(), lineterminator="\n").writerow(columns)
        self.episodes_kept = _cut_back(
            episodes, header.getvalue(), lambda line: int(line.split(",")[0]), step
        )
        _cut_back(metrics, "", _step_in_json, step)
        self.run_dir, evaluations = run_dir, run_dir / "evaluations.jsonl"
        if evaluations.exists():  # step 0 is scored again by each start from there
            _cut_back(evaluations, "", _step_in_json, step or -1)

    def write_episodes(self, episodes: Episodes, seconds: float) -> None:
        """Appends a row for each episode."""
        row = f"%d,%d,%.10g,%d,{seconds:.2f}{',%.10g' * len(episodes.info)}\n"
        columns = *episodes[:-1], *episodes.info.values()
        rows = zip(*(x.tolist() for x in columns), strict=True)
        if text := "".join(map(row.__mod__, rows)):
            self._append("episodes.csv", text)

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Appends a line to metrics.jsonl."""
        self._append("metrics.jsonl", json.dumps({"step": step} | metrics) + "\n")

    def write_evaluation(self, step: int, scores: dict[str, float]) -> None:
        """Appends a line to evaluations.jsonl."""
        self._append("evaluations.jsonl", json.dumps({"step": step} | scores) + "\n")

    def flush_to_disk(self) -> None:
        """Forces episodes.csv and metrics.jsonl to disk."""
        flush_to_disk(self.run_dir / "episodes.csv", self.run_dir / "metrics.jsonl")

    def _append(self, name: str, text: str) -> None:
        with open(f"{self.run_dir}/{name}", "ab") as log:  # noqa: PTH123  # twice as quick
            log.write(text.encode())


def _step_in_json(line: str) -> int:
    return json.loads(line)["step"]


def _cut_back(path: Path, header: str, step_of: Callable[[str], int], last: int) -> int:
    """Drops the rows after step `last`, and returns the number that are left.

    Lines that cannot be read go too, if no row that is kept follows them.
    """
    count, unreadable = 0, None
    path.touch()
    with written_atomically(path) as out, path.open(encoding="utf-8-sig", errors="replace") as log:
        out.write(header.encode())
        for line in islice(log, bool(header), None):
            if not (line.strip() and line.endswith("\n")):  # or a kill cut it short
                continue
            try:
                if step_of(line) > last:
                    break
            except (ValueError, KeyError, TypeError) as error:
                unreadable = error
                continue
            if unreadable:
                raise damaged(path, unreadable)
            count += 1
            out.write(line.encode())
    return count
