"""Stores tiny runs, demonstrations and an export, and what the installed jaxrl makes of them.

With a release installed: python tests/release/store.py tests/release/<its commit>.tar.xz
It uses public commands only. expected.json holds each run's command line and scores, and the
logs with which that release went on from it.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

SHARED = "--keep-checkpoints 1 --checkpoint-every 1e9 --no-tensorboard"
SCORING = "--episodes 3 --max-episode-steps 120"
REPLAY = "--agent.replay.capacity 1000 --agent.replay.warm-up-steps 40 --agent.replay.batch-size 8"
# The experiment and its flags, and the steps that are stored. As many again are logged.
RUNS = {
    "ppo-cnn": (
        "ppo_atari --env Pong --num-envs 2 --agent.rollout-length 8 --agent.epochs 1 "
        "--agent.network.hidden-sizes 4 --transform.resize 36 36",
        32,
    ),
    "ppo-lstm": (
        "ppo_control --env CartPole --num-envs 4 --lag 1 --agent.rollout-length 16 "
        "--agent.epochs 2 --agent.num-minibatches 2 --agent.network.hidden-sizes 8 "
        "--agent.network.memory lstm --agent.network.memory-size 8",
        128,
    ),
    "dqn": (
        "dqn_control --env CartPole --agent.rollout-length 10 --agent.replay.prioritised "
        f"--agent.optimiser rmsprop --agent.network.hidden-sizes 8 {REPLAY}",
        120,
    ),
    "sac": (
        "sac_control --env Pendulum --agent.rollout-length 20 --agent.network.hidden-sizes 8 "
        f"{REPLAY}",
        80,
    ),
    "cma-es": (
        "cma_es_control --env CartPole --num-envs 6 --agent.rollout-length 20 "
        "--evaluate-every None",
        240,
    ),
}


def python(arguments: str) -> str:
    command = [sys.executable, "-m", *arguments.split()]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def scores(source: str) -> list[float]:
    out = tempfile.mkdtemp(dir="..")
    return json.loads(python(f"jaxrl evaluate {source} {SCORING} --out {out} --json"))["returns"]


def store_run(name: str, flags: str, steps: int) -> dict:
    command = f"experiments.{flags} {SHARED} --schedule-steps 1000 --log-every {steps}"
    python(f"{command} --total-steps {steps} --run-dir {name}")
    later = shutil.copytree(name, Path("..", name))
    python(f"{command} --total-steps {2 * steps} --run-dir {later}")
    return {
        "command": command,
        "steps": steps,
        "returns": scores(name),
        "later_metrics": json.loads((later / "metrics.jsonl").read_text().splitlines()[-1]),
        "later_episodes": (later / "episodes.csv").read_text(),
    }


def main(archive: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch, "stored")).mkdir()
        os.chdir(root)
        runs = {name: store_run(name, *settings) for name, settings in RUNS.items()}
        python(f"jaxrl evaluate ppo-lstm {SCORING} --out ../recorded --record demonstrations")
        python("jaxrl export ppo-lstm --out policy.zip")
        expected = {"scoring": SCORING, "runs": runs, "exported_returns": scores("policy.zip")}
        Path("expected.json").write_text(json.dumps(expected, indent=2))
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(
                ".", filter=lambda entry: entry.replace(uname="", gname="", mtime=0, deep=False)
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
