"""jaxrl play: play an environment by keyboard."""

from collections.abc import Sequence

from jaxrl.cli.running import parse
from jaxrl.interactive.keyboard import PlayOptions, play


def run(args: Sequence[str]) -> None:
    """Opens the environment that `args` name for keyboard play."""
    play(parse(PlayOptions, args, "env_option", "env_param", prog="jaxrl play"))
