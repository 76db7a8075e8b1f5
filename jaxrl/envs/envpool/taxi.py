"""Taxi's action mask, which Gymnasium's version gives and EnvPool's lacks."""

from functools import cache
from typing import Any

import numpy as np

ACTIONS = 6


def is_taxi(env_id: str) -> bool:
    """Whether this is a version of EnvPool's Taxi."""
    return env_id.startswith("Taxi-v")


def masks_of(states: Any) -> Any:
    """The mask of each state, as NumPy or traced arrays."""
    return states.__array_namespace__().asarray(_table())[states.reshape(-1)]


@cache
def _table() -> np.ndarray:
    from gymnasium.envs.toy_text.taxi import TaxiEnv

    taxi = TaxiEnv()
    return np.array([taxi.action_mask(state) for state in range(len(taxi.P))], bool)
