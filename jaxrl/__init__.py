"""Reinforcement learning with EnvPool's environments and compiled JAX agents."""

from jaxrl.cli.experiment import run_experiment
from jaxrl.envs.task import AtariProtocol, TransformConfig
from jaxrl.errors import InputError, RunError
from jaxrl.evaluation.evaluator import evaluate
from jaxrl.runs.trackers import WandbConfig
from jaxrl.training.config import Config
from jaxrl.training.loop import train

__all__ = [
    "AtariProtocol",
    "Config",
    "InputError",
    "RunError",
    "TransformConfig",
    "WandbConfig",
    "evaluate",
    "run_experiment",
    "train",
]
