"""Taxi's action mask, which Gymnasium's version gives and EnvPool's lacks."""

from functools import cache
from typing import Any

import numpy as np


def masks_of(states: Any) -> Any:
    """The mask of each state, as NumPy or traced arrays."""
    return states.__array_namespace__().asarray(_table())[states.reshape(-1)]


@cache
def _table() -> np.ndarray:
    from gymnasium.envs.toy_text.taxi import TaxiEnv

    taxi = TaxiEnv()
    return np.array([taxi.action_mask(state) for state in range(len(taxi.P))], bool)
