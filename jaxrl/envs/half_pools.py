"""Two pools that hold the even and the odd environments, so that they can step in turns."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Array, PyTree
from jaxrl.envs.pool import EnvStep, Pool, PoolWrapper, TracedEnv


class HalfPools(PoolWrapper):
    """Two halves as one pool, whose `halves` a rollout steps in turns. The caller closes each."""

    def __init__(self, even: Pool, odd: Pool) -> None:
        super().__init__(even)
        self.halves, self.num_envs = (even, odd), even.num_envs + odd.num_envs
        self.stepping_thread = None

    def reset(self) -> EnvStep:
        """Starts a new game everywhere."""
        return interleave([half.reset() for half in self.halves], xp=np)

    def step(self, action: np.ndarray, envs: np.ndarray | None = None) -> EnvStep:
        """Steps all environments of both halves."""
        assert envs is None
        steps = [x.begin_step(own) for x, own in zip(self.halves, deal(action, 2), strict=True)]
        return interleave([wait() for wait in steps], xp=np)

    def traced(self) -> TracedEnv | None:
        """Returns both halves for a compiled rollout, or None if stepping needs Python."""
        if not ((even := self.halves[0].traced()) and (odd := self.halves[1].traced())):
            return None

        def step(state: PyTree, action: Array) -> tuple[PyTree, EnvStep]:
            pairs = even.step(state[0], action[::2]), odd.step(state[1], action[1::2])
            states, steps = zip(*pairs, strict=True)
            return states, interleave(steps)

        return TracedEnv((even.state, odd.state), step, halves=(even, odd))


def deal(tree: PyTree, count: int) -> list[PyTree]:
    """Deals the rows of each array out to `count` trees, like cards."""
    return [jax.tree.map(lambda x, first=first: x[first::count], tree) for first in range(count)]


def interleave(trees: Sequence[PyTree], axis: int = 0, xp: Any = jnp) -> Any:
    """Undoes `deal`, along this axis."""

    def join(*parts: Any) -> Any:
        shape = list(parts[0].shape)
        shape[axis] *= len(parts)
        return xp.stack(parts, axis + 1).reshape(shape)

    return jax.tree.map(join, *trees)
