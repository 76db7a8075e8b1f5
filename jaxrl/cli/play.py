"""jaxrl play: play an environment by keyboard."""

from collections.abc import Sequence
from dataclasses import replace

from jaxrl.cli.running import parse, take_repeated
from jaxrl.interactive.keyboard import PlayOptions, play


def run(args: Sequence[str]) -> None:
    """Opens the environment that `args` name for keyboard play."""
    repeated, args = take_repeated(args, "env_option", "env_param")
    play(replace(parse(PlayOptions, args, prog="jaxrl play"), **repeated))
