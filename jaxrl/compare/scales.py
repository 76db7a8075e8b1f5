"""Which scores count as 0 and 1 on each environment."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxrl.compare.foreign import ALIASES, canonical_env
from jaxrl.compare.results import loose
from jaxrl.errors import near_matches, require
from jaxrl.evaluation.human_scores import random_and_human
from jaxrl.tables import read_columns, read_text

CHOICES = "auto", "human", "min-max", "none"
_BOUNDS = "low", "high"


@dataclass(frozen=True)
class Scale:
    """A normalisation of scores: those that count as 0 and as 1 on each environment."""

    label: str
    bounds: Mapping[str, tuple[float, float]]
    highest_shown: float = np.inf  # in a performance profile
    warning: str | None = None
    is_min_max: bool = False

    def normalise(self, env: str, scores: np.ndarray) -> np.ndarray:
        """Maps an environment's scores linearly, its low bound to 0 and its high bound to 1."""
        low, high = self.bounds[env]
        # Where all runs tie, each is the best.
        return (scores - low) / (high - low) if high != low else np.ones_like(scores)


def choose_scale(choice: str, scores: Mapping[str, Sequence[float]]) -> Scale:
    """Builds the scale that --normalise names, from all methods' `scores` on each environment."""
    if scale := fixed_scale(choice, scores):
        return scale
    human = _human_bounds()
    others = [env for env in scores if env not in human]
    warning = (
        f"Scores are min-max and not human-normalised, as {', '.join(others)} is no Atari game "
        "with a human score. Check its name, or give --normalise."
    )
    return Scale(
        "min-max normalised score",
        {env: (min(x), max(x)) for env, x in scores.items()},
        warning=warning if choice == "auto" and len(others) < len(scores) else None,
        is_min_max=True,
    )


def fixed_scale(choice: str, envs: Collection[str]) -> Scale | None:
    """The scale that --normalise names, or None for min-max, which depends on the scores."""
    human = _human_bounds()
    if choice == "none":
        return Scale("score", dict.fromkeys(envs, (0, 1)))
    if choice == "min-max" or (choice == "auto" and not set(envs) <= set(human)):
        return None
    if choice in CHOICES:
        scale = Scale("human-normalised score", human, 8)  # a few games reach hundreds
    else:
        bounds = _read_bounds(choice)
        scale = Scale("normalised score", {x: bounds[loose(x)] for x in envs if loose(x) in bounds})
    absent = [env for env in envs if env not in scale.bounds]
    require(
        not absent,
        f"--normalise {choice} has no scores for {', '.join(absent)}. Use min-max, or a CSV file "
        "with env,low,high for every environment.",
    )
    return scale


def _human_bounds() -> dict[str, tuple[float, float]]:
    return {env + ram: x for env, x in random_and_human().items() for ram in ("", "-ram")}


def _read_bounds(typed: str) -> dict[str, tuple[float, float]]:
    path, bounds = Path(typed).expanduser(), {}
    require(
        path.is_file(),
        f"--normalise takes {', '.join(CHOICES)} or a CSV file, not {typed!r}."
        + near_matches(typed, CHOICES),
    )
    for row in read_columns(path, read_text(path), ["env", *_BOUNDS], _BOUNDS, ALIASES):
        env, low, high = canonical_env(row.text("env")), row.number("low"), row.number("high")
        require(loose(env) not in bounds, f"{row.place} gives {env} a second time. Drop one line.")
        require(low < high, f"{row.place} needs a high that is above its low.")
        bounds[loose(env)] = low, high
    return bounds
