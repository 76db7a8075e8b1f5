"""Reinforcement learning with EnvPool's environments and compiled JAX agents."""

from jaxrl.cli.experiment import run_experiment
from jaxrl.errors import InputError, RunError
from jaxrl.training.config import Config
from jaxrl.training.loop import train

__all__ = ["Config", "InputError", "RunError", "run_experiment", "train"]
