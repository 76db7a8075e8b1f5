"""The `jaxrl` command, which dispatches to its subcommands."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import NoReturn

from jaxrl.cli.deadline import deadline_after_signals
from jaxrl.cli.running import exit_with
from jaxrl.envs.jax.pool import forget_environments
from jaxrl.errors import near_matches, require
from jaxrl.parallel.runtime import open_only_the_cpu
from jaxrl.process.jax_settings import own_settings
from jaxrl.version import VERSION

# Each is a module of this package with a `run`, imported only when it is asked for.
VERBS = (
    *("evaluate", "plot", "watch", "play", "export", "dataset"),
    *("sweep", "tune", "status", "compare", "envs"),
)

USAGE = """usage: jaxrl evaluate RUN_DIR [--video]          score a run or an exported file
       jaxrl plot RUN_DIR...                     draw learning curves
       jaxrl watch RUN_DIR                       see the policy play in a window
       jaxrl play --env ID [--record DIR]        play by keyboard
       jaxrl export RUN_DIR                      write the policy as one file
       jaxrl dataset DATA [--out DIR]            check a data set, or write it for Minari
       jaxrl sweep EXPERIMENT... --env ID...     train many runs, here or on SLURM
       jaxrl tune EXPERIMENT --search FLAG ...   search for the best settings
       jaxrl status DIR                          list runs as running, stale, failed or done
       jaxrl compare DIR...                      a paper's curves, statistics and tables
       jaxrl envs [PATTERN]                      list the environments and their spaces
       python -m experiments.<name> --env ID     train: ppo_atari, sac_control, ...
Each takes --help."""


def _dispatch(args: Sequence[str]) -> int:
    require(args, f"Name a command.\n{USAGE}")
    if args[0] in ("-h", "--help", "--version"):
        print(VERSION if args[0] == "--version" else USAGE)
        return 0
    require(args[0] in VERBS, f"No command {args[0]!r}.{near_matches(args[0], VERBS)}\n{USAGE}")
    if args[0] != "evaluate":  # no other verb needs an accelerator, which a run may be holding
        open_only_the_cpu()
    # A sweep waits for its runs, each of which has the deadline.
    with (
        nullcontext() if args[0] in ("sweep", "tune") else deadline_after_signals(),
        own_settings(),
    ):
        forget_environments()
        import_module(f"jaxrl.cli.{args[0]}").run(args[1:])
    return 0


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Runs the subcommand that `args` or the command line names, and exits with its status."""
    exit_with(lambda: _dispatch(sys.argv[1:] if args is None else args))
