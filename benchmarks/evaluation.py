"""The evaluator's speed, and the memory of a video: python -m benchmarks.evaluation"""

import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro

from benchmarks.learning import RESULTS
from jaxrl import evaluate
from jaxrl.core import PyTree, TimeStep
from jaxrl.envs.make import make_pool
from jaxrl.evaluation.saved import load_policy

PONG = RESULTS / "ppo_atari/Pong/seed1"
BARE_ENVS, BARE_STEPS = 50, 200


def _bare_loop() -> Callable[[], float]:
    """What times one pool and one batched policy in a plain loop, in steps per second."""
    config, agent, policy, _ = load_policy(PONG, "latest", trust=False)
    no, key = jnp.zeros(BARE_ENVS, bool), jax.random.key(0)
    carry = agent.init_carry(policy, jnp.arange(BARE_ENVS), key)

    @jax.jit
    def act(policy: PyTree, obs: PyTree, time: int) -> jax.Array:
        step = TimeStep(obs, no * 0.0, no, no, no)
        return agent.act(policy, carry, step, jax.random.fold_in(key, time), explore=True)[0]

    def measure() -> float:
        with closing(make_pool(config, range(BARE_ENVS))) as pool:
            obs = pool.reset().obs
            act(policy, obs, 0).block_until_ready()
            began = time.perf_counter()
            for step in range(BARE_STEPS):
                obs = pool.step(np.asarray(act(policy, obs, step))).obs
            return BARE_ENVS * BARE_STEPS / (time.perf_counter() - began)

    return measure


def _speed(episodes: int) -> dict[str, float]:
    """The bare loop is timed on both sides of the evaluation, as the machine's speed drifts."""
    bare = _bare_loop()
    before = bare()
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        result = evaluate(PONG, episodes=episodes, out=out)
        rate = sum(result.lengths) / (time.perf_counter() - began)
    after = bare()
    return {
        "mean_return": result.mean_return,
        "steps_per_second": rate,
        "bare_before": before,
        "bare_after": after,
        "share": rate / (before + after) * 2,
    }


def _video_peaks(steps: int, kind: str) -> dict[str, float]:
    """Runs in a new process. The encoder's peak is its own, read while it lives."""
    with tempfile.TemporaryDirectory() as out, ThreadPoolExecutor(1) as thread:
        settings = {"max_episode_steps": steps, "video_format": kind, "scale": 2, "out": out}
        work, encoder = thread.submit(evaluate, PONG, episodes=1, **settings), 0.0
        while wait([work], timeout=0.02).not_done:
            encoder = max(encoder, *_encoder_peaks(), 0)
        assert work.result().lengths == [steps]
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return {"python_mb": own, "encoder_mb": encoder}


def _encoder_peaks() -> Iterator[float]:
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError, KeyError):  # it has just ended
            status = dict(
                line.split(":\t", 1) for line in path.read_text().splitlines() if "\t" in line
            )
            if status["Name"].startswith("ffmpeg") and int(status["PPid"]) == os.getpid():
                yield int(status["VmHWM"].split()[0]) / 1e3


def main(episodes: int = 100, video_steps: int = 150, out: Path | None = None) -> None:
    """Score the kept Pong run, and draw a video and one ten times as long. Run nothing else.

    Args:
        episodes: Games to score.
        video_steps: The length of the short video.
        out: Also write the results here, as JSON.
    """
    results = {"scoring": _speed(episodes)}
    for kind in "mp4", "gif":
        for steps in video_steps, 10 * video_steps:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[f"{kind}-{steps}"] = process.submit(_video_peaks, steps, kind).result()
    for name, figures in results.items():
        print(f"{name:10}", *(f"{key} {value:.2f}" for key, value in figures.items()), sep="  ")
    if out:
        out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
