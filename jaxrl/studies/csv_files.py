"""A user's CSV file as rows of named cells, each of which knows its line."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxrl.errors import InputError, require

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?", re.I)


@dataclass(frozen=True)
class Row:
    place: str
    cells: dict[str, str]

    def text(self, column: str) -> str:
        require(self.cells[column], f"{self.place} has no {column}. Fill it in, or drop the line.")
        return self.cells[column]

    def number(self, column: str) -> float:
        cell = self.text(column).replace("\N{MINUS SIGN}", "-")
        require(
            _NUMBER.fullmatch(cell),
            f"{self.place} has {cell!r} for {column}. Write a plain number, such as -1234.5.",
        )
        return float(cell)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def read_rows(
    path: Path, text: str, needed: Sequence[str], aliases: Mapping[str, str] | None = None
) -> list[Row]:
    """Empty lines are left out, and so are lines above the header that begin with #."""
    reader = csv.reader(io.StringIO(text), skipinitialspace=True, strict=True)
    header: list[str] = []
    rows = []
    try:
        for line in reader:
            cells, place = [cell.strip() for cell in line], f"Line {reader.line_num} of {path}"
            if not any(cells) or (not header and cells[0].startswith("#")):
                continue
            if not header:
                header = [(aliases or {}).get(cell.lower(), cell.lower()) for cell in cells]
                _check_header(place, header, needed)
                continue
            names = header + [""] * (len(cells) - len(header))
            cells += [""] * (len(header) - len(cells))
            require(
                not any(cells[len(header) :]),
                f"{place} has more cells than the header. Write decimals with a point, and put "
                "quotes around a name that holds a comma.",
            )
            rows.append(Row(place, dict(zip(names, cells, strict=True))))
    except csv.Error as error:
        raise InputError(f"Cannot read line {reader.line_num} of {path}: {error}") from error
    return rows


def _check_header(place: str, header: list[str], needed: Sequence[str]) -> None:
    require(
        set(needed) <= set(header),
        f"{place} must be a header with the columns {','.join(needed)}, with commas between "
        f"them, not semicolons or tabs. It has {','.join(header)[:200]!r}.",
    )
    for name in filter(None, header):
        require(header.count(name) == 1, f"{place} has two columns for {name}. Drop one.")
