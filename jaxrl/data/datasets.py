"""A data set: a replay buffer that is full from the start."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.config import Config
from jaxrl.core import Spec, TimeStep, Trajectory
from jaxrl.data.buffer import Cursor, ReplayBuffer, require_rebuilt
from jaxrl.envs.make import find_spec, interface_of
from jaxrl.envs.task import Task
from jaxrl.runs import demonstrations, stored
from jaxrl.runs.trees import by_path
from jaxrl.spaces.kinds import in_range, split

# These change only rewards and where episodes start and end.
_IRRELEVANT = "life-loss", "clip-rewards", "reward-scale", "reward-shift", "noop-max", "as-images"


def about_demonstrations(task: Task) -> demonstrations.About:
    """Describes a task for demonstrations.json: its spaces, and the settings that must match."""
    settings = {
        "env": task.env,
        "wrapper": task.wrapper,
        "env_option": sorted(task.options.items()),
        "env_param": sorted(task.parameters.items()),
    }
    flags = stored.by_flag(
        settings | {"atari": asdict(task.atari), "transform": asdict(task.transform)}
    )
    return demonstrations.About(
        task={flag: value for flag, value in flags.items() if not flag.endswith(_IRRELEVANT)},
        spec=stored.spaces_alone(stored.spec_as_json(find_spec(task, 1))),
    )


class Dataset:
    """Recorded episodes as the rows of a replay buffer: first those held out, then the others."""

    def __init__(self, config: Config[Any], spec: Spec, held_out: float) -> None:
        """Checks the folder and counts its rows. `fill` reads them."""
        root = Path(config.demonstrations or "").expanduser()
        demonstrations.require_same(root, about_demonstrations(config))
        self.files = files = demonstrations.episode_files(root)
        self._spec, self._bounded = spec, interface_of(config).actions.bounded
        rows = [demonstrations.read_episode(path, ["rewards"])[0].size + 1 for path in files]
        held = sum(rows[: min(int(np.ceil(held_out * len(files))), len(files) - 1)])
        self.rows = sum(rows)
        self.training = _between(held, self.rows - 1)
        self.held_out = _between(0, held - 1) if held else None

    def fill(self, buffer: ReplayBuffer) -> None:
        """Reads and checks every episode, and keeps them as `columns` of this host's buffer."""
        state, newest = buffer.init(), -1
        for episode in (self._read(path, buffer.example) for path in self.files):
            reset = np.zeros(episode.action.shape[:2], bool)
            require_rebuilt(buffer.can_rebuild(episode, reset))
            cursor, newest = buffer.cursor(newest, False, len(reset)), newest + len(reset) + 1
            state = buffer.add(state, cursor, episode, reset)
        self.columns = state.columns
        # Every window to learn from starts with the same priority.
        self.priorities = ~self.columns.step.last[: self.rows] * 1.0
        self.priorities[: self.training.first] = 0

    def _read(self, path: Path, example: Trajectory) -> Trajectory:
        names = ["rewards", "terminated", "actions", *by_path({"observations": example.steps.obs})]
        reward, terminated, *arrays = demonstrations.read_episode(path, names)
        likes, length = [example.action, *jax.tree.leaves(example.steps.obs)], reward.size
        for name, x, like in zip(names[2:], arrays, likes, strict=True):
            shape = length + (name != "actions"), *like.shape[2:]
            if not length or x.shape != shape or x.dtype != like.dtype or not np.isfinite(x).all():
                raise demonstrations.damaged_episode(
                    path, f"{name} must be finite {like.dtype} of shape {shape}"
                )
        action, *obs = (x[:, None] for x in arrays)
        space = self._spec.action
        for name, x, kind in zip(
            names[2:], arrays, [space, *jax.tree.leaves(self._spec.obs)], strict=True
        ):
            if kind.sizes and not in_range(kind, x):
                limits = ", ".join(map(str, kind.sizes))
                raise demonstrations.damaged_episode(path, f"{name} must be below {limits}")
        if self._bounded and (np.abs(split(space, arrays[0])[1]) > 1 + 1e-3).any():
            raise demonstrations.damaged_episode(
                path, "actions must lie in [-1, 1], which spans the environment's bounds"
            )
        time = np.arange(length + 1)[:, None]
        steps = TimeStep(
            jax.tree.unflatten(jax.tree.structure(example.steps.obs), obs),
            np.insert(reward.astype(np.float32), 0, 0)[:, None],  # type: ignore[arg-type]
            time == 0,
            time == length,
            (time == length) & bool(terminated.any()),
            self._masks(path, arrays[0]),
        )
        extras = jax.tree.map(lambda x: np.zeros((length, *x.shape[1:]), x.dtype), example.extras)
        return Trajectory(steps, action, extras, None, np.ones(1))  # type: ignore[arg-type]

    def _masks(self, path: Path, actions: np.ndarray) -> np.ndarray | None:
        """The recorded masks [L + 1, 1, choices]. Without any, every action was legal."""
        if not self._spec.masked:
            return None
        space = self._spec.action
        masks = np.ones((len(actions) + 1, sum(space.sizes)), bool)
        for recorded in demonstrations.read_episode(path, ["action_masks"], optional=True):
            if recorded.shape != masks[1:].shape:
                cause = f"action_masks must have the shape {masks[1:].shape}"
                raise demonstrations.damaged_episode(path, cause)
            masks[:-1] = recorded
        # Whatever was played counts as legal, or its loss would be huge.
        places = split(space, actions)[0].astype(int) + np.cumsum(space.sizes) - space.sizes
        np.put_along_axis(masks[:-1], places, True, axis=1)
        return masks[:, None]


def _between(first: int, stop: int) -> Cursor:
    return Cursor(np.int32(stop), np.False_, np.int32(first), np.int32(stop))
