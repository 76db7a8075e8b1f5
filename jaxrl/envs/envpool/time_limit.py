"""A time limit for the EnvPool environments that ignore their own setting for it."""

import numpy as np

from jaxrl.envs.batches import concatenate, take
from jaxrl.envs.envpool.pool import EnvPool
from jaxrl.envs.pool import EnvStep, PoolWrapper


class TimeLimit(PoolWrapper):
    """Cuts a game after `limit` steps, and starts the next one in the step after that.

    It is stepped from Python, since EnvPool's compiled step cannot restart a game.
    """

    _pool: EnvPool

    def __init__(self, pool: EnvPool, limit: int) -> None:
        super().__init__(pool)
        self._limit = limit
        self._played = np.zeros(pool.num_envs, int)  # -1 once a game has ended by itself
        self.time_limit = min(limit, pool.time_limit or limit)

    def reset(self) -> EnvStep:
        """Starts a new game everywhere."""
        self._played[:] = 0
        return self._pool.reset()

    def step(self, action: np.ndarray, envs: np.ndarray | None = None) -> EnvStep:
        """Steps the environments, and restarts those that the last step cut."""
        envs = np.arange(len(action)) if envs is None else envs
        cut = self._played[envs] == self._limit
        parts = [] if cut.all() else [self._pool.step(action[~cut], envs[~cut])]
        parts += [self._pool.reset(envs[cut])] if cut.any() else []
        places = np.argsort(np.argsort(cut, kind="stable"))
        outcome: EnvStep = take(concatenate(parts), places)
        played = np.where(cut, 0, self._played[envs] + 1)
        over = outcome.terminated | outcome.truncated
        self._played[envs] = np.where(over, -1, played)
        return outcome._replace(truncated=outcome.truncated | ((played == self._limit) & ~over))
