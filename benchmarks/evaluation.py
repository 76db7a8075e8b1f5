"""The evaluator's speed, and the memory of a video: python -m benchmarks.evaluation"""

import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro

from benchmarks.records import RESULTS
from benchmarks.replay import resident_gb
from benchmarks.timing import write_json
from jaxrl import evaluate
from jaxrl.core import PyTree, TimeStep
from jaxrl.envs.make import make_pool
from jaxrl.envs.pool import EnvStep
from jaxrl.evaluation.episodes import EpisodeRunner
from jaxrl.evaluation.inference import InferencePolicy
from jaxrl.evaluation.options import EvaluationOptions
from jaxrl.evaluation.players import Choice, PolicyPlayer
from jaxrl.evaluation.saved import load_policy, open_inference_policy

PONG = RESULTS / "ppo_atari/Pong/seed1"
BARE_EVERY, BARE_STEPS = 100, 5


class _BesideABareLoop(PolicyPlayer):
    """The machine's speed drifts, so a plain loop takes short turns all through the games.

    That loop steps a full pool of its own, with one batched call of the policy.
    """

    def __init__(self, inference: InferencePolicy, count: int) -> None:
        super().__init__(inference, seed=0)
        config, agent, policy, _ = load_policy(PONG, "latest", trust=False)
        no, key = jnp.zeros(count, bool), jax.random.key(0)
        carry = agent.init_carry(policy, jnp.arange(count), key)

        def act(policy: PyTree, obs: PyTree) -> jax.Array:
            step = TimeStep(obs, no * 0.0, no, no, no)
            return agent.act(policy, carry, step, key, explore=True)[0]

        self._bare_act, self._bare_pool = (
            partial(jax.jit(act), policy),
            make_pool(config, range(count)),
        )
        self._obs, self._calls = self._bare_pool.reset().obs, 0
        self._bare_act(self._obs).block_until_ready()
        self.bare_steps, self.bare_seconds = 0, 0.0

    def act(self, rows: np.ndarray, outcome: EnvStep) -> Choice:
        self._calls += 1
        if self._calls % BARE_EVERY == 0:
            began = time.perf_counter()
            for _ in range(BARE_STEPS):
                self._obs = self._bare_pool.step(np.asarray(self._bare_act(self._obs))).obs
            self.bare_seconds += time.perf_counter() - began
            self.bare_steps += BARE_STEPS * len(self._obs)
        return super().act(rows, outcome)


def _speed(episodes: int) -> dict[str, float]:
    """The evaluator's time includes making its pool, starting the games and compiling."""
    inference = open_inference_policy(PONG, "latest", "auto", trust=False)
    player = _BesideABareLoop(inference, episodes)
    runner = EpisodeRunner.of(inference.task, None, num_envs=EvaluationOptions.num_envs)
    began = time.perf_counter()
    played = list(runner.play(player, range(episodes)))
    seconds = time.perf_counter() - began - player.bare_seconds
    rate, bare = (
        sum(len(x.actions) for x in played) / seconds,
        player.bare_steps / player.bare_seconds,
    )
    return {"steps_per_second": rate, "bare_steps_per_second": bare, "share": rate / bare}


def _video_peaks(steps: int, kind: str) -> dict[str, float]:
    """The peak of this process so far, and that of this video's encoder, read while it lives."""
    with tempfile.TemporaryDirectory() as out, ThreadPoolExecutor(1) as thread:
        settings = {"max_episode_steps": steps, "video_format": kind, "scale": 2, "out": out}
        work, encoder = thread.submit(evaluate, PONG, episodes=1, **settings), 0.0
        while wait([work], timeout=0.02).not_done:
            encoder = max(encoder, *_encoder_peaks(), 0)
        assert work.result().lengths == [steps]
    return {"python_mb": 1e3 * resident_gb("VmHWM"), "encoder_mb": encoder}


def _encoder_peaks() -> Iterator[float]:
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError, KeyError):  # it has just ended
            status = dict(
                line.split(":\t", 1) for line in path.read_text().splitlines() if "\t" in line
            )
            if status["Name"].startswith("ffmpeg") and int(status["PPid"]) == os.getpid():
                yield int(status["VmHWM"].split()[0]) / 1e3


def _video_memory(short: int) -> dict[str, dict[str, float]]:
    """It comes first, as a process's peak only ever rises."""
    _video_peaks(short, "mp4")  # imports and compiles
    return {
        f"{kind}-{steps}": _video_peaks(steps, kind)
        for steps in (short, 10 * short)
        for kind in ("mp4", "gif")
    }


def main(episodes: int = 100, video_steps: int = 150, out: Path | None = None) -> None:
    """Score the kept Pong run, and draw a video and one ten times as long. Run nothing else.

    Args:
        episodes: Games to score.
        video_steps: The length of the short video.
        out: Also write the results here, as JSON.
    """
    results = _video_memory(video_steps) | {"scoring": _speed(episodes)}
    for name, figures in results.items():
        print(f"{name:10}", *(f"{key} {value:.2f}" for key, value in figures.items()), sep="  ")
    if out:
        write_json(out, results)


if __name__ == "__main__":
    tyro.cli(main)
