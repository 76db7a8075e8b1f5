"""Scores a saved run, and keeps the result in a new folder."""

import itertools
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import jax

from jaxrl.envs import ant_maze, ids
from jaxrl.envs.registry import is_atari
from jaxrl.envs.task import MAX_EPISODE_STEPS
from jaxrl.errors import InputError, require, require_range
from jaxrl.evaluation.episodes import play_episodes
from jaxrl.evaluation.saved import load_policy
from jaxrl.evaluation.video import require_drawable, write_video
from jaxrl.runs.checkpoints import CheckpointName
from jaxrl.runs.folder import FORMAT_VERSION, as_json
from jaxrl.training import stored
from jaxrl.training.config import MAX_ENVS
from jaxrl.training.devices import DeviceName, describe_device, find_device
from jaxrl.training.display import say

DEFAULT_CAP = 27_000


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    episodes: int | None = None
    """None is 100, or 20 on Atari, or 3 with --video."""
    checkpoint: CheckpointName = "latest"
    """The latest, the best by recent training games, or a kept step."""
    actions: Literal["auto", "deterministic", "sampled"] = "auto"
    """Auto gives Q-learners their evaluation epsilon. Other agents sample on Atari only."""
    max_episode_steps: int | None = None
    """Stop an episode here. None is the run's own --max-episode-steps, or else 27,000."""
    seed: int = 0
    """With its number, determines each episode."""
    num_envs: int = 50
    """Episodes played at once. The results do not depend on it."""
    video: bool = False
    """Write an mp4 of each episode."""
    fps: float | None = None
    """Frames per second of the videos; None is real time."""
    out: str | None = None
    """A new or empty folder for the result; None makes one under RUN_DIR/evaluation."""
    device: DeviceName = "auto"
    """Auto takes an accelerator if JAX finds one."""
    trust: bool = False
    """Import the agent, wrapper or environment module that the run folder names."""

    def __post_init__(self) -> None:
        require_range(self, "episodes max_episode_steps", 1, 2**31 - 1)
        require_range(self, "num_envs", 1, MAX_ENVS)
        require_range(self, "seed", 0)
        require_range(self, "fps", 0.1, 1000)


@dataclass(frozen=True, kw_only=True)
class EvaluationResult:
    """The content of result.json, where the paths are relative to that file."""

    format_version: int = FORMAT_VERSION
    env: str
    step: int
    seed: int
    actions: str
    max_episode_steps: int
    mean_return: float
    std_return: float
    capped: int  # episodes that max_episode_steps stopped
    success_rate: float | None  # at the last step; None if the environment does not say
    returns: list[float]
    lengths: list[int]
    videos: list[str]
    out: str


def evaluate(run_dir: str | Path, **settings: Any) -> EvaluationResult:
    """Play whole games and report their raw scores. `settings` are `EvaluationOptions`' fields."""
    options = stored.checked(EvaluationOptions(**settings), EvaluationOptions)
    run_dir, device = Path(run_dir).expanduser(), find_device(options.device)
    with jax.default_device(device):
        saved = load_policy(run_dir, options.checkpoint, options.trust)
        task, atari = saved.config, is_atari(saved.config.env)
        count = options.episodes or (3 if options.video else 20 if atari else 100)
        auto = options.actions == "auto"
        epsilon = saved.agent.plan.evaluation_epsilon if auto else None
        # On Atari, a fixed policy can loop forever.
        explore = atari and epsilon is None if auto else options.actions == "sampled"
        actions = "sampled" if explore else "epsilon-greedy" if epsilon else "deterministic"
        cap = options.max_episode_steps or task.max_episode_steps or DEFAULT_CAP
        if task.max_episode_steps:  # the cap takes its place, and counts what it stops
            task = replace(task, max_episode_steps=min(cap + 1, MAX_EPISODE_STEPS))
        task = replace(task, env_option=task.env_option + ant_maze.for_evaluation(task))
        saved = saved._replace(config=task)
        if options.video:
            require_drawable(task)
        out = _output_folder(run_dir, options.out)
        say(f"Device: {describe_device(device)}")
        say(f"Environment: {ids.describe(replace(task, max_episode_steps=cap))}")
        say(f"Playing {count} whole episodes at step {saved.step:,}, with {actions} actions.")
        returns: list[float] = []
        lengths, videos, successes, capped = [], [], [], 0
        for episode in play_episodes(
            saved,
            count=count,
            num_envs=options.num_envs,
            seed=options.seed,
            explore=explore,
            epsilon=epsilon or 0.0,
            max_steps=cap,
        ):
            if options.video:
                videos.append(f"episode-{len(returns):03}.mp4")
                say(f"Drawing {videos[-1]}: {len(episode.actions):,} steps.")
                write_video(task, episode, out / videos[-1], options.fps)
            returns.append(episode.score)
            lengths.append(len(episode.actions))
            capped += episode.capped
            successes.append(episode.success)
    result = EvaluationResult(
        env=task.env,
        step=saved.step,
        seed=options.seed,
        actions=actions,
        max_episode_steps=cap,
        mean_return=statistics.fmean(returns),
        std_return=statistics.pstdev(returns),
        capped=capped,
        success_rate=successes.count(True) / count if set(successes) != {None} else None,
        returns=returns,
        lengths=lengths,
        videos=videos,
        out=".",
    )
    (out / "result.json").write_bytes(as_json(result))
    return replace(result, videos=[str(out / name) for name in videos], out=str(out))


def _output_folder(run_dir: Path, asked: str | None) -> Path:
    try:
        if asked is None:
            return _new_numbered_folder(run_dir / "evaluation")
        out = Path(asked).expanduser()
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write the result ({error}). Choose another --out.") from error
    require(not any(out.iterdir()), f"{out} is not empty. Choose a new or empty --out.")
    return out


def _new_numbered_folder(parent: Path) -> Path:
    parent.mkdir(exist_ok=True)
    for number in itertools.count(1):
        try:
            (parent / f"{number:03}").mkdir()
            break
        except FileExistsError:
            continue
    return parent / f"{number:03}"
