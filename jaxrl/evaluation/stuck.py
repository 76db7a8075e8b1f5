"""Scores the sampling policy that was trained, where its most likely actions get stuck."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxrl.evaluation.episodes import Episode
from jaxrl.evaluation.inference import InferencePolicy
from jaxrl.process.console import as_score, say

STANDARD_ERRORS = 2  # by which sampling must be ahead, so that chance picks no score


def play_unstuck(
    inference: InferencePolicy,
    play: Callable[[InferencePolicy], Sequence[Episode]],
    in_training: float | None,
) -> tuple[InferencePolicy, Sequence[Episode]]:
    """Plays a policy, and returns it with its episodes. If they show it stuck, it samples instead.

    Stuck episodes run into their time limit, and score below the run's latest in training.
    """
    episodes = play(inference)
    fixed, is_cut = _mean(episodes), not all(x.terminated for x in episodes)
    if not (inference.sampling and is_cut and (in_training is None or fixed < in_training)):
        return inference, episodes
    sampling = replace(inference, function=inference.sampling, actions="sampled")
    sampled = play(sampling)
    variance = sum(
        statistics.pvariance(x.score for x in own) / len(own) for own in (episodes, sampled)
    )
    if _mean(sampled) - fixed <= STANDARD_ERRORS * math.sqrt(variance):
        return inference, episodes
    say(
        f"With its most likely actions the policy gets stuck, and scores {as_score(fixed)}. This "
        "score is with sampled ones. To load or export it so, ask for the actions 'sampled'."
    )
    return sampling, sampled


def _mean(episodes: Sequence[Episode]) -> float:
    return statistics.fmean(x.score for x in episodes)
