"""Options that users give as KEY=VALUE, where a value is written as in Python or JSON."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from jaxrl.errors import InputError, require

_NOT_FINITE = re.compile(r"(?:(?:math|numpy|j?np)\.|float\(')?(-?inf|-?infinity|nan)(?:'\))?", re.I)


def as_options(given: Any, field: str) -> Any:
    """Checks the KEY=VALUE pairs of a config's field. A program may give a dict, or one pair."""
    if isinstance(given, Mapping):
        try:
            return tuple(f"{key}={_written(_plain(x))}" for key, x in given.items())
        except AttributeError:
            raise InputError(
                f"{field} takes numbers, text and lists, which a run folder can hold, not {given}."
            ) from None
    given = (given,) if isinstance(given, str) else given
    for option in given:
        require("=" in option[1:], f"--{field.replace('_', '-')} takes KEY=VALUE, not {option!r}.")
    return given


def read_options(options: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE pairs as a dict of values."""
    pairs = (option.split("=", 1) for option in options)
    return {key.strip(): read_value(text.strip()) for key, text in pairs}


def read_value(text: str) -> Any:
    """Reads a value as JSON or Python writes it, or else as text. A tuple becomes a list."""
    with suppress(json.JSONDecodeError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, AttributeError):
        return _plain(ast.literal_eval(_Constants().visit(ast.parse(text.strip(), mode="eval"))))
    return text


class _Constants(ast.NodeTransformer):
    """Makes literals of inf and nan, as Python prints and writes them, and of JSON's words."""

    def visit(self, node: ast.AST) -> Any:
        """Replaces the node if it is one of them, and else looks inside it."""
        source = ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute | ast.Call) else ""
        if number := _NOT_FINITE.fullmatch(source):
            return ast.Constant(float(number[1]))
        if source in ("true", "false", "null"):
            return ast.Constant(json.loads(source))
        return self.generic_visit(node)


def _plain(value: Any) -> Any:
    """Converts a value to JSON's types, except that a dict's keys may stay numbers."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if not isinstance(value, dict):
        return json.loads(json.dumps(value, default=lambda x: x.tolist()))
    require(
        all(isinstance(key, str | int | float) and not isinstance(key, bool) for key in value),
        f"A dict's keys must be text or numbers, which a run folder can hold, unlike in {value}.",
    )
    return {_plain(key): _plain(x) for key, x in value.items()}


def _written(value: Any) -> str:
    """Writes a plain value as JSON, or as Python where JSON would change it."""
    text = json.dumps(value)
    return text if json.loads(text) == value else repr(value)
