"""What `interfaces.py` holds jaxrl against: the same work in plain Flax, Optax and Gymnasium."""

import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import gymnasium
import jax
import numpy as np
import optax
from gymnasium import spaces

from jaxrl.core import Array, PyTree


class MLP(nn.Module):
    width: int = 64

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return nn.tanh(nn.Dense(self.width)(nn.tanh(nn.Dense(self.width)(x))))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Any:
        """Sequences [B, T, inputs]."""
        return nn.RNN(nn.OptimizedLSTMCell(64))(MLP()(x))


class ResNet(nn.Module):
    """IMPALA's torso, for Atari's frames."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x.transpose(0, 2, 3, 1)
        for features in 16, 32, 32:
            x = nn.max_pool(nn.Conv(features, (3, 3))(x), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                x += nn.Conv(features, (3, 3))(nn.relu(nn.Conv(features, (3, 3))(nn.relu(x))))
        return nn.relu(nn.Dense(256)(nn.relu(x).reshape(len(x), -1)))


class Stations(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Pendulum with a Dict observation: its state, a small picture and a discrete value."""

    observation_space: Any = spaces.Dict(
        state=spaces.Box(-8, 8, (3,)),
        picture=spaces.Box(0, 255, (8, 8), np.uint8),
        side=spaces.Discrete(2),
    )

    def observation(self, observation: Any) -> Any:
        picture = np.full((8, 8), 127 * (observation[0] + 1), np.uint8)
        return {"state": observation, "picture": picture, "side": int(observation[1] > 0)}


def seconds_of(work: Callable[[], object], least: float = 0.5) -> float:
    """The mean time of a call, after one that warms up."""
    jax.block_until_ready(work())
    began, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < least:
        jax.block_until_ready(work())
        count += 1
    return seconds / count


def forward(network: nn.Module, shape: tuple[int, ...]) -> Callable[[], object]:
    """One jitted call of the network, from NumPy to NumPy."""
    x = np.ones(shape, np.float32)
    params, apply = network.init(jax.random.key(0), x), jax.jit(network.apply)
    return lambda: np.asarray(apply(params, x))


def gradient_step(network: nn.Module, shape: tuple[int, ...]) -> Callable[[], object]:
    """One jitted step of Adam on a minibatch."""
    x, adam = jax.random.uniform(key := jax.random.key(0), shape), optax.adam(3e-4)

    @jax.jit
    def step(params: PyTree, state: PyTree, x: Array) -> PyTree:
        gradient = jax.grad(lambda params: optax.tree.sum(network.apply(params, x)))(params)
        change, state = adam.update(gradient, state)
        return optax.apply_updates(params, change), state

    state = adam.init(params := network.init(key, x))
    return lambda: step(params, state, x)


def stepping(make: Callable[[], gymnasium.Env[Any, Any]]) -> Callable[[], object]:
    """A thousand steps of one environment, with one action."""
    env = make()
    action, _ = env.action_space.sample(), env.reset(seed=0)

    def steps() -> None:
        for _ in range(1000):
            if any(env.step(action)[2:4]):
                env.reset()

    return steps
