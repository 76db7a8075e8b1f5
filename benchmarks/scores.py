"""Every score in the manual: how it is trained and scored, and the table that shows it."""

from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.suite_tasks import earlier_flags

EXAMPLES = Path(__file__).parent.parent / "examples"


@dataclass(frozen=True)
class Score:
    experiment: str
    env: str
    steps: int
    seeds: tuple[int, ...] = (1, 2, 3)
    flags: str = ""
    variant: str = ""  # tells apart the scores of one experiment and environment
    label: str = ""  # the variant in words, where its name says too little
    published: str = ""  # others' figures, with the keys that the manual gives their sources
    teacher: str = ""  # for cloning: the name of the score whose run plays the demonstrations
    data: str = ""  # the run, under the same folder, whose replay is the data set
    is_offline: bool = False  # `steps` are updates
    source: str = ""  # for fine-tuning: the name of the score whose run it starts from
    keep_policy: bool = False
    episodes: int | None = None  # None: the evaluator's default

    @property
    def name(self) -> str:
        """Such as ppo_atari/Qbert-cleanrl. Its runs are NAME/seed1 and so on."""
        env = self.env.replace("/", "_").replace(":", "_")
        return f"{self.experiment}/{env}" + (f"-{self.variant}" if self.variant else "")

    @property
    def actions(self) -> str:
        """How it is scored. PPO's scores on these pictures are those of its likeliest actions.

        On Procgen those get stuck, so there it samples, as it does on Atari.
        """
        fixed = any(name in self.env for name in ("D1Basic", "MiniGrid", "MinAtar"))
        return "deterministic" if fixed and self.experiment.startswith("ppo") else "auto"

    def run(self, seed: int) -> str:
        return f"{self.name}/seed{seed}"

    def demonstrations(self, seed: int, runs: Path) -> Path:
        return runs / self.name / f"demonstrations{seed}"

    def command(self, seed: int, runs: Path) -> list[str]:
        """What follows `python -m` to train one seed in a folder under `runs`."""
        package = "examples" if (EXAMPLES / f"{self.experiment}.py").exists() else "experiments"
        words = [f"{package}.{self.experiment}", "--env", self.env, "--seed", str(seed)]
        budget = "--total-updates" if self.is_offline else "--total-steps"
        words += [budget, str(self.steps), *self.flags.split()]
        if self.data:
            words += ["--dataset", str(runs / self.data)]
        if self.teacher:
            words += ["--demonstrations", str(self.demonstrations(seed, runs))]
        if self.source:
            words += ["--init-from", str(runs / self.source / f"seed{seed}")]
        return [*words, "--run-dir", str(runs / self.run(seed))]

    def narrowed_to(self, parts: tuple[str, ...]) -> "Score":
        """Keeps the seeds whose run has one of these parts in its name, if any are given."""
        kept = (x for x in self.seeds if any(part in self.run(x) for part in parts))
        return replace(self, seeds=tuple(kept)) if parts else self


def _preset(name: str, score: Score) -> Score:
    flags = f"--preset {name} {score.flags}".strip()
    return replace(score, flags=flags, variant=name)


ONCE = (1,)

ATARI = [
    Score("ppo_atari", "Pong", 500_000, (21, 22, 23, 24, 25), published="20.4 at 10M (C)"),
    _preset("accelerator", Score("ppo_atari", "Pong", 1_000_000, ONCE)),
    Score("trpo_atari", "Pong", 1_000_000, ONCE),
    *(
        Score(experiment, "Pong", steps, ONCE, f"--schedule-steps {schedule}", published=published)
        for experiment, steps, schedule, published in (
            ("impala_atari", 500_000, "2.5e6", "20.4 at 50M (Espeholt et al. 2018)"),
            ("dqn_atari", 150_000, "1e6", "20.3 at 10M (C), 19.8 at 900k (T)"),
            ("pqn_atari", 500_000, "2e6", "20.5 at 10M (C)"),
        )
    ),
    Score("ppo_atari", "Breakout", 2_000_000, (2,), published="about 38 to 55 (C)", episodes=100),
    *(
        _preset(
            "cleanrl",
            Score(
                "ppo_atari",
                game,
                1_000_000,
                ONCE,
                "--schedule-steps 1e7",
                published=f"random {random}",
            ),
        )
        for game, random in (("Qbert", 164), ("BeamRider", 364), ("Seaquest", 68))
    ),
    _preset(
        "atari100k",
        Score(
            "rainbow_atari",
            "MsPacman",
            74_648,
            (1, 2),
            "--schedule-steps 1e5",
            published="1,204 at 100k (H), random 307",
        ),
    ),
]


