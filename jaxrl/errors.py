"""Errors that reach the user as one message, and the checks that raise them."""

import difflib
import importlib.util
import math
from collections.abc import Iterable


class InputError(Exception):
    """Bad input. The message names the cause and the fix; the exit status is 2."""


class RunError(Exception):
    """A run cannot go on, for a known reason; the exit status is 1."""


def require(condition: object, message: str) -> None:
    """Raises `InputError` with `message` unless `condition` holds."""
    if not condition:
        raise InputError(message)


def require_range(config: object, names: str, low: float, high: float = math.inf) -> None:
    """Raises `InputError` unless each named field is finite and within [low, high].

    `names` is a space-separated list of fields of `config`. None and "auto" pass.
    """
    allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
    for name in names.split():
        value = getattr(config, name)
        require(
            value in (None, "auto")
            or (not isinstance(value, str) and math.isfinite(value) and low <= value <= high),
            f"{name.replace('_', '-')} must be {allowed}, not {value}.",
        )


def require_extra(extra: str, module: str, user: str) -> None:
    """Raises `InputError` unless the extra's `module` is installed. `user` is what needs it."""
    require(
        importlib.util.find_spec(module),
        f'{user} needs the {extra} extra. In the checkout: pip install ".[{extra}]"',
    )


def near_matches(typed: str, known: Iterable[str]) -> str:
    """Returns a "Did you mean" sentence with the closest known names, or an empty string."""
    spelling = {name.lower(): name for name in known}
    close = difflib.get_close_matches(typed.lower(), spelling, n=4)
    return f" Did you mean {', '.join(spelling[name] for name in close)}?" if close else ""
