"""jaxrl watch: shows a policy playing in a window."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from jaxrl.cli.running import parse
from jaxrl.interactive.viewer import WatchOptions, watch


@dataclass(frozen=True, kw_only=True)
class WatchFlags(WatchOptions):
    """See a policy play in a window. On a run in progress, each new checkpoint takes over."""

    run_dir: tyro.conf.Positional[str]
    """The run folder, or an exported file."""


def run(args: Sequence[str]) -> None:
    """Opens a window on the run or exported file that `args` name."""
    flags = parse(WatchFlags, args, prog="jaxrl watch")
    watch(Path(flags.run_dir).expanduser(), flags)
