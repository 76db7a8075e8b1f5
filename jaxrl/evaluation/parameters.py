"""The file of --env-params: a row of environment parameters for each episode."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.envs import ids
from jaxrl.envs.envpool import mujoco_models
from jaxrl.envs.envpool.registry import families
from jaxrl.envs.make import Interface, backend_of, interface_of, make_pool
from jaxrl.envs.task import Task
from jaxrl.errors import InputError, require
from jaxrl.process.console import say
from jaxrl.tables import Line, Row, read_rows, read_text
from jaxrl.user_code.values import read_value

_NOT_TEXT = "true", "false", "nan", "inf"
_WORDS = *_NOT_TEXT, "none", "null"  # values that look like names
_LIKE_A_NUMBER = re.compile(r"[\W\d_]*\d[\W\deE_]*")  # 5% or a date too
_NAME = re.compile(r"(reset\.|call\.)?[^\W\d_]\w*", re.I)


def read_parameters(path: Path) -> list[dict[str, Any]]:
    """Reads a row of parameters for each episode. An empty cell leaves its parameter as it is."""
    text = read_text(path)
    if path.suffix.lower() == ".json":
        try:
            rows = json.loads(text, object_pairs_hook=partial(_checked, str(path)))
        except json.JSONDecodeError as error:
            raise InputError(f"Cannot read the parameters in {path}: {error}") from error
    else:
        table = read_rows(path, text, _find_header, "parameters' names, such as gravity")
        rows = list(map(_read_row, table))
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


def _checked(place: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    require(len(set(names)) == len(names), f"{place} has a name twice in {', '.join(names)}.")
    for name, value in pairs:
        require(
            not isinstance(value, float) or np.isfinite(value),
            f"{place}: {name} is {value}. Write a finite number, or leave it out.",
        )
    return {name: value for name, value in pairs if value is not None}


def _find_header(lines: Sequence[Line]) -> int | None:
    """Finds the line of names. A title above it, or a row of words below, looks like one too."""

    def names(index: int) -> list[int]:
        """Returns the columns that a line fills, if it holds nothing but names."""
        cells = {column: x for column, x in enumerate(lines[index].cells) if x}
        are_names = all(_NAME.fullmatch(x) and x.lower() not in _WORDS for x in cells.values())
        return list(cells) if are_names else []

    first = next(filter(names, range(len(lines))), None)
    if first is None:
        return None
    *_, last = above = list(takewhile(names, range(first, len(lines))))
    values = lines[last + 1].cells if last + 1 < len(lines) else []
    # A word above a number or a truth value is no value of the same column.
    under_names = (x for column, x in enumerate(values) if column in names(last))
    if any(_LIKE_A_NUMBER.fullmatch(x) or x.lower() in _NOT_TEXT for x in under_names):
        return last
    return max(above, key=lambda index: (names(index)[-1], len(names(index))))


def _read_row(row: Row) -> dict[str, Any]:
    require(not row.cells[""], f"{row.place} has a value under no name. Add it to the header.")
    names = [name for name, cell in row.cells.items() if cell]
    return _checked(row.place, [(name, _read_cell(row, name)) for name in names])


def _read_cell(row: Row, name: str) -> Any:
    if number := row.as_plain_number(name):
        return int(number) if number.lstrip("+-").isdecimal() else float(number)
    cell = row.cells[name]
    # In round brackets, one number is an accountant's negative, and so is 12,5.
    is_list = cell[0] == "[" or (cell[0] == "(" and "," in cell and row.decimal_mark != ",")
    require(
        is_list or not _LIKE_A_NUMBER.fullmatch(cell),
        f"{row.place} has {cell!r} for {name}. Write a plain number, such as 9.81.",
    )
    return read_value(cell.lower() if cell.lower() in _NOT_TEXT else cell)


def _in_its_spelling(task: Task, rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns the rows under the environment's own names, in its letter case."""
    known = backend_of(task).parameter_names(task)
    spelling = {name.lower(): name for name in known} | {name: name for name in known}

    def spelled(name: str) -> str:
        kind, dot, rest = name.partition(".")
        return (
            kind.lower() + dot + rest
            if dot
            else spelling.get(name, spelling.get(name.lower(), name))
        )

    def is_header(cells: Iterable[Any]) -> bool:
        return any(isinstance(x, str) and spelled(x) in known for x in cells)

    # Above columns of words, only the environment's names tell a title from the header.
    start = next((i for i, row in enumerate(rows[:-1], 1) if is_header(row.values())), 0)
    if start and not any(map(is_header, rows)):
        header = rows[start - 1]
        rows = [{str(header.get(k, k)): x for k, x in row.items()} for row in rows[start:]]
    return [
        _checked(f"Row {number}", [(spelled(name), value) for name, value in row.items()])
        for number, row in enumerate(rows, 1)
    ]


def task_for(
    task: Task, rows: Sequence[Mapping[str, Any]], path: Path
) -> tuple[Task, list[dict[str, Any]]]:
    """Moves the task to a back end that takes these parameters, and tries each row on it.

    Returns that task, and the rows under the environment's own names.
    """
    family = families().get(task.env) if task.backend == "envpool" else None
    if task.backend == "envpool" and family != "mujoco.gym":
        require(
            ids.has_parameters_on_gymnasium(task.env),
            f"{task.env} takes no parameters. --env-params is for Gym's MuJoCo tasks, and for "
            "environments that Gymnasium has.",
        )
        say(f"EnvPool's {task.env} takes no parameters, so Gymnasium's plays instead.")
        # The policy has seen no mask, where only Gymnasium's has one.
        own, task = task, replace(task, backend="gymnasium", action_masks="off")
        require(
            interface_of(task).observations.space == interface_of(own).observations.space,
            f"Gymnasium's {task.env} has other observations.",
        )
    rows = _in_its_spelling(task, rows)
    interface = interface_of(task)
    for number, row in enumerate(rows, 1):
        try:
            if family == "mujoco.gym":
                mujoco_models.require_known(task.parameters | row)
            else:
                _try(task, interface, row)
        except Exception as error:  # an environment can raise anything at a bad value
            cause = error if isinstance(error, InputError) else f"{task.env} raised {error!r}."
            raise InputError(f"Row {number} of {path}: {cause}") from error
    return task, rows


def _try(task: Task, own: Interface, row: Mapping[str, Any]) -> None:
    with closing(make_pool(task, [0], parameters=row)) as pool:
        require(
            pool.observations.space == own.observations.space
            and pool.actions.native == own.actions.native,
            "It changes the observations or the actions that the policy was trained with.",
        )
        pool.reset()
        pool.step(pool.actions.idle[None])
