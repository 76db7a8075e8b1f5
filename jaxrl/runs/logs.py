"""episodes.csv and metrics.jsonl."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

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


class Logs:
    """Opening the logs drops what was written after `step`, the checkpoint that is resumed."""

    def __init__(self, run_dir: Path, step: int) -> None:
        episodes, metrics = run_dir / "episodes.csv", run_dir / "metrics.jsonl"
        _cut_back(episodes, EPISODES_HEADER, lambda line: int(line.split(",")[0]) <= step)
        _cut_back(metrics, "", lambda line: json.loads(line)["step"] <= step)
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

    def close(self) -> None:
        self._episodes.close()
        self._metrics.close()


def _cut_back(path: Path, header: str, keep: Callable[[str], bool]) -> None:
    try:
        text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
        # What follows the last newline is a row that a kill cut short.
        rows = text.split("\n")[bool(header) : -1]
        kept = "".join(f"{row}\n" for row in rows if row.strip() and keep(row))
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error
    write_atomically(path, (header + kept).encode())
