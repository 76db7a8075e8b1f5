"""jaxrl watch: a policy plays in a window. It only ever reads the run folder."""

import itertools
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from jaxrl.envs.pool import EnvStep
from jaxrl.evaluation.episodes import EpisodeRunner
from jaxrl.evaluation.inference import InferencePolicy
from jaxrl.evaluation.options import PolicyOptions
from jaxrl.evaluation.players import Choice, PolicyPlayer
from jaxrl.evaluation.saved import at_step, open_inference_policy
from jaxrl.interactive.window import CONTROLS, Closed, Window, WindowOptions, WindowPlayer
from jaxrl.parallel.runtime import find_device, use_compilation_cache
from jaxrl.process.console import say
from jaxrl.runs.checkpoints import Checkpoints

LOOK_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class WatchOptions(WindowOptions, PolicyOptions):
    """Which policy to watch, and how to show it."""

    quality: Literal["fast", "full"] = "fast"
    """Fast draws MuJoCo without shadows and reflections."""

    def __post_init__(self) -> None:
        PolicyOptions.__post_init__(self)
        WindowOptions.__post_init__(self)


class _FollowingPlayer(PolicyPlayer):
    """A player that switches to the run's latest or best policy as soon as there is a new one."""

    def __init__(self, source: Path, options: WatchOptions, window: Window) -> None:
        inference = open_inference_policy(
            source, options.checkpoint, options.actions, options.trust
        )
        super().__init__(inference, options.seed)
        self._source, self._which, self._window = source, options.checkpoint, window
        self._follows = source.is_dir() and options.checkpoint in ("latest", "best")
        self._looked = 0.0
        self._switch_to(inference)

    def act(self, rows: np.ndarray, outcome: EnvStep) -> Choice:
        if self._follows and time.monotonic() - self._looked > LOOK_SECONDS:
            self._looked, step = time.monotonic(), Checkpoints(self._source).choose(self._which)
            if step != self.inference.step and (new := at_step(self.inference, self._source, step)):
                self._switch_to(new)
        return super().act(rows, outcome)

    def _switch_to(self, inference: InferencePolicy) -> None:
        self.inference = inference
        self._window.title = f"jaxrl {inference.task.env}, checkpoint {inference.step}"
        say(f"Playing the policy of step {inference.step:,}.")


def watch(source: Path, options: WatchOptions) -> None:
    """Shows the policy of a run folder or an exported file in a window, computing on the CPU."""
    find_device("cpu", cpu_threads=1)
    use_compilation_cache()
    with closing(Window(options.speed)) as window, suppress(Closed):
        player = _FollowingPlayer(source, options, window)
        runner = EpisodeRunner.of(
            player.inference.task, None, seed=options.seed, render=options.quality
        )
        say(CONTROLS)
        for number in itertools.islice(itertools.count(), options.episodes):
            [episode] = runner.play(WindowPlayer(player, window), [number])
            say(f"Episode {number}: return {episode.score:g} in {len(episode.actions):,} steps.")
