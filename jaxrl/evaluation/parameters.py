"""The file of --env-params: a row of environment parameters for each episode."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from jaxrl.envs import mujoco_models
from jaxrl.envs.make import make_pool, raw_spaces
from jaxrl.envs.registry import families
from jaxrl.envs.task import Task, read_value
from jaxrl.errors import InputError, require
from jaxrl.training.display import say

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.I)
_LIKE_A_NUMBER = re.compile(r"[\W\d_]*\d[\W\d_]*")  # 9,81 or 1 000 or 5% or a date
_NAME = re.compile(r"(reset\.|call\.)?[A-Za-z]\w*")


def read_parameters(path: Path) -> list[dict[str, Any]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        is_json = path.suffix.lower() == ".json"
        rows = json.loads(text, object_pairs_hook=_row) if is_json else _read_csv(text)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as JSON.") from error
    except (OSError, json.JSONDecodeError, csv.Error, InputError) as error:
        raise InputError(f"Cannot read the parameters in {path}: {error}") from error
    require(
        isinstance(rows, list) and all(isinstance(row, dict) for row in rows) and any(rows),
        f"{path} holds no parameters. It needs a header and a row for each episode, or in a .json "
        'file a list such as [{"gravity": 5}, {"gravity": 15}].',
    )
    numeric = {
        name for row in rows for name, value in row.items() if isinstance(value, int | float)
    }
    for number, row in enumerate(rows, 1):
        for name in numeric & set(row):
            require(
                not isinstance(row[name], str),
                f"Row {number} of {path} has {row[name]!r} for {name}, where others have a number.",
            )
    return list(rows)


def _row(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    require(len(set(names)) == len(names), f"A name appears twice in {', '.join(names)}.")
    for name, value in pairs:
        require(not isinstance(value, float) or np.isfinite(value), f"{name} is {value}.")
    return {name: value for name, value in pairs if value is not None}


def _read_csv(text: str) -> list[dict[str, Any]]:
    """An empty cell leaves its parameter as it is, and an empty row is no row."""
    reader = csv.reader(io.StringIO(text), skipinitialspace=True, strict=True)
    lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    lines = [line for line in lines if any(line[1])]
    if not lines:
        return []
    (_, header), *body = lines
    for name in filter(None, header):
        require(
            _NAME.fullmatch(name),
            f"{name!r} is not a parameter's name. The first row must hold the names, with commas "
            "between them, not semicolons or tabs.",
        )
    rows = []
    for line, cells in body:
        names = header + [""] * (len(cells) - len(header))
        filled = [(name, cell) for name, cell in zip(names, cells, strict=False) if cell]
        require(
            all(name for name, _ in filled),
            f"Line {line} has a value under no name. Write decimals with a point, as in 9.81.",
        )
        rows.append(_row([(name, _read_cell(cell, line)) for name, cell in filled]))
    return rows


def _read_cell(cell: str, line: int) -> Any:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(cell):
        return int(cell) if cell.lstrip("+-").isdecimal() else float(cell)
    value = read_value(cell.lower() if cell.lower() in ("true", "false") else cell)
    require(
        not (isinstance(value, str) and _LIKE_A_NUMBER.fullmatch(value)),
        f"Line {line} has {cell!r}. Write a plain number with a decimal point, as in 9.81.",
    )
    return value


def task_for(task: Task, rows: Sequence[Mapping[str, Any]], path: Path) -> Task:
    """The task on a back end that takes these parameters, once each row has been tried."""
    family = families().get(task.env) if task.backend == "envpool" else None
    if task.backend == "envpool" and family != "mujoco.gym":
        require(
            family in ("classic_control", "box2d", "toy_text") and task.env in gymnasium.registry,
            f"{task.env} takes no parameters. --env-params is for Gym's MuJoCo tasks, and for "
            "environments that Gymnasium has.",
        )
        say(f"EnvPool's {task.env} takes no parameters, so Gymnasium's plays instead.")
        own, task = task, replace(task, backend="gymnasium")
        require(
            raw_spaces(task) == raw_spaces(own), f"Gymnasium's {task.env} has other observations."
        )
    for number, row in enumerate(rows, 1):
        try:
            if family == "mujoco.gym":
                mujoco_models.require_known(row)
            else:
                _try(task, row)
        except Exception as error:  # an environment can raise anything at a bad value
            cause = error if isinstance(error, InputError) else f"{task.env} raised {error!r}."
            raise InputError(f"Row {number} of {path}: {cause}") from error
    return task


def _try(task: Task, row: Mapping[str, Any]) -> None:
    with (
        closing(make_pool(task, [0])) as own,
        closing(make_pool(task, [0], parameters=row)) as pool,
    ):
        require(
            pool.observations.space == own.observations.space
            and pool.actions.native == own.actions.native,
            "It changes the observations or the actions that the policy was trained with.",
        )
        pool.reset()
        pool.step(pool.actions.idle[None])
