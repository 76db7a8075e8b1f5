"""The one rule for text that leaves the process, in a log, a table or a tracker."""

import re
from pathlib import Path
from typing import Any

import jax

_SECRET = re.compile(
    r"(?i)((?:token|secret|passw(?:or)?d|api.?key|credentials?|auth(?:orization)?)"
    r"(?:_\w+)?['\"]?[=:] ?(?:bearer )?|--(?:token|password) |bearer )[^\s&,;]+"
)
_ADDRESS = re.compile(
    r"\b([a-z][\w+]*://)[^\s'\"]+|\b(?:\d{1,3}\.){3}\d{1,3}(?::\d+)?\b"
    r"|\b[a-z][\w.-]*(?<!\.py):\d{4,5}\b"
)
# A folder's name may have spaces, if more of the path follows.
_FOLDERS = re.compile(r"(?<![\w.~/)\]-])(?:~|\.\.)?/(?:[^\s/'\":,]+(?: [^\s/'\":,.]+){0,2}/)+")


def shareable(text: str, *folders: Path) -> str:
    """Removes the folders of absolute paths, network addresses and secrets from a text.

    Paths in `folders` become relative to those.
    """
    for folder in folders:
        for spelling in sorted({str(folder.absolute()), str(folder.resolve())}, key=len)[::-1]:
            text = re.sub(rf"(?<![\w/]){re.escape(spelling)}(?![\w-])", ".", text)
    text = _ADDRESS.sub(lambda found: f"{found[1] or ''}…", text)
    text = re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}(?![\w-])", "~", text)
    return _SECRET.sub(r"\1…", _FOLDERS.sub("…/", text))


def all_shareable(values: Any) -> Any:
    """Applies `shareable` to each text in nested dicts, lists and tuples."""
    return jax.tree.map(lambda x: shareable(x) if isinstance(x, str) else x, values)
