"""Reruns the published scores: python -m benchmarks.learning. Run again, it resumes."""

import json
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import tyro

RESULTS = Path(__file__).parent / "results"
EXAMPLES = Path(__file__).parent.parent / "examples"


@dataclass(frozen=True)
class Score:
    experiment: str
    env: str
    steps: int
    seeds: tuple[int, ...] = (1, 2, 3)
    flags: str = ""
    variant: str = ""  # tells apart the folders of one experiment and environment
    teacher: str = ""  # for cloning: the folder of the score whose run plays the demonstrations
    source: str = ""  # for fine-tuning: the folder of the score whose run it starts from
    keep_policy: bool = False
    episodes: int | None = None  # None: the evaluator's default

    @property
    def actions(self) -> str:
        """How it is scored. PPO's scores on these pictures are those of its likeliest actions."""
        fixed = any(name in self.env for name in ("D1Basic", "MiniGrid", "MinAtar"))
        return "deterministic" if fixed and self.experiment.startswith("ppo") else "auto"

    @property
    def module(self) -> str:
        package = "examples" if (EXAMPLES / f"{self.experiment}.py").exists() else "experiments"
        return f"{package}.{self.experiment}"

    @property
    def folder(self) -> Path:
        env = self.env.replace("/", "_")
        return Path(self.experiment, f"{env}-{self.variant}" if self.variant else env)

    def narrowed_to(self, parts: tuple[str, ...]) -> "Score":
        """Keeps the seeds whose folder has one of these parts in it, if any are given."""
        kept = (x for x in self.seeds if any(part in f"{self.folder}/seed{x}" for part in parts))
        return replace(self, seeds=tuple(kept)) if parts else self


_NOT_STICKY = "--env-option sticky_actions=0"
_SMALL_SAC = "--agent.discount 0.98 --agent.network.hidden-sizes 128 128 --agent.network.norm layer"
_HEAVY = f"{_SMALL_SAC} --env-param gravity=15"
FAMILY_TASKS = [
    ("ppo_atari", "D1Basic-v1", 100_000, (1,), ""),
    ("ppo_atari", "CoinrunEasy-v0", 400_000, (1,), ""),
    ("ppo_atari", "StarpilotEasy-v0", 400_000, (1,), ""),
    ("ppo_control", "MiniGrid-DoorKey-5x5-v0", 100_000, (1, 2, 3), ""),
    ("ppo_control", "MetaWorld/Reach-v3", 200_000, (1, 2, 3), ""),
    ("ppo_control", "CartpoleSwingup-v1", 200_000, (1, 2, 3), ""),
    ("ppo_control", "FrozenLake-v1", 100_000, (1, 2, 3), ""),
    ("ppo_control", "highway-fast-v0", 100_000, (1, 2, 3), ""),
]

