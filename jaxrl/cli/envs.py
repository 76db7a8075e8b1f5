"""jaxrl envs: lists the environments and their spaces."""

import json
import signal
from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from jaxrl.cli.running import parse
from jaxrl.envs.catalogue import entries


@dataclass(frozen=True, kw_only=True)
class EnvsFlags:
    """List EnvPool's ids, each with its family, what an agent sees, and its actions."""

    pattern: tyro.conf.Positional[str] = ""
    """A family such as atari, or part of an id, in any case. * stands for any text."""
    json: bool = False
    """Print them as one JSON object."""


def run(args: Sequence[str]) -> None:
    """Prints the environments that match the pattern in `args`."""
    flags = parse(EnvsFlags, args, prog="jaxrl envs")
    if flags.json:
        print(json.dumps({"envs": [entry._asdict() for entry in entries(flags.pattern)]}))
        return
    before = signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` ends it quietly
    try:
        for env, family, observations, actions, refused in entries(flags.pattern):
            spaces = f"{observations} -> {actions}" if actions else ""  # unknown until it is made
            about = f"refused: {refused}" if refused else spaces
            print(f"{env:40} {family:18} {about}".rstrip(), flush=True)
    finally:
        signal.signal(signal.SIGPIPE, before)