def _minatar(experiment: str, game: str, steps: int, published: str = "") -> Score:
    flags = "--env-option sticky_actions=0"
    return Score(experiment, f"gymnax/{game}-MinAtar", steps, flags=flags, published=published)


MINATAR = [  # these need the gymnax extra
    *(
        _minatar(experiment, game, 1_000_000)
        for game in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
        for experiment in ("rainbow_control", "dqn_control")
    ),
    _minatar("ppo_control", "Breakout", 10_000_000, "about 40 (PureJaxRL), 28 (G)"),
    _minatar("ppo_control", "SpaceInvaders", 10_000_000, "131 (G)"),
    replace(_minatar("pqn_atari", "Breakout", 2_000_000), seeds=ONCE),
]


CARTPOLE = "CartPole-v1"
CLASSIC = [
    _preset("accelerator", Score("ppo_control", CARTPOLE, 500_000)),
    Score("trpo_control", CARTPOLE, 100_000, published="500 (Z)"),
    Score(
        "trpo_control",
        CARTPOLE,
        100_000,
        flags="--agent.baseline linear",
        variant="linear",
        label="linear baseline",
    ),
    Score("a2c_control", CARTPOLE, 500_000, published="500 (Z)"),
    *(_preset(name, Score("a2c_control", CARTPOLE, 500_000)) for name in ("a3c", "impala")),
    Score("dqn_control", CARTPOLE, 100_000, published="500 at 50k (Z)"),
    *(
        Score("dqn_control", CARTPOLE, 100_000, flags=flags, variant=variant)
        for flags, variant in (
            ("--agent.replay.prioritised", "prioritised"),
            ("--agent.exploration parameter-noise", "parameter-noise"),
        )
    ),
    Score("cem_control", CARTPOLE, 1_000_000),
    Score("cma_es_control", CARTPOLE, 1_000_000),
    *(
        Score(
            "ppo_control",
            CARTPOLE,
            300_000,
            flags=f"--transform.keep 0 2 --agent.network.memory {memory} --agent.num-minibatches 4",
            variant=f"blind-{memory}",
            label=f"blind, {label}",
        )
        for memory, label in (
            ("lstm", "LSTM"),
            ("layer-norm-lstm", "layer-norm LSTM"),
            ("none", "no memory"),
        )
    ),
    Score("ddpg_control", "Pendulum-v1", 20_000, published="-152 (Z)"),
    _preset("accelerator", Score("sac_control", "Pendulum-v1", 20_000)),
    Score("ppo_control", "MountainCar-v0", 500_000),
    Score("rnd", "MountainCar-v0", 500_000),
    Score("dqn_control", "LunarLander-v3", 300_000),
]

MUJOCO = [
    Score("ddpg_control", "Ant-v5", 100_000),
    Score("ddpg_control", "HalfCheetah-v5", 100_000, published="about 3,700 (C)"),
    Score("trpo_control", "HalfCheetah-v5", 1_000_000, published="1,785 (Z), 4,471 (T)"),
    Score("xqc_control", "Walker2d-v5", 100_000, published="3,612 (X), SAC 690 (S)"),
    Score("trpo_control", "Hopper-v5", 1_000_000, published="3,618 (Z), 2,046 (T)"),
    Score("xqc_control", "Hopper-v5", 100_000, published="2,828 (X), SAC 1,103 (S)"),
    _preset(
        "paper",
        Score(
            "xqc_control",
            "Hopper-v5",
            33_047,
            flags="--schedule-steps 1e6",
            published="2,735 at 50k (X)",
        ),
    ),
    Score("cem_control", "Swimmer-v5", 1_000_000),
    Score("cma_es_control", "Swimmer-v5", 1_000_000),
]

