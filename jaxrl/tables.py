"""CSV files: reads them as spreadsheets, pandas and NumPy save them, and writes them.

The separator is the one that yields the header. The sniffers of `csv` and CleverCSV judge by the
shape of all lines instead, and so miss it under a title, or split one column at its decimal comma.
"""

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

from jaxrl.errors import InputError, require

SEPARATORS = ",;\t| "  # of equals, the first wins
INFO = "info/"  # before a key of --log-info, in the name of a column
HEADER_LINES = 50  # the header is among this many first lines

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.I)
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 has decimals, or thousands
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
_COMMENT = re.compile(r"\s*#(\s|\{|$)")
_UNNAMED = re.compile(r"Unnamed: [\d.]+")  # pandas' name for a column that had none
_FORMULA = re.compile(r"'*\s*[=+\-@]")


class Line(NamedTuple):
    """The cells of one line of a file, with its number from 1."""

    number: int
    cells: list[str]


# The header's place among a file's first lines, if they have one.
FindHeader: TypeAlias = Callable[[Sequence[Line]], int | None]


@dataclass(frozen=True)
class Row:
    """A line's cells under the header's names."""

    place: str  # for messages
    cells: dict[str, str]
    decimal_mark: str  # of its file
    doubtful_mark: str | None  # one that its file does not show to mark decimals or thousands

    def text(self, column: str) -> str:
        """Returns a cell, and refuses an empty one."""
        require(self.cells[column], f"{self.place} has no {column}. Fill it in, or drop the line.")
        return self.cells[column]

    def number(self, column: str) -> float:
        """Reads a cell as a number, and refuses one that holds none."""
        plain = self.as_plain_number(column)
        require(
            plain,
            f"{self.place} has {self.text(column)!r} for {column}. Write a plain number, such as "
            "-1234.5.",
        )
        return float(plain)

    def count(self, column: str) -> int:
        """Reads a large whole number, in which 500.000 and 500,000 can only have thousands."""
        cell = self.cells[column]
        is_grouped = _GROUPED.fullmatch(cell)
        return int(re.sub("[.,]", "", cell)) if is_grouped else round(self.number(column))

    def as_plain_number(self, column: str) -> str:
        """Returns the cell as Python writes numbers, or "" if it holds none."""
        cell, mark = self.cells[column], self.doubtful_mark
        if mark and mark in cell and _EITHER.fullmatch(_signed(cell)):
            raise InputError(
                f"{self.place} has {cell!r} for {column}, whose {mark!r} may mark decimals or "
                f"thousands. Write {cell}0 or {cell.replace(mark, '')}."
            )
        return _as_plain(cell, self.decimal_mark)


def read_text(path: Path) -> str:
    """Reads a file in UTF-8, in UTF-16, or in the Western encoding of Windows or of old Macs."""
    from ftfy import guess_bytes

    try:
        text, _ = guess_bytes(path.read_bytes())
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    require("\0" not in text, f"{path} is not a text file. Save it as CSV UTF-8.")
    text = text.replace("\N{BYTE ORDER MARK}", "")  # files that were joined have several
    return io.StringIO(text, newline=None).read()  # every line ends in \n


def read_columns(
    path: Path,
    text: str,
    needed: Sequence[str],
    numeric: Collection[str],
    aliases: Mapping[str, str] | None = None,
) -> list[Row]:
    """Reads the rows under the first line that has the `needed` names, in any letter case.

    Only the `numeric` columns, which the caller reads as numbers, decide the decimal mark. A column
    info/<key> is numeric too, and keeps its spelling.
    """

    def rename(cell: str) -> str:
        if cell.startswith(INFO):
            return cell
        name = re.sub(r"[\s-]+", "_", cell.lower())
        return (aliases or {}).get(name, name)

    def find(lines: Sequence[Line]) -> int | None:
        found = (i for i, line in enumerate(lines) if set(needed) <= set(map(rename, line.cells)))
        return next(found, None)

    return read_rows(path, text, find, f"the columns {', '.join(needed)}", rename, numeric)


