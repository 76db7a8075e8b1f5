"""A source that feeds an agent recorded episodes. Its own rollouts only show how well it plays."""

import zlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core import Agent, CloningConfig, Discrete, PyTree, Spec, State, TimeStep, Trajectory
from jaxrl.envs.make import find_spec, make_pool, stack_depths
from jaxrl.envs.task import Task
from jaxrl.errors import InputError
from jaxrl.replay.ring import Ring
from jaxrl.replay.sampling import draw_uniformly, generator_at, generator_state
from jaxrl.runs import demonstrations
from jaxrl.runs.trees import Bookmark, by_path
from jaxrl.training import stored
from jaxrl.training.actor import Report, example_rollout
from jaxrl.training.config import Config
from jaxrl.training.memory import require_fits
from jaxrl.training.updater import SeedMetrics, Updater, require_finite

# These change only rewards and where episodes start and end.
_IRRELEVANT = "life-loss", "clip-rewards", "reward-scale", "reward-shift", "noop-max", "as-images"


def about_demonstrations(task: Task) -> demonstrations.About:
    settings = {
        "env": task.env,
        "wrapper": task.wrapper,
        "env_option": sorted(task.options.items()),
    }
    flags = stored.by_flag(
        settings | {"atari": asdict(task.atari), "transform": asdict(task.transform)}
    )
    return demonstrations.About(
        task={flag: value for flag, value in flags.items() if not flag.endswith(_IRRELEVANT)},
        spec=stored.spec_as_json(find_spec(task, 1)),
    )


class Recordings:
    """The episodes in two rings: to learn from, and held out."""

    def __init__(self, config: Config[Any], agent: Agent, policy: PyTree, spec: Spec) -> None:
        cloning = agent.plan.cloning
        if cloning is None or config.demonstrations is None:
            raise InputError(
                "Cloning needs --demonstrations DIR, and nothing else takes that flag."
            )
        root = Path(config.demonstrations).expanduser()
        demonstrations.require_same(root, about_demonstrations(config))
        files = demonstrations.episode_files(root)
        self.fingerprint = f"{zlib.crc32(' '.join(path.name for path in files).encode()):08x}"
        self._spec, self._depths = spec, stack_depths(config, spec)
        self._example = example_rollout(agent, policy, Spec(spec.obs, spec.action, 1))
        with closing(make_pool(config, [0])) as pool:
            self._bounded = pool.actions.bounded
        held = min(int(np.ceil(cloning.held_out * len(files))), len(files) - 1)
        self.training = self._ring(files[held:])
        self.held_out = self._ring(files[:held]) if held else None

    def _ring(self, files: Sequence[Path]) -> Ring:
        rows = sum(demonstrations.read_episode(path, ["rewards"])[0].size + 1 for path in files)
        ring = Ring(self._example, self._depths, rows, window=1)
        require_fits(ring.nbytes, f"{len(files):,} demonstrations need", "their number")
        ring.allocate()
        for path in files:
            episode = self._read(path)
            ring.cut()
            ring.add(episode, np.zeros(episode.action.shape[:2], bool))
        return ring

    def _read(self, path: Path) -> Trajectory:
        example = self._example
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
        if isinstance(space, Discrete) and not ((action >= 0) & (action < space.size)).all():
            raise demonstrations.damaged_episode(path, f"actions must be below {space.size}")
        if not isinstance(space, Discrete) and self._bounded and np.abs(action).max() > 1 + 1e-3:
            raise demonstrations.damaged_episode(
                path, "actions must lie in [-1, 1], which spans the environment's bounds"
            )
        for x, seen in zip(obs, jax.tree.leaves(self._spec.obs), strict=True):
            if isinstance(seen, Discrete) and not ((x >= 0) & (x < seen.size)).all():
                raise demonstrations.damaged_episode(
                    path, f"observations must be below {seen.size}"
                )
        time = np.arange(length + 1)[:, None]
        steps = TimeStep(
            jax.tree.unflatten(jax.tree.structure(example.steps.obs), obs),
            np.append(0, reward)[:, None],  # type: ignore[arg-type]
            time == 0,
            time == length,
            (time == length) & bool(terminated.any()),
        )
        extras = jax.tree.map(lambda x: np.zeros((length, *x.shape[1:]), x.dtype), example.extras)
        return Trajectory(steps, action, extras, None, np.ones(1))  # type: ignore[arg-type]


class Recorded:
    def __init__(
        self, updater: Updater, recordings: Recordings, config: CloningConfig, seed: int
    ) -> None:
        self._updater, self._recordings, self._config = updater, recordings, config
        self._rng = np.random.default_rng(seed)
        self.totals: dict[str, float] = {}
        require_fits(
            2 * recordings.training.window_bytes * config.batch_size * config.updates,
            f"{config.updates:,} batches of {config.batch_size:,} need",
            "--agent.cloning.updates or --agent.cloning.batch-size",
        )

    def learn(
        self, state: State, rollout: Trajectory, report: Report, progress: float
    ) -> tuple[State, list[SeedMetrics]]:
        require_finite(rollout, report)
        count, size = (
            self._config.updates,
            self._config.batch_size // self._updater.layout.hosts.count,
        )
        batches = self._updater.send(self._draw(self._recordings.training, count, size))
        state, pending = self._updater.many(state, batches, count, progress)
        [metrics] = self._updater.wait(pending)
        if ring := self._recordings.held_out:
            batch = jax.tree.map(lambda x: x[0], self._draw(ring, 1, size))
            tested = self._updater.test(state, batch, progress)
            metrics |= {f"held_out/{name}": value for name, value in tested.items()}
        return state, [[metrics]]

    def replay_state(self, seed_index: int) -> None:
        return None

    def bookmark(self, seed_index: int) -> dict[str, PyTree]:
        return self._updater.bookmark(seed_index) | {"generator": generator_state(self._rng)}

    def go_to(self, bookmarks: Sequence[Bookmark]) -> None:
        self._updater.go_to(bookmarks)
        self._rng = generator_at(bookmarks[0]["generator"])

    def _draw(self, ring: Ring, count: int, size: int) -> Trajectory:
        return ring.gather(*draw_uniformly(ring, (count, size), self._rng))
