"""How figures look: the methods' order, names and colours, the legend, and the size."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from jaxrl.errors import near_matches, require

INCHES_PER_LETTER = 0.09

Lines: TypeAlias = Mapping[str, Mapping[str, str]]  # each method's colour and dashes


@dataclass(frozen=True, kw_only=True)
class Style:
    """The flags that `jaxrl plot` and `jaxrl compare` share."""

    order: tuple[str, ...] = ()
    """Methods that come first, in this order."""
    label: tuple[str, ...] = ()
    """METHOD=TEXT: its name in figures and tables."""
    colour: tuple[str, ...] = ()
    """METHOD=COLOUR, as Matplotlib names them: black, tab:red or #1f77b4."""
    band: Literal["interval", "range", "seeds", "none"] = "interval"
    """Around a mean over seeds: its 95% interval, the lowest to the highest seed, or each seed."""
    log_x: bool = False
    """Curves get a logarithmic axis, which suits methods with unequal budgets."""
    legend: Literal["below", "right", "inside", "none"] = "below"
    """Where the methods are named."""
    size: tuple[float, float] | None = None
    """The width and height of each figure of curves, in inches."""

    def __post_init__(self) -> None:
        require(
            all(1 <= side <= 100 for side in self.size or ()),
            f"--size takes a width and a height between 1 and 100 inches, not {self.size}.",
        )

    def names(self, methods: Iterable[str]) -> dict[str, str]:
        """Each method's shown name, in the order in which they are shown."""
        methods = list(dict.fromkeys(methods))
        for method in self.order:
            _require_method("--order", method, methods)
        labels = _by_method("--label", self.label, methods)
        names = {x: labels.get(x, x) for x in (*self.order, *methods)}
        require(len({*names.values()}) == len(names), "--label gives two methods one name.")
        return names

    def lines(self, methods: Iterable[str]) -> Lines:
        """Matplotlib's colour and dashes for each method, by its shown name."""
        from matplotlib.colors import is_color_like

        names = self.names(methods)
        colours = _by_method("--colour", self.colour, list(names))
        for colour in colours.values():
            require(is_color_like(colour), f"{colour!r} is no colour. Try tab:red or #1f77b4.")
        return {
            name: {
                "color": colours.get(method, f"C{index % 10}"),
                "linestyle": ["-", "--", ":", "-."][index // 10 % 4],
            }
            for index, (method, name) in enumerate(names.items())
        }

    def with_legend(self, width: float, height: float, names: Iterable[str]) -> tuple[float, float]:
        """A figure's size: the one that was asked for, or this one with room for the legend."""
        names = list(names)
        if self.legend == "right":
            width, height = width + width_of(names) + 0.8, max(height, 0.25 * len(names))
        elif self.legend == "below":
            width = max(width, width_of(names) + 1)
            height += 0.25 * math.ceil(len(names) / _columns(width, names))
        return self.size or (width, height)

    def add_legend(self, figure: Any, lines: Mapping[str, Any]) -> None:
        """Names the lines, outside the panels unless it is told otherwise."""
        entries = lines.values(), lines
        if self.legend == "inside":
            figure.axes[0].legend(*entries, fontsize="small")
        elif self.legend == "right":
            figure.legend(*entries, loc="outside right center", frameon=False)
        elif self.legend == "below":
            columns = _columns(figure.get_figwidth(), lines)
            figure.legend(*entries, loc="outside lower center", ncols=columns, frameon=False)


def width_of(names: Iterable[str]) -> float:
    """Roughly the inches that the longest of these names takes."""
    return INCHES_PER_LETTER * max(map(len, names))


def _columns(width: float, names: Iterable[str]) -> int:
    return max(int(width // (width_of(names) + 0.8)), 1)


def _by_method(flag: str, pairs: Iterable[str], methods: list[str]) -> dict[str, str]:
    """Reads METHOD=VALUE. A sweep's methods have = in their names, so the longest counts."""
    found = {}
    for pair in pairs:
        require("=" in pair, f"{flag} takes METHOD=VALUE, not {pair!r}.")
        fitting = (method for method in methods if pair.startswith(f"{method}="))
        method = max(fitting, key=len, default=pair.rpartition("=")[0])
        _require_method(flag, method, methods)
        found[method] = pair[len(method) + 1 :]
    return found


def _require_method(flag: str, method: str, methods: list[str]) -> None:
    require(
        method in methods,
        f"{flag}: there is no method {method!r}.{near_matches(method, methods)} There are: "
        f"{', '.join(methods)}.",
    )
