"""Episodes as arrays: for `jaxrl.rollout`, as npz and CSV files, and as plots."""

import csv
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.config import MAX_EPISODES
from jaxrl.core import PyTree
from jaxrl.envs import ids
from jaxrl.envs.batches import take
from jaxrl.envs.global_random import as_the_user
from jaxrl.envs.jax.pool import forget_environments
from jaxrl.envs.task import MAX_EPISODE_STEPS, Task
from jaxrl.errors import require_range
from jaxrl.evaluation.episodes import Episode, EpisodeRunner
from jaxrl.evaluation.loaded import Policy, load
from jaxrl.evaluation.players import EpisodePlayer, FunctionPlayer, PolicyPlayer
from jaxrl.evaluation.transfer import changed_task, moved
from jaxrl.figures.episode import draw_episode
from jaxrl.process.jax_settings import own_settings
from jaxrl.runs import stored
from jaxrl.runs.folder import RESULT_VERSION
from jaxrl.runs.trees import by_name
from jaxrl.spaces.shapes import image_axes
from jaxrl.user_code.names import name_of

MAX_COLUMNS = 1024  # of one entry in a CSV file


@dataclass(frozen=True)
class Episodes:
    """A batch of whole episodes as arrays.

    Steps are [episodes, longest] with zeros after each end, or flattened to [all steps].
    """

    observations: PyTree  # that each action answered, before any transform
    actions: np.ndarray  # in the environment's units
    rewards: np.ndarray  # raw
    terminated: np.ndarray
    truncated: np.ndarray  # by a time limit or by the cap
    discounted_returns: np.ndarray  # from each step to its episode's end
    mask: np.ndarray  # false in the padding
    extras: dict[str, np.ndarray]
    info: dict[str, np.ndarray]  # after each step
    # The rest are [episodes].
    final_observations: PyTree
    lengths: np.ndarray
    returns: np.ndarray


@dataclass(frozen=True)
class _Request:
    episodes: int
    seed: int
    max_episode_steps: int | None
    discount: float

    def __post_init__(self) -> None:
        require_range(self, "episodes", 1, MAX_EPISODES)
        require_range(self, "max_episode_steps", 1, MAX_EPISODE_STEPS)
        require_range(self, "seed", 0)
        require_range(self, "discount", 0, 1)


@own_settings()
def rollout(
    policy: Policy | Callable[[Any], Any] | str | Path,
    env: str | Task | Callable[..., Any] | None = None,
    *,
    episodes: int = 1,
    seed: int = 0,
    max_episode_steps: int | None = None,
    discount: float = 0.99,
    flatten: bool = False,
    trust: bool = False,
) -> Episodes:
    """Collects whole episodes of a run, a loaded policy or an observation-to-action function.

    A function needs `env`, and plays one episode after another. A policy plays its run's
    environment or another with the same spaces, in the episodes that `evaluate` scores.
    """
    asked = stored.checked(_Request(episodes, seed, max_episode_steps, discount), _Request)
    forget_environments()
    env = name_of(env)  # first, since the run may be of this very factory
    policy = load(policy, trust=trust) if isinstance(policy, str | Path) else policy
    player: EpisodePlayer
    if isinstance(policy, Policy):
        inference = policy.inference
        if env is not None:
            task = env if isinstance(env, Task) else changed_task(inference.task, str(env))
            inference = moved(inference, task)
        task, player, together = inference.task, PolicyPlayer(inference, asked.seed), 50
    else:
        task = ids.resolve(env if isinstance(env, Task) else Task(env=str(env or "")))
        player, together = FunctionPlayer(as_the_user(policy)), 1
    runner = EpisodeRunner.of(
        task, asked.max_episode_steps, seed=asked.seed, num_envs=together, details=True
    )
    return _joined(list(runner.play(player, range(asked.episodes))), asked.discount, flatten)


def step_arrays(episode: Episode) -> dict[str, PyTree]:
    """Returns an episode's per-step data by name, as arrays [length, ...]."""
    assert episode.details
    is_last = np.arange(len(episode.actions)) == len(episode.actions) - 1
    return {
        "observations": take(episode.details.obs, slice(-1)),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminated": is_last & episode.terminated,
        "truncated": is_last & (not episode.terminated),
        "extras": episode.extras,
        "info": episode.details.info,
    }


def _final_observation(episode: Episode) -> PyTree:
    assert episode.details
    return take(episode.details.obs, -1)


def _joined(episodes: Sequence[Episode], discount: float, flatten: bool) -> Episodes:
    from scipy.signal import lfilter

    lengths = np.array([len(episode.actions) for episode in episodes])
    mask = np.arange(lengths.max()) < lengths[:, None]
    parts = [step_arrays(episode) for episode in episodes]
    entries = {key: x[0] for part in parts for key, x in part["info"].items()}
    for part, length in zip(parts, lengths, strict=True):
        gaps = {key: np.full((length, *np.shape(x)), np.nan) for key, x in entries.items()}
        part["info"] = gaps | part["info"]
        part["discounted_returns"] = lfilter([1], [1, -discount], part["rewards"][::-1])[::-1]
        part["mask"] = np.ones(length, bool)

    def join(*columns: np.ndarray) -> np.ndarray:
        flat = np.concatenate(columns)
        if flatten:
            return flat
        padded = np.zeros(mask.shape + flat.shape[1:], flat.dtype)
        padded[mask] = flat
        return padded

    return Episodes(
        **jax.tree.map(join, *parts),
        final_observations=jax.tree.map(lambda *x: np.stack(x), *map(_final_observation, episodes)),
        lengths=lengths,
        returns=np.array([episode.score for episode in episodes]),
    )


def vector_columns(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Splits scalar and vector entries into one column per element, and leaves out the rest."""
    return {
        name if x.ndim == 1 else f"{name}.{index}": column
        for name, x in arrays.items()
        if x.ndim <= 2 and x[0].size <= MAX_COLUMNS
        for index, column in enumerate(x.reshape(len(x), -1).T)
    }


def save_trajectory(episode: Episode, stem: Path) -> None:
    """Writes an episode to `stem`.npz, and its scalar and vector data to `stem`.csv."""
    arrays: dict[str, Any] = by_name(step_arrays(episode))
    final: dict[str, Any] = by_name({"final_observation": _final_observation(episode)})
    np.savez_compressed(f"{stem}.npz", format_version=RESULT_VERSION, **arrays, **final)
    columns = {"step": np.arange(len(episode.actions))} | vector_columns(arrays)
    with stem.with_suffix(".csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


def plot_episode(episode: Episode, path: Path) -> None:
    """Draws an episode's observations, actions, rewards and the agent's extras over time."""
    arrays = step_arrays(episode)
    observed = by_name({"observations": arrays["observations"]})
    images = [x for x in observed.values() if image_axes(x.shape[1:])]
    flat = {k: x.reshape(len(x), -1) for k, x in observed.items() if not image_axes(x.shape[1:])}
    groups = {
        "observations": vector_columns(flat),
        "actions": vector_columns({"actions": episode.actions}),
        "reward": {"reward": episode.rewards},
        "cumulative reward": {"sum": np.cumsum(episode.rewards)},
        **{name: vector_columns({name: x}) for name, x in episode.extras.items()},
    }
    groups = {title: columns for title, columns in groups.items() if columns}
    title = f"episode {episode.number}, return {episode.score:g}"
    draw_episode(title, groups, images[0] if images else None, path)
