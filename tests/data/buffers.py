"""Both kinds of replay behind one small stateful front, so that each test runs on either."""

import jax
import numpy as np

from jaxrl.core import ReplayConfig
from jaxrl.data.buffer import Sample, require_rebuilt
from jaxrl.data.device import DeviceReplay
from jaxrl.data.host import HostReplay

KINDS = {"host": HostReplay, "device": DeviceReplay}


class Filled:
    def __init__(self, kind, example, depths, capacity, window, goals=None, **settings):
        config = ReplayConfig(capacity=capacity, batch_size=1, warm_up_steps=0, **settings)
        self.buffer = KINDS[kind](example, depths, config, window, goals)
        self.state, self.newest, self.continues = self.buffer.init(), -1, False
        self.on_device = kind == "device"
        jit = jax.jit if self.on_device else lambda function, **_: function
        self._add, self._gather = jit(self.buffer.add), jit(self.buffer.gather)
        self._sample = jit(self.buffer.sample, static_argnums=2)
        self._can_rebuild, self._reprioritise = map(
            jit, (self.buffer.can_rebuild, self.buffer.reprioritise)
        )

    @property
    def starts(self):
        return self.buffer.starts(self.newest)

    @property
    def priorities(self):
        """Of each row that starts a window, for each environment."""
        slots = self.buffer.slots(
            np.array(self.starts, int)[:, None], np.arange(self.buffer.num_envs)
        )
        weights = np.asarray(self.state.priorities.weights)
        assert np.count_nonzero(weights) == np.count_nonzero(weights[slots])
        return weights[slots]

    def add(self, rollout, reset):
        require_rebuilt(self._can_rebuild(rollout, reset))
        self.cursor = self.buffer.cursor(self.newest, self.continues, len(reset))
        self.state = self._add(self.state, self.cursor, rollout, reset)
        self.newest, self.continues = self.newest + len(reset) + (not self.continues), True

    def sample(self, shape, progress=0.0):
        random = jax.random.key(0) if self.on_device else np.random.default_rng(0)
        return jax.device_get(self._sample(self.state, self.cursor, shape, random, progress))

    def gather(self, rows, envs, weight=None, to_goal=None):
        return jax.device_get(self._gather(self.state, Sample(rows, envs, weight, to_goal)))

    def reprioritise(self, rows, envs, errors):
        self.state = self._reprioritise(self.state, self.cursor, Sample(rows, envs, None), errors)
