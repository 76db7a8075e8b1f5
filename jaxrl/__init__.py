"""Reinforcement learning with EnvPool's environments and compiled JAX agents."""

import sys

if sys.platform == "win32":  # jaxrl relies on POSIX signals, locks and limits
    raise ImportError(
        "jaxrl does not run on Windows itself. Install WSL (wsl --install), and set it up there."
    )

from jaxrl.user_code import imports  # noqa: F401  # before any dependency is imported

# isort: split
from jaxrl.process.garbage import lasting_objects

with lasting_objects():
    from jaxrl.cli.experiment import run_experiment
    from jaxrl.compare.study import load_study
    from jaxrl.config import Config, HostsConfig, WandbConfig
    from jaxrl.envs.task import AtariProtocol, Task, TransformConfig
    from jaxrl.errors import InputError, RunError
    from jaxrl.evaluation.evaluator import evaluate
    from jaxrl.evaluation.loaded import load
    from jaxrl.evaluation.trajectories import rollout
    from jaxrl.training.train import train, train_many, train_seeds

__all__ = [
    "AtariProtocol",
    "Config",
    "HostsConfig",
    "InputError",
    "RunError",
    "Task",
    "TransformConfig",
    "WandbConfig",
    "evaluate",
    "load",
    "load_study",
    "rollout",
    "run_experiment",
    "train",
    "train_many",
    "train_seeds",
]
