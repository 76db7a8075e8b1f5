"""The published random and human scores of 57 Atari games."""

import csv
from importlib import resources


def random_and_human() -> dict[str, tuple[float, float]]:
    """Returns each game's random and human score, by EnvPool id."""
    table = resources.files("jaxrl").joinpath("data/atari_scores.csv").read_text()
    return {
        f"{row['game']}-v5": (float(row["random"]), float(row["human"]))
        for row in csv.DictReader(table.splitlines())
    }


def human_normalised(env_id: str, score: float) -> float | None:
    """Returns (score - random) / (human - random), or None if there are no published scores."""
    if not (bounds := random_and_human().get(env_id)):
        return None
    return (score - bounds[0]) / (bounds[1] - bounds[0])
