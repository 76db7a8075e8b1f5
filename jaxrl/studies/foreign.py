"""Other libraries' results: a CSV file of scores, and Stable-Baselines3's monitor.csv."""

import itertools
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from jaxrl.envs import ids
from jaxrl.envs.task import Task
from jaxrl.errors import InputError, require
from jaxrl.studies.csv_files import read_rows, read_text
from jaxrl.studies.progress import Budget
from jaxrl.studies.results import SCORE_KIND, Episodes, Result, Unusable

MONITOR = "*monitor.csv"
ALIASES = {
    **dict.fromkeys(["algorithm", "agent"], "method"),
    **dict.fromkeys(["environment", "env_id", "task", "game"], "env"),
}


class _MonitorHeader(msgspec.Struct):
    t_start: float
    env_id: str | None = None


@cache
def canonical_env(typed: str) -> str:
    """As a run folder would name it, so that PongNoFrameskip-v4 meets Pong-v5."""
    try:
        task = ids.resolve(Task(env=typed))
    except InputError:
        return typed
    return task.env + ("-ram" if task.atari.ram else "")


def read_scores(path: Path) -> list[Result]:
    rows = read_rows(path, read_text(path), ["env", "seed", "score"], ALIASES)
    require(rows, f"{path} holds no scores. It needs a header, and a line for each run.")
    return [
        Result(
            source=row.place,
            method=row.text("method") if "method" in row.cells else path.stem,
            env=canonical_env(row.text("env")),
            seed=row.text("seed"),
            score=row.number("score"),
            budget=Budget(round(row.number("steps"))) if row.cells.get("steps") else None,
        )
        for row in rows
    ]


def read_monitors(path: Path, window: int) -> list[Result | Unusable]:
    """The files of one folder are the environments of one run."""
    root = path.parent if path.is_file() else path
    files = [path] if path.is_file() else sorted(path.rglob(MONITOR), key=lambda x: (x.parent, x))
    by_folder = itertools.groupby(files, lambda file: file.parent)
    return [_read_run(list(group), root.resolve().name, window) for _, group in by_folder]


def _read_run(files: list[Path], method: str, window: int) -> Result | Unusable:
    folder, headers, games = files[0].parent, [], []
    for file in files:
        first, _, rest = read_text(file).lstrip().partition("\n")
        try:
            headers.append(msgspec.json.decode(first.removeprefix("#"), type=_MonitorHeader))
        except msgspec.DecodeError as error:
            raise InputError(
                f'{file} must begin with a line like #{{"t_start": 0, "env_id": "CartPole-v1"}}, '
                "as Stable-Baselines3 writes it. Use the original file."
            ) from error
        for row in read_rows(file, f"\n{rest}", ["r", "l", "t"]):
            games.append((headers[-1].t_start + row.number("t"), row.number("l"), row.number("r")))
    named = {header.env_id for header in headers} - {None, "None"}
    require(len(named) < 2, f"{folder} holds several environments. Give each run its own folder.")
    if not games:
        return Unusable(f"{folder} holds no finished episode.")
    ends, lengths, returns = np.array(sorted(games, key=lambda game: game[0])).T
    episodes = Episodes(np.cumsum(lengths), ends - min(x.t_start for x in headers), returns)
    return Result(
        source=str(files[0] if len(files) == 1 else folder),
        method=method,
        env=canonical_env(next(iter(named), None) or folder.resolve().parent.name),
        seed=str(files[0] if len(files) == 1 else folder),  # the files do not tell it
        score=episodes.final_score(window),
        budget=Budget(int(episodes.steps[-1])),
        budget_is_exact=False,
        protocol={SCORE_KIND: "training"},
        episodes=episodes,
    )
