"""Maps the keys that are held to an environment's actions."""

import csv
from collections.abc import Callable, Set
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from jaxrl.envs.convert.actions import Actions
from jaxrl.envs.envpool.registry import is_atari
from jaxrl.envs.task import Task
from jaxrl.errors import require

# The console's 18 actions, in its own order.
_STICK = "up", "right", "left", "down", "up right", "up left", "down right", "down left"
_ATARI = ["", "space", *_STICK, *(f"{stick} space" for stick in _STICK)]

# By the start of the id: the keys of each action, in order. "" is no key.
_DISCRETE = {
    "CartPole": ["left", "right"],
    "MountainCar-": ["left", "", "right"],
    "Acrobot-": ["left", "", "right"],
    "LunarLander-": ["", "left", "up", "right"],
    "FrozenLake": ["left", "down", "right", "up"],
    "highway": ["up", "", "down", "right", "left"],
}
# For each dimension, the keys of its lower and its upper bound.
_AXES = ("left", "right"), ("down", "up"), *zip("asdfghjk", "qwertyui", strict=True)
_CONTINUOUS = {
    "CarRacing": [("left", "right"), ("", "up"), ("", "down")],
    "LunarLanderContinuous": [("", "up"), ("left", "right")],
}


class Keymap(NamedTuple):
    """A function from held keys to an action, and the help text that lists the keys."""

    choose: Callable[[Set[str]], Any]  # an action in the agent's units, or None for the last again
    help: str


def keymap(task: Task, actions: Actions) -> Keymap:
    """Returns the task's keymap. Unknown tasks get digits, or a pair of keys for each dimension."""
    size = actions.space.size
    require(
        not (actions.space.sizes and actions.space.shape),
        f"Keys play one choice or a Box of actions, and {task.env} has {actions.native}.",
    )
    if actions.space.continuous:
        return _by_axis(_for(task, _CONTINUOUS, _AXES)[:size], size)
    if is_atari(task.env):
        return _by_chord([_ATARI[action] for action in atari_actions(task)])
    return _by_chord(_for(task, _DISCRETE, list("0123456789"))[:size])


def atari_actions(task: Task) -> list[int]:
    """Returns which of the console's 18 actions a game uses, in the order of its action space.

    The table lists only the games that use fewer than all 18.
    """
    table = resources.files("jaxrl").joinpath("envs/tasks/atari_actions.csv").read_text()
    used = {f"{game}-v5": actions.split() for game, actions in csv.reader(table.splitlines())}
    everything = task.atari.full_action_space or task.env not in used
    return list(range(18) if everything else map(int, used[task.env]))


def _for(task: Task, table: dict[str, Any], default: Any) -> Any:
    return next((keys for start, keys in table.items() if task.env.startswith(start)), default)


def _by_chord(chords: list[str]) -> Keymap:
    def choose(keys: Set[str]) -> int | None:
        fitting = [action for action, chord in enumerate(chords) if keys >= set(chord.split())]
        return max(fitting, key=lambda action: len(chords[action].split()), default=None)

    names = dict.fromkeys(key for chord in chords for key in chord.split())
    rest = "" if "" in chords else " With no key, the last action goes on."
    return Keymap(choose, f"Keys: {', '.join(names)}.{rest}")


def _by_axis(axes: list[tuple[str, str]], size: int) -> Keymap:
    def choose(keys: Set[str]) -> np.ndarray:
        # A pedal has no key for its lower bound, and rests there.
        pushed = [(high in keys) - (low in keys if low else high not in keys) for low, high in axes]
        return np.pad(np.array(pushed, np.float32), (0, size - len(axes)))

    return Keymap(choose, f"Keys: {', '.join('/'.join(filter(None, axis)) for axis in axes)}.")
