"""Whoever chooses the actions of whole episodes: a policy, or a plain function."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np

from jaxrl.core import PyTree
from jaxrl.envs.pool import EnvStep, Pool
from jaxrl.envs.seeds import Stream, derive_key
from jaxrl.envs.transforms import lost_life
from jaxrl.errors import RunError
from jaxrl.evaluation.inference import KEY, NEW_LIFE, REWARD, STATUS, InferencePolicy

BLOCK = 10  # rounding depends on the batch size and the place in the batch, so both are fixed

Choice: TypeAlias = tuple[np.ndarray, dict[str, np.ndarray]]  # legal actions, and extras


class EpisodePlayer(Protocol):
    def begin(self, pool: Pool, episodes: Sequence[int]) -> None:
        """The pool's environments are about to play the episodes with these numbers."""

    def act(self, rows: np.ndarray, outcome: EnvStep) -> Choice:
        """For the environments `rows`, whose games go on."""


class PolicyPlayer:
    """Episode i has a key of its own, and is always computed in lane i % BLOCK of a block."""

    def __init__(self, inference: InferencePolicy, seed: int) -> None:
        self.inference, self._key = inference, derive_key(seed, Stream.EVALUATION_ACTING)
        self.resize(0)

    def begin(self, pool: Pool, episodes: Sequence[int]) -> None:
        self.resize(len(episodes))
        self.restart(np.arange(len(episodes)), np.array(episodes))

    def resize(self, count: int) -> None:
        self._memory = np.zeros((count, self.inference.memory_size), np.uint32)
        self._lanes, self._lives = np.zeros((2, count), int)

    def restart(self, rows: np.ndarray, episodes: np.ndarray) -> None:
        self._memory[rows], self._lives[rows], self._lanes[rows] = 0, 0, episodes % BLOCK
        self._memory[rows, KEY] = [
            jax.random.key_data(jax.random.fold_in(self._key, episode)) for episode in episodes
        ]

    def act(self, rows: np.ndarray, outcome: EnvStep) -> Choice:
        return self.decide(rows, outcome.obs, outcome.reward, outcome.lives)

    def decide(self, rows: np.ndarray, obs: PyTree, reward: Any, lives: Any) -> Choice:
        self._memory[rows, REWARD] = np.asarray(reward, np.float32).view(np.uint32)
        lanes = self._lanes[rows]
        blocks = np.cumsum(lanes[:, None] == np.arange(BLOCK), axis=0)[range(len(rows)), lanes] - 1
        seats = np.zeros((blocks.max() + 1, BLOCK), int)  # copies of the first fill the gaps
        seats[blocks, lanes] = range(len(rows))
        function, policy = self.inference.function, self.inference.policy
        results = [
            function(policy, take(obs, seated), self._memory[rows[seated]]) for seated in seats
        ]
        action, self._memory[rows], extras = jax.tree.map(
            lambda *parts: np.stack(parts)[blocks, lanes], *results
        )
        if not np.isfinite(action).all():
            raise RunError("The policy gave an action that is NaN or infinite.")
        if self.inference.task.atari.life_loss:  # the agent's memory restarts as in training
            lost = lost_life(self._lives[rows], lives)
            self._memory[rows[lost], STATUS] = NEW_LIFE
            self._lives[rows] = lives
        return action, extras


class FunctionPlayer:
    """Calls observation -> action, in the environment's own units."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def begin(self, pool: Pool, episodes: Sequence[int]) -> None:
        self._actions = pool.actions

    def act(self, rows: np.ndarray, outcome: EnvStep) -> Choice:
        chosen = (self._function(take(outcome.obs, index)) for index in range(len(rows)))
        return np.stack([self._actions.checked(action) for action in chosen]), {}


def take(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)