PIXELS = [
    Score("ddpg_pixels", "CarRacing-v3", 50_000, ONCE, "--schedule-steps 1e5", keep_policy=True),
    *(
        Score("ddpg_pixels", "CarRacing-v3", 50_000, ONCE, f"--algorithm {name}", name)
        for name in ("td3", "sac")
    ),
    Score("ddpg_pixels", "Duckietown-loop_empty", 50_000, ONCE, episodes=20),  # needs its extra
    Score("ppo_atari", "D1Basic-v1", 100_000, ONCE),
    *(  # Procgen may need Qt
        _preset("procgen", Score("ppo_atari", game, steps, (2,), published=published))
        for game, steps, published in (
            ("CoinrunEasy-v0", 933_888, "7.0 at 1M (P)"),
            ("StarpilotEasy-v0", 1_000_000, "8.6 (P)"),
        )
    ),
]


def _short(experiment: str, preset: str, env: str, steps: int, flags: str = "") -> Score:
    return _preset(preset, Score(experiment, env, steps, ONCE, flags))


# Short runs of the presets that no other table has. They show only that each one learns.
PRESETS = [
    _short("ppo_atari", "paper", "Breakout", 500_000),
    _short("impala_atari", "paper", "Breakout", 750_000),
    _short("impala_atari", "accelerator", "Breakout", 500_000),
    _short("impala_atari", "a3c", "Breakout", 500_000),
    _short("pqn_atari", "paper", "Breakout", 500_000),
    _short("pqn_atari", "accelerator", "Breakout", 500_000),
    _short("dqn_atari", "paper", "Breakout", 800_000, "--schedule-steps 3e5"),
    _short("dqn_atari", "ram", "Breakout", 300_000),
    _short("dqn_atari", "accelerator", "Breakout", 300_000),
    Score("rainbow_atari", "Breakout", 200_000, ONCE),
    _short("rainbow_atari", "paper", "Breakout", 200_000),
    replace(
        _short("impala_atari", "a3c", "Qbert", 750_000, "--schedule-steps 5e7"),
        published="random 164",
    ),
    _short("ppo_control", "paper", "Pendulum-v1", 300_000),
    _short("sac_control", "paper", "Pendulum-v1", 20_000),
    _short("td3_control", "paper", "Pendulum-v1", 30_000),
    _short("ddpg_control", "paper", "Pendulum-v1", 30_000),
    _short("xqc_control", "flash", "Pendulum-v1", 14_000),
]

GOALS = [
    Score("sac_her", "FetchReach-v4", 20_000, published="-1.66 (Z, TQC)"),
    Score("sac_her", "parking-v0", 100_000),
    Score("sac_her", "FetchPush-v4", 200_000, ONCE),
    Score("ppo_control", "MetaWorld/Reach-v3", 200_000),
    Score("hiro_maze", "PointMaze_UMaze-v3", 300_000),
    Score(  # as many environments and gradient steps as HIRO's two levels together
        "td3_control",
        "PointMaze_UMaze-v3",
        300_000,
        flags="--num-envs 16 --agent.replay.steps-per-update 10 --agent.network.norm layer",
    ),
    Score(
        "hiro_maze",
        "AntMaze",
        3_000_000,
        ONCE,
        "--checkpoint-every 2e5 --keep-checkpoints all",
        published="99%, the best within 10M (Nachum et al. 2018, their maze)",
        keep_policy=True,
    ),
]

DISCRETE = [
    Score("ppo_control", "Taxi", 300_000, flags="--backend gymnasium"),
    Score("dqn_control", "Taxi", 200_000, flags="--backend gymnasium"),
    Score("ppo_control", "Game2048-v1", 500_000),
    Score("ppo_control", "Knapsack-v1", 500_000),
    Score("ppo_control", "MiniGrid-DoorKey-5x5-v0", 100_000),
    Score("ppo_control", "highway-fast-v0", 100_000),
]

_SMALL_SAC = "--agent.discount 0.98 --agent.network.hidden-sizes 128 128 --agent.network.norm layer"
_EARTH = Score("sac_control", "HalfCheetah-v5", 40_000, flags=_SMALL_SAC, variant="earth")
_HEAVY = replace(_EARTH, steps=10_000, flags=f"{_SMALL_SAC} --env-param gravity=15")
TRANSFER = [
    _preset("atari", Score("bc", "Breakout", 20_000, (2,), teacher="ppo_atari/Breakout")),
    Score("bc", CARTPOLE, 20_000, teacher="trpo_control/CartPole-v1"),
    Score("bc", "HalfCheetah-v5", 50_000, teacher="trpo_control/HalfCheetah-v5"),
    _EARTH,
    replace(_HEAVY, variant="heavy-tuned", label="heavy, fine-tuned", source=_EARTH.name),
    replace(_HEAVY, variant="heavy", label="heavy, from scratch"),
]


