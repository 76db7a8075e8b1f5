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
    def lookahead(batch, discount):
        """Each sample's n-step reward, the discount of what follows, and the row where that is."""
        _, reward, _, last, terminal, *_ = jax.device_get(batch.steps)
        for sample in range(reward.shape[1]):
            total = 0.0
            for t in range(1, len(reward)):
                total += discount ** (t - 1) * reward[t, sample]
                if last[t, sample]:
                    break
            yield total, 0.0 if terminal[t, sample] else discount**t, t

    @staticmethod
    def softmax(x):
        return np.exp(x - x.max()) / np.exp(x - x.max()).sum()

    @staticmethod
    def projected(atoms, moved, probabilities):
        """Algorithm 1 of Bellemare et al. 2017."""
        target = np.zeros(len(atoms))
        for z, p in zip(moved, probabilities, strict=True):
            b = (min(max(z, atoms[0]), atoms[-1]) - atoms[0]) / (atoms[1] - atoms[0])
            below = min(int(b), len(atoms) - 2)
            target[below] += p * (below + 1 - b)
            target[below + 1] += p * (b - below)
        return target

    @classmethod
    def targets(cls, batch, discount, next_value):
        """`next_value(obs, sample)` ends each n-step return."""
        obs, ahead = np.array(batch.steps.obs), enumerate(cls.lookahead(batch, discount))
        return np.array([r + d * next_value(obs[t, i], i) for i, (r, d, t) in ahead])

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
