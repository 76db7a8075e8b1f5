"""A pool whose step plays one action several times."""

import math

import jax
import numpy as np

from jaxrl.envs.batches import take
from jaxrl.envs.pool import EnvStep, Pool, PoolWrapper


class ActionRepeat(PoolWrapper):
    """A pool that plays each action several times.

    Rewards are summed. An environment whose game ends or starts sits out the other repeats,
    and so does one whose mask now forbids the action. EnvPool's compiled step cannot leave
    environments out, so this pool is stepped from Python.
    """

    def __init__(self, pool: Pool, repeat: int) -> None:
        super().__init__(pool)
        self._repeat, self._over = repeat, np.zeros(pool.num_envs, bool)
        self.time_limit = pool.time_limit and math.ceil(pool.time_limit / repeat)

    def reset(self) -> EnvStep:
        """Starts a new game everywhere."""
        self._over[:] = False
        return self._pool.reset()

    def step(self, action: np.ndarray, envs: np.ndarray | None = None) -> EnvStep:
        """Plays each action `repeat` times, or until its game ends."""
        envs = np.arange(len(action)) if envs is None else envs
        total: EnvStep = jax.tree.map(np.array, self._pool.step(action, envs))
        for _ in range(self._repeat - 1):
            stops = self._over[envs] | total.terminated | total.truncated
            if total.action_mask is not None:
                stops |= ~self._pool.actions.allows(total.action_mask, action)
            going = np.flatnonzero(~stops)
            if not len(going):
                break
            so_far = take(total._replace(obs=None), going)
            part = self._pool.step(action[going], envs[going]).added_to(so_far)
            for column, rows in zip(*map(jax.tree.leaves, (total, part)), strict=True):
                column[going] = rows
        self._over[envs] = total.terminated | total.truncated
        return total

    def frame_rate(self) -> float:
        """Returns the agent's steps per second of real time."""
        return self._pool.frame_rate() / self._repeat