SCORES = [
    Score("ppo_control", "CartPole-v1", 100_000),
    Score("ppo_control", "Pendulum-v1", 200_000),
    Score("ppo_control", "HalfCheetah-v5", 1_000_000),
    Score("ppo_control", "Hopper-v5", 1_000_000),
    Score("ppo_control", "Walker2d-v5", 1_000_000),
    Score("dqn_control", "CartPole-v1", 100_000),
    Score(
        "dqn_control",
        "CartPole-v1",
        100_000,
        flags="--agent.replay.prioritised",
        variant="prioritised",
    ),
    Score(
        "dqn_control",
        "CartPole-v1",
        100_000,
        flags="--agent.exploration parameter-noise",
        variant="parameter-noise",
    ),
    Score("dqn_control", "Acrobot-v1", 100_000),
    Score("dqn_control", "LunarLander-v3", 300_000),
    *(Score(f"{agent}_control", "Pendulum-v1", 20_000) for agent in ("ddpg", "td3", "sac")),
    *(
        Score(f"{agent}_control", env, steps)
        for agent, steps in (("ddpg", 100_000), ("td3", 100_000), ("sac", 200_000))
        for env in ("HalfCheetah-v5", "Walker2d-v5", "Ant-v5", "dm.walker.walk")
    ),
    Score("sac_control", "Hopper-v5", 200_000),
    *(
        Score(
            "ppo_control",
            "CartPole-v1",
            300_000,
            flags=f"--transform.keep 0 2 --agent.network.memory {memory} --agent.num-minibatches 4",
            variant=f"blind-{memory}",
        )
        for memory in ("lstm", "layer-norm-lstm", "none")
    ),
    Score("trpo_control", "CartPole-v1", 100_000),
    Score(
        "trpo_control", "CartPole-v1", 100_000, flags="--agent.baseline linear", variant="linear"
    ),
    Score("trpo_control", "HalfCheetah-v5", 1_000_000),
    Score("trpo_control", "Hopper-v5", 1_000_000),
    Score("a2c_control", "CartPole-v1", 500_000),
    *(
        Score("a2c_control", "CartPole-v1", 500_000, flags=f"--preset {name}", variant=name)
        for name in ("a3c", "impala")
    ),
    *(
        Score(f"{agent}_control", env, 1_000_000)
        for agent in ("cem", "cma_es")
        for env in ("CartPole-v1", "Swimmer-v5")
    ),
    Score("bc", "CartPole-v1", 20_000, teacher="trpo_control/CartPole-v1"),
    Score("bc", "HalfCheetah-v5", 50_000, teacher="trpo_control/HalfCheetah-v5"),
    Score("hiro_maze", "PointMaze_UMaze-v3", 300_000),
    Score(  # as many environments and gradient steps as HIRO's two levels together
        "td3_control",
        "PointMaze_UMaze-v3",
        300_000,
        flags="--num-envs 16 --agent.replay.steps-per-update 10 --agent.network.norm layer",
    ),
    Score("random_agent", "PointMaze_UMaze-v3", 1000, (1,)),
    Score(
        "hiro_maze",
        "AntMaze",
        3_000_000,
        (1,),
        "--checkpoint-every 2e5 --keep-checkpoints all",
        keep_policy=True,
    ),
    Score("ppo_atari", "Pong", 500_000, (4, 5, 6, 7, 8)),
    Score("ppo_atari", "Breakout", 2_000_000, (1,), episodes=100),
    *(
        Score("ppo_atari", game, 1_000_000, (1,), flags, variant)
        for game in ("Qbert", "BeamRider", "Seaquest")
        for flags, variant in (("", ""), ("--preset cleanrl --schedule-steps 1e7", "cleanrl"))
    ),
    *(
        Score(experiment, env, steps, seeds, "--preset accelerator", "accelerator")
        for experiment, env, steps, seeds in (
            ("ppo_atari", "Pong", 1_000_000, (1,)),
            ("ppo_control", "CartPole-v1", 500_000, (1, 2, 3)),
            ("sac_control", "Pendulum-v1", 20_000, (1, 2, 3)),
        )
    ),
    Score("trpo_atari", "Pong", 1_000_000, (1,)),
    *(
        Score("ddpg_pixels", "CarRacing-v3", 50_000, (1,), f"--algorithm {name}", name)
        for name in ("td3", "sac")
    ),
    *(
        Score("rainbow_atari", game, 100_000, (1,), "--preset atari100k", "atari100k")
        for game in ("MsPacman", "Freeway")
    ),
    Score("xqc_control", "Hopper-v5", 50_000, (1,), "--preset paper --schedule-steps 1e6", "paper"),
    Score(
        "xqc_control", "Hopper-v5", 100_000, (1,), "--preset flash --schedule-steps 1e6", "flash"
    ),
    *(Score("xqc_control", env, 100_000) for env in ("Hopper-v5", "Walker2d-v5")),
    *(
        Score("sac_her", env, steps, seeds, flags, variant)
        for env, steps, seeds in (
            ("FetchReach-v4", 20_000, (1, 2, 3)),
            ("parking-v0", 100_000, (1, 2, 3)),
        )
        for flags, variant in (("", ""), ("--agent.replay.hindsight off", "off"))
    ),
    Score("sac_her", "FetchPush-v4", 200_000, (1,)),
    # These runs end part of the way through the default budget's schedules.
    Score("pqn_atari", "Pong", 500_000, (1,), "--schedule-steps 2e6"),
    Score("impala_atari", "Pong", 500_000, (1,), "--schedule-steps 2.5e6"),
    Score("dqn_atari", "Pong", 150_000, (1,), "--schedule-steps 1e6"),
    Score("ddpg_pixels", "CarRacing-v3", 50_000, (1,), "--schedule-steps 1e5", keep_policy=True),
    # One task of each further family, untuned, beside random play. Procgen may need Qt.
    *(
        score
        for experiment, env, steps, seeds, flags in FAMILY_TASKS
        for score in (
            Score(experiment, env, steps, seeds, flags),
            Score("random_agent", env, 1000, (1,), flags),
        )
    ),
    # With action masks.
    Score("ppo_control", "Taxi", 300_000, flags="--backend gymnasium"),
    Score("dqn_control", "Taxi", 200_000, flags="--backend gymnasium"),
    *(
        score
        for game in ("Game2048-v1", "Knapsack-v1")
        for score in (Score("ppo_control", game, 500_000), Score("random_agent", game, 1000, (1,)))
    ),
    Score("rnd", "MountainCar-v0", 500_000),
    Score("ppo_control", "MountainCar-v0", 500_000),
    # From Earth's gravity to a stronger one.
    Score("sac_control", "HalfCheetah-v5", 40_000, flags=_SMALL_SAC, variant="earth"),
    *(
        Score("sac_control", "HalfCheetah-v5", 10_000, (1, 2, 3), _HEAVY, variant, source=source)
        for variant, source in (("heavy", ""), ("heavy-tuned", "sac_control/HalfCheetah-v5-earth"))
    ),
    # These need the gymnax and playground extras.
    Score("ppo_control", "gymnax/Breakout-MinAtar", 10_000_000, flags=_NOT_STICKY),
    Score("ppo_control", "gymnax/SpaceInvaders-MinAtar", 10_000_000, flags=_NOT_STICKY),
    *(
        Score(f"{agent}_control", f"gymnax/{game}-MinAtar", 1_000_000, flags=_NOT_STICKY)
        for game in ("Breakout", "SpaceInvaders", "Asterix", "Seaquest", "Freeway")
        for agent in ("dqn", "rainbow")
    ),
    Score("pqn_atari", "gymnax/Breakout-MinAtar", 2_000_000, (1,), _NOT_STICKY),
    Score("ppo_control", "playground/CartpoleBalance", 1_000_000),
    # These need the duckietown extra.
    Score("ddpg_pixels", "Duckietown-loop_empty", 50_000, (1,), episodes=20),
    Score(
        "random_agent",
        "Duckietown-loop_empty",
        125,
        (1,),
        "--num-envs 1 --env-option frame_skip=4 --transform.action-low 0",
        episodes=20,
    ),
]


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
    envs: tuple[str, ...] = (),
    experiments: tuple[str, ...] = (),
    only: tuple[str, ...] = (),
    runs: Path = Path("runs/learning"),
    keep: bool = False,
) -> None:
    """Train and evaluate each seed with the experiment's defaults.

    Args:
        envs: Only the scores on these environments.
        experiments: Only the scores of these experiments.
        only: Only the runs whose folder has one of these in it, such as Pong/seed5 or accelerator.
        runs: Where the run folders go.
        keep: Replace the copies in benchmarks/results.
    """
    scores = [
        score
        for score in SCORES
        if score.env in (envs or [score.env])
        and score.experiment in (experiments or [score.experiment])
    ]
    if unknown := {*envs, *experiments} - {x for s in scores for x in (s.env, s.experiment)}:
        known = ", ".join(str(score.folder) for score in SCORES)
        print(f"error: No score for {', '.join(unknown)}. There are: {known}.", file=sys.stderr)
        sys.exit(2)
    scores = [x for score in scores if (x := score.narrowed_to(only)).seeds]
    needed = {x.teacher or x.source for x in scores} - {str(x.folder) for x in scores}
    for score in [x for x in SCORES if str(x.folder) in needed] + scores:
        means = []
        for seed in score.seeds:
            name = score.folder / f"seed{seed}"
            flags: tuple[object, ...] = (
                "--env",
                score.env,
                "--seed",
                seed,
                "--total-steps",
                score.steps,
                *score.flags.split(),
            )
            if score.teacher:  # on another seed than the score's, so that its starts are new
                demos = runs / score.folder / f"demonstrations{seed}"
                recording = "--episodes", 20, "--seed", 2, "--record", demos
                _call("jaxrl", "evaluate", runs / score.teacher / f"seed{seed}", *recording)
                flags += "--demonstrations", demos
            if score.source:
                flags += "--init-from", runs / score.source / f"seed{seed}"
            _call(score.module, *flags, "--run-dir", runs / name)
            scoring = "--episodes", score.episodes, "--actions", score.actions, "--trust"
            result = _call("jaxrl", "evaluate", runs / name, *scoring)
            means.append(float(result["mean_return"]))
            if keep:
                checkpoint = int(result["step"]) if score.keep_policy else None
                publish(runs / name, Path(result["out"]), RESULTS / name, checkpoint)
        seeds = ", ".join(f"{mean:.1f}" for mean in means)
        print(
            f"{score.folder} at {score.steps:,} steps: {statistics.fmean(means):.1f} ({seeds})",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
