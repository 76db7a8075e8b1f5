"""Records episodes as demonstrations, with observations and actions as an agent sees them."""

from pathlib import Path
from typing import Literal

import jax
import numpy as np

from jaxrl.data.datasets import about_demonstrations
from jaxrl.envs.batches import concatenate, take
from jaxrl.envs.make import interface_of
from jaxrl.envs.task import Task
from jaxrl.envs.transforms import Transform
from jaxrl.evaluation.episodes import Episode
from jaxrl.runs import demonstrations
from jaxrl.runs.trees import by_path


class Recorder:
    """Saves episodes in a folder of demonstrations, for behaviour cloning."""

    def __init__(
        self, root: str, task: Task, player: Literal["policy", "keyboard"], min_return: float | None
    ) -> None:
        self._root, self._player, self._min_return = Path(root).expanduser(), player, min_return
        demonstrations.open_for_recording(self._root, about_demonstrations(task))
        self._next = jax.jit(Transform(task.transform).next_observation)
        self._first = jax.jit(Transform(task.transform).first_observation)
        self._actions = interface_of(task).actions
        self._kept = self._repeats = self._offered = 0

    def add(self, episode: Episode) -> None:
        """Saves an episode, unless it scores below `min_return` or is already in the folder."""
        self._offered += 1
        if self._min_return is not None and episode.score < self._min_return:
            return
        assert episode.details
        raw = episode.details.obs
        seen = [self._first(take(raw, [0]))]
        for time in range(1, len(episode.actions) + 1):
            seen.append(self._next(seen[-1], take(raw, [time]), np.zeros(1, bool)))
        arrays = {
            **by_path({"observations": concatenate(seen)}),
            "actions": self._actions.as_agent(episode.actions),
            "rewards": episode.rewards,
            "terminated": episode.terminated,
            "player": self._player,
        }
        if episode.details.action_mask is not None:
            arrays["action_masks"] = episode.details.action_mask[:-1]
        is_new = demonstrations.write_episode(self._root, arrays)
        self._kept, self._repeats = self._kept + is_new, self._repeats + (not is_new)

    def describe(self) -> str:
        """Returns a message that says how many episodes were recorded."""
        repeats = f" {self._repeats} were there already; another --seed gives new ones."
        text = f"Recorded {self._kept} of {self._offered} episodes in {self._root}."
        return text + repeats * bool(self._repeats)
