"""A figure's file, and the settings that all figures share."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from jaxrl.errors import require
from jaxrl.process.console import say
from jaxrl.runs.files import write_output

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names are users' text, in which a dollar sign is no formula
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "axes.grid": True,
    "grid.alpha": 0.3,
}


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yields a figure of this many inches, which replaces `path` when it is drawn."""
    import matplotlib
    from matplotlib.figure import Figure

    kind = path.suffix.lower()[1:]
    require(kind in ("png", "pdf"), f"A plot is a .png or a .pdf file, not {path}.")
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        figure = Figure((width, height), dpi=120, layout="constrained")
        yield figure
        figure.savefig(content := io.BytesIO(), format=kind)
    for warning in caught:
        if str(warning.message).startswith("Glyph"):
            _warn_of_the_font()
        else:
            warnings.warn(warning.message, stacklevel=1)
    write_output(path, content.getvalue(), replace=True)


@cache  # once
def _warn_of_the_font() -> None:
    say(
        "Warning: the font lacks some letters of these names, which show as boxes. Name another "
        "as font.family in a matplotlibrc file."
    )
