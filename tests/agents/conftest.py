"""Plain NumPy twins of what the replay agents compute."""

import jax
import numpy as np
import pytest

from jaxrl.core import Discrete, TimeStep, Trajectory


class Plain:
    @staticmethod
    def windows(spec, length, size=12):
        """Random windows with endings and time limits after row 0, and uneven weights."""
        rng = np.random.default_rng(0)
        obs = rng.normal(size=(length + 1, size, *spec.obs.shape)).astype("f")
        last = rng.random((length + 1, size)) < 0.35
        last[0] = False
        terminal = last & (np.arange(size) % 2 == 0)
        reward = 2 * rng.normal(size=last.shape).astype("f")
        if isinstance(spec.action, Discrete):
            action = rng.integers(spec.action.size, size=(length, size), dtype=np.int32)
        else:
            action = rng.uniform(-1, 1, (length, size, spec.action.size)).astype("f")
        steps = TimeStep(obs, reward, np.roll(last, 1, axis=0), last, terminal)
        return jax.device_put(Trajectory(steps, action, (), None, rng.random(size, np.float32)))

    @staticmethod
    def targets(batch, discount, next_value):
        """`next_value(obs, sample)` ends each n-step return."""
        obs, reward, _, last, terminal = jax.device_get(batch.steps)
        targets = np.zeros(reward.shape[1])
        for sample in range(len(targets)):
            for t in range(1, len(reward)):
                targets[sample] += discount ** (t - 1) * reward[t, sample]
                if last[t, sample]:
                    break
            if not terminal[t, sample]:
                targets[sample] += discount**t * next_value(obs[t, sample], sample)
        return targets

    @staticmethod
    def layer(params, x):
        return x @ params["kernel"] + params["bias"].reshape((1,) * (x.ndim - 1) + (-1,))

    @classmethod
    def head(cls, params, x, tanh=np.tanh):
        """One hidden layer, and the output."""
        return cls.layer(params["Dense_0"], tanh(cls.layer(params["torso"]["Dense_0"], x)))

    @staticmethod
    def scrambled(tree, seed):
        """Random weights, so that no two networks agree and no output is near 0."""
        rng = np.random.default_rng(seed)
        return jax.tree.map(lambda x: 0.7 * rng.normal(size=x.shape).astype("f"), tree)


@pytest.fixture
def plain():
    return Plain