def _offline(env: str, steps: int) -> list[Score]:
    """SAC's run up to about a third of an expert's score, and what learns from its replay."""
    flags = " ".join(earlier_flags("sac_control"))
    source = Score("sac_control", env, steps, (11,), flags, "replay", "that made the data")
    clone = Score(
        "bc", env, 200_000, data=source.run(11), is_offline=True, variant="replay", label=" "
    )
    rebrac = replace(clone, experiment="rebrac_offline", variant="", label="")
    td3_bc = replace(rebrac, flags="--preset td3-bc", variant="td3-bc")
    return [source, clone, replace(rebrac, experiment="iql_offline"), rebrac, td3_bc]


_SHORT = Score("sac_control", "Walker2d-v5", 30_000, variant="short", label="alone")
OFFLINE = [
    *_offline("Hopper-v5", 50_000),
    *_offline("Walker2d-v5", 75_000),
    *(
        _preset(
            "online",
            replace(
                _SHORT,
                experiment=experiment,
                label="online, from its offline run",
                data="sac_control/Walker2d-v5-replay/seed11",
                source=f"{experiment}/Walker2d-v5",
            ),
        )
        for experiment in ("iql_offline", "rebrac_offline")
    ),
    _SHORT,
    replace(
        _SHORT, variant="guided", label="guided by a data set", teacher="iql_offline/Walker2d-v5"
    ),
]


def _with_and_without_memory(score: Score) -> list[Score]:
    remembering = f"{score.flags} --agent.network.memory lstm"
    return [
        replace(score, flags=remembering, variant="lstm", label="LSTM"),
        replace(score, variant="forgetful", label="no memory"),
    ]


MEMORY = [
    *_with_and_without_memory(
        Score("dqn_control", CARTPOLE, 100_000, flags="--transform.keep 0 2")
    ),
    *_with_and_without_memory(
        Score("sac_control", "Pendulum-v1", 20_000, flags="--transform.keep 0 1")
    ),
    *_with_and_without_memory(
        Score(
            "dqn_control",
            "popgym:popgym-RepeatPreviousEasy-v0",
            200_000,
            flags="--agent.discount 0.5 --agent.n-steps 1",
        )
    ),
]

SPREAD = "mpe2.simple_spread_v4:parallel_env"
PLAYERS = [
    Score("ppo_selfplay", "TicTacToe-v1", 5_000_000, episodes=1000),
    Score("ppo_selfplay", "ConnectFour-v1", 5_000_000, episodes=1000),
    Score("ppo_control", SPREAD, 1_500_000),
]

# Each stands beside the first score on its environment.
RANDOM_PLAY = [
    *(
        Score("random_agent", env, 1000, ONCE)
        for env in (
            "Breakout",
            "Pendulum-v1",
            "D1Basic-v1",
            "CoinrunEasy-v0",
            "StarpilotEasy-v0",
            "MetaWorld/Reach-v3",
            "PointMaze_UMaze-v3",
            "Game2048-v1",
            "Knapsack-v1",
            "MiniGrid-DoorKey-5x5-v0",
            "highway-fast-v0",
            SPREAD,
        )
    ),
    Score(  # with the trained car's forward-only wheels
        "random_agent",
        "Duckietown-loop_empty",
        125,
        ONCE,
        "--num-envs 1 --env-option frame_skip=4 --transform.action-low 0",
        episodes=20,
    ),
]

# The manual's tables by name. A list has a row for each score. A grid has a row for each
# environment, and a column for each experiment.
LISTS = {
    "presets": PRESETS,
    "atari": ATARI,
    "classic": CLASSIC,
    "mujoco": MUJOCO,
    "pixels": PIXELS,
    "goals": GOALS,
    "discrete": DISCRETE,
    "transfer": TRANSFER,
    "offline": OFFLINE,
    "memory": MEMORY,
    "players": PLAYERS,
}
GRIDS = {"minatar": MINATAR}

SCORES = {x.name: x for table in (*GRIDS.values(), *LISTS.values(), RANDOM_PLAY) for x in table}
