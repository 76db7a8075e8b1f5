"""The tasks of the learning suite, with their budgets and the published scores that count as 1.

A mark is the best score that was published for the agent within the budget. TD3 and XQC are held to
SAC's. The keys of the sources are the manual's. Tasks that any default was ever tuned on are in
the tuning half.
"""

from typing import Literal, NamedTuple, TypeAlias

from jaxrl.runs.migrations import EARLIER_DEFAULTS
from jaxrl.sweeps.grid import as_words

Half: TypeAlias = Literal["tuning", "held-out"]


class Task(NamedTuple):
    env: str
    steps: int
    mark: float
    source: str
    action_repeat: int = 1

    @property
    def flags(self) -> tuple[str, ...]:
        return (
            "--total-steps",
            str(self.steps),
            "--transform.action-repeat",
            str(self.action_repeat),
        )


def earlier_flags(experiment: str) -> list[str]:
    """Those that give an experiment its defaults of release 0.1."""
    return [x for pair in EARLIER_DEFAULTS.get(experiment, {}).items() for x in as_words(*pair)]


def _repeated(env: str, mark: float) -> Task:
    """DeepMind Control as its marks for SAC had it: 200,000 steps of the simulator."""
    return Task(env, 100_000, mark, "D", action_repeat=2)


MILLION = 1_000_000
PPO: dict[Half, list[Task]] = {
    "tuning": [
        Task("CartPole-v1", 100_000, 500, "Z"),
        Task("Pendulum-v1", 100_000, -172, "Z"),
        Task("Acrobot-v1", MILLION, -73.5, "Z"),
        Task("MountainCarContinuous-v0", MILLION, 88.3, "Z"),
        Task("LunarLander-v3", MILLION, 242, "Z"),
        Task("BipedalWalker-v3", MILLION, 300, "R"),
        Task("HalfCheetah-v5", MILLION, 5819, "Z"),
        Task("Hopper-v5", MILLION, 2609, "T"),
        Task("Walker2d-v5", MILLION, 3589, "T"),
        Task("Ant-v5", MILLION, 3258, "T"),
        Task("Swimmer-v5", MILLION, 282, "Z"),
        Task("WalkerWalk-v1", MILLION, 393, "C"),
    ],
    "held-out": [
        Task("FrozenLake-v1", 100_000, 0.7, "R"),
        Task("Taxi-v3", 300_000, 8, "R"),
        Task("MountainCar-v0", MILLION, -110, "Z"),
        Task("LunarLanderContinuous-v3", MILLION, 271, "Z"),
        Task("Humanoid-v5", MILLION, 787, "T"),
        Task("Reacher-v5", MILLION, -4.1, "T"),
        Task("InvertedDoublePendulum-v5", MILLION, 9231, "T"),
        Task("CartpoleSwingup-v1", MILLION, 641, "C"),
        Task("CheetahRun-v1", MILLION, 433, "C"),
        Task("ReacherEasy-v1", MILLION, 626, "C"),
        Task("FingerSpin-v1", MILLION, 590, "C"),
        Task("BallInCupCatch-v1", MILLION, 901, "C"),
    ],
}
SAC: dict[Half, list[Task]] = {
    "tuning": [
        Task("Pendulum-v1", 20_000, -157, "Z"),
        Task("MountainCarContinuous-v0", 50_000, 94.7, "Z"),
        Task("HalfCheetah-v5", 200_000, 7679, "S"),
        Task("Hopper-v5", 200_000, 2342, "S"),
        Task("Walker2d-v5", 200_000, 1946, "S"),
        Task("Ant-v5", 200_000, 2296, "S"),
        _repeated("WalkerWalk-v1", 923),
    ],
    "held-out": [
        Task("Humanoid-v5", 200_000, 994, "S"),
        _repeated("CartpoleSwingup-v1", 842),
        _repeated("CheetahRun-v1", 574),
        _repeated("ReacherEasy-v1", 715),
        _repeated("FingerSpin-v1", 807),
        _repeated("BallInCupCatch-v1", 968),
    ],
}
DQN: dict[Half, list[Task]] = {
    "tuning": [
        Task("CartPole-v1", 50_000, 500, "Z"),
        Task("Acrobot-v1", 100_000, -76.6, "Z"),
        Task("LunarLander-v3", 100_000, 154, "Z"),
    ],
    "held-out": [
        Task("FrozenLake-v1", 100_000, 0.7, "R"),
        Task("MountainCar-v0", 120_000, -101, "Z"),
        Task("Taxi-v3", 200_000, 8, "R"),
    ],
}
TASKS = {
    "ppo_control": PPO,
    "sac_control": SAC,
    "td3_control": SAC,
    "xqc_control": SAC,
    "dqn_control": DQN,
}
PEERS = {"ppo_control": ("stable_baselines3", "ppo"), "sac_control": ("sbx", "sac")}
