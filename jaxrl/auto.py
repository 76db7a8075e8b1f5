"""Settings that follow from the task, where an agent's config says "auto".

A stored run keeps the word, so a rule must not change without a migration.
"""

import copy
import math
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from jaxrl.core import Spec

T = TypeVar("T")

AUTO: Any = "auto"
if TYPE_CHECKING:  # an agent only ever sees the number
    FloatOrAuto: TypeAlias = float
    IntOrAuto: TypeAlias = int
else:
    FloatOrAuto = float | Literal["auto"]
    IntOrAuto = int | Literal["auto"]


def discount(spec: Spec) -> float:
    """Looks a fifth of the time limit ahead, or 100 steps without one, and from 20 to 200.

    N continuous actions see at most 600 / N steps ahead, since all their noise blurs a return.
    Without any it is 0.99, since a time limit says little about how far a puzzle's reward is.
    """
    if not spec.action.continuous:
        return 0.99
    horizon = spec.time_limit / 5 if spec.time_limit else 100
    return 1 - 1 / max(min(horizon, 600 / max(spec.action.continuous, 3)), 20)


def gae_lambda(spec: Spec) -> float:
    """Falls by 0.02 for each further continuous action, from 0.98 to 0.8. Without any, 0.95."""
    count = spec.action.continuous
    return min(max(1 - 0.02 * (count - 1), 0.8), 0.98) if count else 0.95


def initial_log_std(spec: Spec) -> float:
    """Shares a std of 3 among the continuous actions, but gives each from 0.3 to 1."""
    return math.log(min(max(3 / max(spec.action.continuous, 1), 0.3), 1))


def held_noise_steps(spec: Spec) -> int:
    """16,000 for one or two continuous actions. Bodies with more learned timid gaits from it."""
    return 16_000 if spec.action.continuous in (1, 2) else 0


_RULES = {x.__name__: x for x in (discount, gae_lambda, initial_log_std, held_noise_steps)}


def choices(config: object, spec: Spec) -> dict[str, float]:
    """The value of each field of an agent's config that says "auto"."""
    asked = (name for name in _RULES if isinstance(getattr(config, name, None), str))
    return {name: round(_RULES[name](spec), 4) for name in asked}


def with_choices(config: T, spec: Spec) -> T:
    """The config with a number for each "auto"."""
    config = copy.copy(config)  # `replace` would check its other values, which may be traced
    for name, value in choices(config, spec).items():
        object.__setattr__(config, name, value)
    return config
