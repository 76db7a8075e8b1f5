"""jaxrl play: play an environment by keyboard."""

from collections.abc import Sequence
from dataclasses import replace

from jaxrl.cli.running import parse, take_env_options
from jaxrl.interactive.keyboard import PlayOptions, play


def run(args: Sequence[str]) -> None:
    """Opens the environment that `args` name for keyboard play."""
    env_option, args = take_env_options(args)
    play(replace(parse(PlayOptions, args, prog="jaxrl play"), env_option=env_option))