def read_rows(
    path: Path,
    text: str,
    find_header: FindHeader,
    wanted: str,
    rename: Callable[[str], str] = str,
    numeric: Collection[str] | None = None,
) -> list[Row]:
    """Reads the rows under the header. `wanted` says what a header needs, for a file without one.

    Titles, empty rows, comments, repeats of the header and pandas' index are left out. The
    `numeric` columns, by default all that have a name, decide the decimal mark.
    """
    if not text.strip():
        return []
    separator, header = _find_layout(path, text, find_header, wanted)
    names = list(map(rename, header.cells))
    for name in filter(None, names):
        require(
            names.count(name) == 1,
            f"Line {header.number} of {path} has two columns for {name}. Drop one.",
        )
    body = [
        line
        for line in _lines(path, text, separator, after=header.number)
        if line.cells != header.cells and not _COMMENT.match(line.cells[0])
    ]
    used = set(filter(None, names) if numeric is None else numeric)
    used |= {name for name in names if name.startswith(INFO)}
    numbers = [
        x for line in body for name, x in zip(names, line.cells, strict=False) if name in used
    ]
    marks = _marks(numbers, separator, len(names))
    rows = []
    for number, cells in body:
        require(
            not any(cells[len(names) :]),
            f"Line {number} of {path} has more cells than the header. Write decimals with a point, "
            "and put quotes around a name that holds the separator.",
        )
        cells = [_unescaped(cell) for cell in cells] + [""] * (len(names) - len(cells))
        pairs = list(dropwhile(lambda pair: not pair[0], zip(names, cells, strict=False)))
        named = dict(pairs) | {"": "".join(x for name, x in pairs if not name)}
        rows.append(Row(f"Line {number} of {path}", named, *marks))
    return rows


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """Writes rows as CSV, with NaN left empty. A spreadsheet takes no text for a formula."""

    def safe(cell: object) -> object:
        if isinstance(cell, float) and math.isnan(cell):
            return ""
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(safe, x) for x in rows)
    return text.getvalue()


def with_ends(name: str) -> list[str]:
    """The headings of a column of means, and of the ends of their intervals."""
    return [name, f"{name} low", f"{name} high"]


def _unescaped(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _find_layout(path: Path, text: str, find_header: FindHeader, wanted: str) -> tuple[str, Line]:
    """The separator that gives the widest header, and that header."""
    found = []
    for separator in SEPARATORS:
        lines = list(islice(_lines(path, text, separator), HEADER_LINES))
        if (index := find_header(lines)) is None:
            continue
        cells, below = lines[index].cells, {len(line.cells) for line in lines[index + 1 :]}
        # Spaces separate only if every row agrees, or a title's words would be a header. One
        # column needs no separator, so a comma in it belongs to its cell.
        if below == {len(cells)} if separator == " " else len(cells) > 1 or separator == ";":
            found.append((len(list(filter(None, cells))), len(cells), separator, lines[index]))
    top = text.strip().splitlines()[0][:200]
    require(found, f"{path} has no header with {wanted}. It begins with {top!r}.")
    return max(found, key=lambda layout: layout[:2])[2:]


def _lines(path: Path, text: str, separator: str, after: int = 0) -> Iterator[Line]:
    """Those after the header's line. From the top, any text goes, and so does a leading #."""
    source: Iterator[str] = islice(io.StringIO(text), after, None)
    if after:  # a comment's quotes follow no rule
        source = ("" if _COMMENT.match(line) else line for line in source)
    else:
        source = (re.sub(r"^\s*#[ ]*", "", line) for line in source)  # np.savetxt's header has it
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=bool(after))
    try:
        for cells in reader:
            cells = [cell.replace("\N{NO-BREAK SPACE}", " ").strip() for cell in cells]
            cells = ["" if _UNNAMED.fullmatch(cell) else cell for cell in cells]
            if any(cells) and not re.fullmatch(r"sep=.?", separator.join(cells), re.I):
                yield Line(after + reader.line_num, cells)
    except csv.Error as error:
        raise InputError(
            f"Cannot read line {after + reader.line_num} of {path}: {error}"
        ) from error


def _marks(cells: Sequence[str], separator: str, columns: int) -> tuple[str, str | None]:
    """Returns the decimal mark that the cells show, and the mark that they leave in doubt.

    Of two decimal marks the commoner wins, so the odd cell is refused.
    """

    def showing(mark: str, other: str) -> Iterator[str]:
        return (x for x in cells if _as_plain(x, mark) and not _as_plain(x, other))

    points, commas = len(list(showing(".", ","))), len(list(showing(",", ".")))
    if commas > points:  # between commas, that is too rare to make thousands of 12.345
        return ",", "." if separator == "," else None
    if points:
        return ".", None
    if separator != ";":
        return ".", ","
    has_commas = any("," in cell and _as_plain(cell, ",") for cell in cells)
    return "," if has_commas else ".", "." if has_commas or columns > 1 else None


def _as_plain(cell: str, decimal_mark: str) -> str:
    cell, grouping = _signed(cell), "." if decimal_mark == "," else ","
    if grouped := re.match(rf"[+-]?[1-9]\d{{0,2}}([{grouping}\s'])\d{{3}}(\1\d{{3}})*(?!\d)", cell):
        cell = grouped[0].replace(grouped[1], "") + cell[grouped.end() :]
    plain = cell.replace(decimal_mark, ".")
    return plain if grouping not in cell and _PLAIN.fullmatch(plain) else ""


def _signed(cell: str) -> str:
    return cell.replace("\N{MINUS SIGN}", "-")
