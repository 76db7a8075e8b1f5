"""Reruns the published scores: python -m benchmarks.learning. Run again, it resumes."""

import json
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

RESULTS = Path(__file__).parent / "results"


@dataclass(frozen=True)
class Score:
    experiment: str
    steps: int
    seeds: tuple[int, ...] = (1, 2, 3)
    keep_policy: bool = False


SCORES = {
    "CartPole-v1": Score("ppo_control", 100_000),
    "Pendulum-v1": Score("ppo_control", 200_000),
    "HalfCheetah-v5": Score("ppo_control", 1_000_000),
    "Hopper-v5": Score("ppo_control", 1_000_000),
    "Walker2d-v5": Score("ppo_control", 1_000_000),
    "Pong": Score("ppo_atari", 512_000, seeds=(1,), keep_policy=True),
}


def _call(*args: object) -> dict[str, str]:
    command = [sys.executable, "-m", *map(str, args), "--json"]
    return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def publish(run_dir: Path, evaluation: Path, target: Path, checkpoint: int | None) -> None:
    """Copy a run's config, logs and score, and the policy of one checkpoint if it is named."""
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(evaluation, target / "evaluation/001")
    for name in "config.json", "episodes.csv", "metrics.jsonl":
        shutil.copy(run_dir / name, target)
    if checkpoint is not None:
        folder = f"checkpoints/{checkpoint}"
        shutil.copytree(run_dir / folder, target / folder, ignore=shutil.ignore_patterns("learner"))


def main(
    envs: tuple[str, ...] = tuple(SCORES), runs: Path = Path("runs/learning"), keep: bool = False
) -> None:
    """Train and evaluate each seed with the experiment's defaults.

    Args:
        envs: Which scores to rerun.
        runs: Where the run folders go.
        keep: Replace the copies in benchmarks/results.
    """
    if unknown := {*envs} - {*SCORES}:
        print(
            f"error: No score for {', '.join(unknown)}. Try {', '.join(SCORES)}.", file=sys.stderr
        )
        sys.exit(2)
    for env in envs:
        score, means = SCORES[env], []
        for seed in score.seeds:
            name = Path(score.experiment, env, f"seed{seed}")
            flags = "--env", env, "--seed", seed, "--total-steps", score.steps
            _call(f"experiments.{score.experiment}", *flags, "--run-dir", runs / name)
            result = _call("jaxrl", "evaluate", runs / name)
            means.append(float(result["mean_return"]))
            if keep:
                checkpoint = int(result["step"]) if score.keep_policy else None
                publish(runs / name, Path(result["out"]), RESULTS / name, checkpoint)
        seeds = ", ".join(f"{mean:.1f}" for mean in means)
        print(
            f"{env} at {score.steps:,} steps: {statistics.fmean(means):.1f} ({seeds})", flush=True
        )


if __name__ == "__main__":
    tyro.cli(main)
