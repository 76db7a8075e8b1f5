"""Other libraries' results: a CSV file of scores, and Stable-Baselines3's monitor.csv."""

import itertools
import re
from decimal import Context, Decimal
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from jaxrl.compare.results import SCORE_KIND, Episodes, Result, Unusable, loose
from jaxrl.envs import ids
from jaxrl.envs.task import Task
from jaxrl.errors import InputError, require
from jaxrl.evaluation.human_scores import game_named
from jaxrl.runs.folder import find_files
from jaxrl.runs.source_files import digest_of
from jaxrl.sweeps.progress import Budget
from jaxrl.tables import INFO, Row, read_columns, read_text

MONITOR = "*[Mm][Oo][Nn][Ii][Tt][Oo][Rr].[Cc][Ss][Vv]"
FRAME_SKIP = 4  # of Stable-Baselines3's AtariWrapper, under which its Monitor counts frames
ALIASES = dict.fromkeys(["environment", "env_id", "task", "game"], "env")
_NUMERIC = "seed", "score", "steps"
# Of the headings that a file has, the first names its methods.
_METHOD_HEADINGS = (
    *("method", "method_name", "algorithm", "algorithm_name", "algo", "algo_name", "alg"),
    *("agent", "agent_name", "model", "model_name", "experiment", "exp_name"),
)
_MONITOR_HEADER = re.compile(r"^.*?#\s*(\{.*\}).*", re.M)  # it may follow half a row


class _MonitorHeader(msgspec.Struct):
    t_start: float
    env_id: str | None = None


@cache
def canonical_env(typed: str) -> str:
    """Spells an id as a run folder would, so that PongNoFrameskip-v4 meets Pong-v5."""
    try:
        task = ids.resolve(Task(env=typed))
    except InputError:
        return game_named(typed) or typed
    return ids.full_name(task.env, task.atari.ram)


def read_scores(path: Path) -> list[Result]:
    """Reads a CSV file with one run's final score on each line."""
    rows = read_columns(path, read_text(path), ["env", "seed", "score"], _NUMERIC, ALIASES)
    require(rows, f"{path} holds no scores. It needs a header, and a line for each run.")
    method = next((name for name in _METHOD_HEADINGS if name in rows[0].cells), None)
    if not method:
        _require_one_method(path, rows)
    return [
        Result(
            source=row.place,
            method=row.text(method) if method else path.stem,
            env=canonical_env(row.text("env")),
            seed=_seed(row),
            score=row.number("score"),
            info={
                name.removeprefix(INFO): row.number(name)
                for name, cell in row.cells.items()
                if cell and name.startswith(INFO)
            },
            budget=Budget(row.count("steps")) if row.cells.get("steps") else None,
        )
        for row in rows
    ]


def _require_one_method(path: Path, rows: list[Row]) -> None:
    """Refuses a column of words that sorts the runs of an environment into groups."""

    def distinct(*columns: str) -> int:
        return len({tuple(row.cells[name] for name in columns) for row in rows})

    for name in sorted(rows[0].cells.keys() - {"", "env", *_NUMERIC}):
        is_words = all(re.search(r"[^\W\d_e]", row.cells[name], re.I) for row in rows)
        repeats = min(distinct(name), distinct("env", "seed")) < len(rows)  # a run's id does not
        require(
            not (is_words and repeats and distinct("env", name) > distinct("env")),
            f"{path} has no column named method, and its column {name} may tell methods apart. "
            "Rename it method, or drop it if all runs are of one method.",
        )


def _seed(row: Row) -> str:
    """1, 01 and 1.0 are one seed. Any other label is a seed too."""
    number = row.as_plain_number("seed")
    return (
        f"{Decimal(number).normalize(Context(prec=100)):f}" if number else loose(row.text("seed"))
    )


def read_monitors(path: Path, window: int) -> list[Result | Unusable]:
    """Reads Stable-Baselines3's monitor files. Those of one folder are one run's environments."""
    root = path.parent if path.is_file() else path
    files = [path] if path.is_file() else sorted(find_files(path, MONITOR), key=lambda x: x.parent)
    by_folder = itertools.groupby(files, lambda file: file.parent)
    return [_read_run(list(group), root.resolve().name, window) for _, group in by_folder]


def _read_monitor(file: Path) -> tuple[list[_MonitorHeader], np.ndarray]:
    """Reads the header of each job, and each game's time since the start, length and return."""
    text = read_text(file)
    try:
        # A spreadsheet that has saved the file has taken these lines for cells, and quoted them.
        fields = [
            dict(re.findall(r'"+(t_start|env_id)"+:\s*"*([^",;\t}]+)', line))
            for line in _MONITOR_HEADER.findall(text) or [""]
        ]
        headers = msgspec.convert(fields, list[_MonitorHeader], strict=False)
    except msgspec.ValidationError as error:
        raise InputError(
            f'{file} must begin with a line like #{{"t_start": 0, "env_id": "CartPole-v1"}}, '
            "as Stable-Baselines3 writes it. Use the original file."
        ) from error
    columns = "r", "l", "t"
    rows = read_columns(file, _MONITOR_HEADER.sub("", text), columns, numeric=columns)
    if rows and not (rows[-1].cells["t"] or text.endswith("\n")):  # a kill cut it short
        rows.pop()
    games = np.array([[row.number(name) for name in "tlr"] for row in rows]).reshape(-1, 3)
    # A job that restarts appends to the file, and its clock begins again.
    times = games[:, 0]
    times[1:] += np.cumsum(np.where(np.diff(times) < 0, times[:-1], 0))
    return headers, games


def _read_run(files: list[Path], method: str, window: int) -> Result | Unusable:
    folder, (jobs, logs) = files[0].parent, zip(*map(_read_monitor, files), strict=True)
    named = {header.env_id for headers in jobs for header in headers} - {None, "None", "null"}
    require(len(named) < 2, f"{folder} holds several environments. Give each run its own folder.")
    env = next(iter(named), None) or folder.resolve().parent.name
    starts = [headers[0].t_start for headers in jobs]
    games = np.concatenate(
        [log + np.array([x - min(starts), 0, 0]) for x, log in zip(starts, logs, strict=True)]
    )
    if not len(games):
        return Unusable(f"{folder} holds no finished episode.")
    seconds, lengths, returns = games[np.argsort(games[:, 0], kind="stable")].T
    # Only a Monitor on the game itself has its id. A VecMonitor lies above the frame skip.
    steps = np.cumsum(lengths) / (FRAME_SKIP if named and "noframeskip" in env.lower() else 1)
    source = files[0] if len(files) == 1 else folder
    episodes = Episodes(steps, seconds, returns)
    return Result(
        source=str(source),
        method=method,
        env=canonical_env(env),
        seed=f"{folder.resolve().name}-{digest_of(source.resolve())[:8]}",  # no file tells it
        score=episodes.final_score(window),
        budget=Budget(int(episodes.steps[-1])),
        budget_is_exact=False,
        protocol={SCORE_KIND: "training"},
        episodes=episodes,
    )
