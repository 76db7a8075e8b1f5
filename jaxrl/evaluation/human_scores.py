"""The published random and human scores of 57 Atari games."""

import csv
import re
import unicodedata
from importlib import resources


def random_and_human() -> dict[str, tuple[float, float]]:
    """Returns each game's random and human score, by EnvPool id."""
    table = resources.files("jaxrl").joinpath("envs/tasks/atari_scores.csv").read_text()
    return {
        f"{row['game']}-v5": (float(row["random"]), float(row["human"]))
        for row in csv.DictReader(table.splitlines())
    }


def game_named(title: str) -> str | None:
    """The id of the game that a paper prints so, as in Montezuma's Revenge or Up and Down."""

    def letters(name: str) -> str:
        name = unicodedata.normalize("NFKD", name).lower().removesuffix("-v5")
        name = re.sub(r"(?<![a-z])and(?![a-z])|&|(?<=up)and(?=down)", "n", name)
        return re.sub(r"[^a-rt-z]", "", name)  # an s comes and goes with its apostrophe

    typed, games = letters(title), {letters(env_id): env_id for env_id in random_and_human()}
    short = {"montezuma": "montezumarevenge", "yar": "yarrevenge", "tutankhamun": "tutankham"}
    return None if re.search(r"-v\d+$|[/:]|[1-68-9]", title) else games.get(short.get(typed, typed))


def human_normalised(env_id: str, score: float) -> float | None:
    """Returns (score - random) / (human - random), or None if there are no published scores."""
    if not (bounds := random_and_human().get(env_id)):
        return None
    return (score - bounds[0]) / (bounds[1] - bounds[0])
