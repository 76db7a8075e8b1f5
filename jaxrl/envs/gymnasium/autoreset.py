"""Detects a vector environment that resets in the step that ends an episode, and does not say so.

If it were taken to reset in the next step, each episode would lose its first step.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.errors import InputError

FINAL_KEYS = "final_obs", "final_observation", "terminal_observation"
TRIAL_STEPS = 1000
RESETS = 32  # to see what all first observations have in common


def refusal(name: str, sign: str) -> InputError:
    """The error for a vector that shows this sign of resetting in the same step."""
    return InputError(
        f"{name} seems to reset in the step that ends an episode: {sign}. Set its "
        'metadata["autoreset_mode"] to the AutoresetMode that it has. SAME_STEP needs '
        'info["final_obs"] and reset\'s options["reset_mask"].'
    )


def require_idle(name: str, was_over: np.ndarray, *reward_and_flags: np.ndarray) -> None:
    """Refuses a step that follows an episode's end, and yet pays or ends another."""
    if any(np.any(x[was_over]) for x in reward_and_flags):
        raise refusal(name, "the step after that pays a reward, or ends an episode")


def require_next_step(
    env: Any, name: str, seed: Any, step: Callable[[bool], Sequence[Any]]
) -> None:
    """Plays past an episode's end, and refuses a vector that has already reset by then.

    `step(True)` plays the usual actions, and `step(False)` others.
    """

    def rows(obs: Any) -> np.ndarray:
        leaves = (np.asarray(x) for x in jax.tree.leaves(obs))
        return np.hstack([x.reshape(env.num_envs, -1) for x in leaves if x.dtype.kind in "biuf"])

    def around_an_end(usual: bool) -> np.ndarray | None:
        """The observation with which an episode ended, and the next."""
        env.reset(seed=seed)
        for _ in range(TRIAL_STEPS):
            obs, _, *flags, info = step(True)
            if (ended := np.logical_or(*flags).ravel()).any():
                if isinstance(info, Mapping) and (keys := info.keys() & FINAL_KEYS):
                    raise refusal(name, f"its info has {min(keys)}")
                last, (obs, *rest, _) = rows(obs), step(usual)
                require_idle(name, ended, *map(np.ravel, rest))
                return np.stack([last[ended], rows(obs)[ended]])
        return None

    if (played := around_an_end(True)) is None:
        return
    firsts = np.vstack([rows(env.reset()[0]) for _ in range(RESETS)])
    common = (firsts == firsts[0]).all(axis=0)
    is_start = (played == firsts[0])[..., common].all(axis=-1)
    if is_start[0].all() and not is_start[1].any():
        raise refusal(name, "that step shows a first observation, and the next does not")
    again, other = around_an_end(True), around_an_end(False)
    if np.array_equal(played, again) and not np.array_equal(played, other):  # type: ignore[arg-type]
        raise refusal(name, "the step after that heeds its action")
