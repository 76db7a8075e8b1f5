"""Players, which choose the actions in evaluation: with a saved policy, or a plain function."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol, TypeAlias, cast

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from jaxrl.core import Array, PyTree
from jaxrl.envs.batches import take
from jaxrl.envs.pool import EnvStep, Pool
from jaxrl.envs.seeds import Stream, derive_key
from jaxrl.envs.transforms import lost_life
from jaxrl.errors import RunError
from jaxrl.evaluation.inference import KEY, NEW_LIFE, REWARD, STATUS, Function, InferencePolicy
from jaxrl.ops.loops import scan_first

BLOCK = 10  # rounding depends on the batch size and the place in the batch, so both are fixed

Choice: TypeAlias = tuple[np.ndarray, dict[str, np.ndarray]]  # legal actions, and extras


class EpisodePlayer(Protocol):
    """Chooses the actions for a batch of episodes that `EpisodeRunner` runs."""

    def begin(self, pool: Pool, episodes: Sequence[int]) -> None:
        """Prepares for the episodes with these numbers, one in each of the pool's environments."""

    def act(self, rows: np.ndarray, outcome: EnvStep) -> Choice:
        """Returns actions and extras for the environments `rows`, whose episodes have not ended."""


class PolicyPlayer:
    """Chooses actions with an inference policy, and keeps each episode's memory.

    Episode i has its own random key, and is always computed at index i % BLOCK of a batch of BLOCK.
    Its actions therefore do not depend on the other episodes.
    """

    def __init__(self, inference: InferencePolicy, seed: int) -> None:
        self.inference, self._key = inference, derive_key(seed, Stream.EVALUATION_ACTING)
        self._call = _in_blocks(inference.function, inference.device)
        self.resize(0)

    def begin(self, pool: Pool, episodes: Sequence[int]) -> None:
        """Starts each episode with blank memory and its own key."""
        self.resize(len(episodes))
        self.restart(np.arange(len(episodes)), np.array(episodes))

    def resize(self, count: int) -> None:
        """Allocates blank memory for `count` environments."""
        self._memory = np.zeros((count, self.inference.memory_size), np.uint32)
        self._lanes, self._lives = np.zeros((2, count), int)
        self._blocks, self._seated = 0, cast(Any, (None, None))

    def restart(self, rows: np.ndarray, episodes: np.ndarray) -> None:
        """Starts the episodes with these numbers in the environments `rows`."""
        self._memory[rows], self._lives[rows], self._lanes[rows] = 0, 0, episodes % BLOCK
        self._memory[rows, KEY] = [_key_of(self._key, x) for x in episodes.astype(np.uint32)]

    @property
    def memory(self) -> np.ndarray:
        """A copy of each environment's memory."""
        return self._memory.copy()

    def act(self, rows: np.ndarray, outcome: EnvStep) -> Choice:
        """Calls `decide` with the step's observations, rewards, lives and masks."""
        return self.decide(rows, outcome.obs, outcome.reward, outcome.lives, outcome.action_mask)

    def decide(self, rows: np.ndarray, obs: PyTree, reward: Any, lives: Any, mask: Any) -> Choice:
        """Runs the policy for the environments `rows`, and updates their memory."""
        self._memory[rows, REWARD] = np.asarray(reward, np.float32).view(np.uint32)
        seats, places, count = self._seating(self._lanes[rows])
        inputs = take(obs, seats), self._memory[rows[seats]], take(mask, seats)
        results = self._call(self.inference.policy, inputs, count)
        action, self._memory[rows], extras = jax.tree.map(lambda x: np.asarray(x)[places], results)
        if not np.isfinite(action).all():
            raise RunError("The policy gave an action that is NaN or infinite.")
        if self.inference.task.atari.life_loss:  # the agent's memory restarts as in training
            lost = lost_life(self._lives[rows], lives)
            self._memory[rows[lost], STATUS] = NEW_LIFE
            self._lives[rows] = lives
        return action, extras

    def _seating(self, lanes: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, ...], np.int32]:
        """The row at each place of each block, the place of each row, and the blocks in use."""
        if not np.array_equal(lanes, self._seated[0]):
            blocks = np.cumsum(lanes[:, None] == np.arange(BLOCK), 0)[range(len(lanes)), lanes] - 1
            count = np.int32(blocks.max() + 1)
            self._blocks = max(self._blocks, int(count))  # fewer would need another program
            seats = np.zeros((self._blocks, BLOCK), int)  # copies of the first fill the gaps
            seats[blocks, lanes] = range(len(lanes))
            self._seated = lanes, (seats, (blocks, lanes), count)
        return self._seated[1]


@lru_cache(maxsize=8)
def _in_blocks(function: Function, device: Any) -> Callable[..., PyTree]:
    """Calls the function on the first so many blocks, in one compiled call."""

    def each(policy: PyTree, blocks: PyTree, count: Array) -> PyTree:
        return scan_first(count, lambda _, x: (None, function(policy, *x)), None, blocks)[1]

    return jax.jit(each, out_shardings=device and make_single_device_sharding(device))


@jax.jit
def _key_of(key: Array, episode: Array) -> Array:
    return jax.random.key_data(jax.random.fold_in(key, episode))


class FunctionPlayer:
    """Chooses actions with a function from observation to action, in the environment's units."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def begin(self, pool: Pool, episodes: Sequence[int]) -> None:
        """Notes the pool's action space."""
        self._actions = pool.actions

    def act(self, rows: np.ndarray, outcome: EnvStep) -> Choice:
        """Calls the function on each observation, and checks the actions that it returns."""
        chosen = (self._function(take(outcome.obs, index)) for index in range(len(rows)))
        return np.stack([self._actions.checked(action) for action in chosen]), {}
