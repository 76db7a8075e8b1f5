"""Shuffled minibatches, and the gradient of a masked mean."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxrl.core import Array, Metrics, PyTree
from jaxrl.errors import require
from jaxrl.ops.sharding import spread
from jaxrl.ops.shuffle import permutation

# (params, samples) -> the loss and the metrics of each step, [N] or in sequences [N, L].
SampleLoss: TypeAlias = Callable[[PyTree, PyTree], tuple[Array, Metrics]]


def require_minibatches(
    num_envs: int, rollout_length: int, count: int, recurrent: bool = False
) -> None:
    """Raises unless a rollout splits into `count` equal minibatches of at least 2 steps."""
    if recurrent:
        require_whole_sequences(num_envs, count)
    size = num_envs * rollout_length
    require(
        size % count == 0 and size // count >= 2,
        f"A rollout of {num_envs} environments x {rollout_length} steps does not split into "
        f"{count} equal minibatches of at least 2. Change --num-envs, --agent.rollout-length or "
        "--agent.num-minibatches.",
    )


def require_whole_sequences(num_envs: int, count: int) -> None:
    """Raises unless the environments split evenly among `count` minibatches."""
    require(
        num_envs % count == 0,
        f"Here a minibatch takes whole environments, and {num_envs} do not split into {count} "
        "equal parts. Change --num-envs or --agent.num-minibatches.",
    )


def shuffled_minibatches(key: Array, size: int, count: int) -> Array:
    """Returns shuffled indices [count, size / count], in which every sample occurs once."""
    return permutation(key, size).reshape(count, -1)


def shuffled_epochs(key: Array, size: int, count: int, epochs: int) -> Array:
    """Returns minibatch indices [epochs * count, size / count], shuffled anew in each epoch."""
    shuffle = partial(shuffled_minibatches, size=size, count=count)
    return jnp.concatenate(jax.vmap(shuffle)(jax.random.split(key, epochs)))


def mean_gradient(
    loss: SampleLoss, params: PyTree, samples: PyTree, mask: Array
) -> tuple[PyTree, Metrics]:
    """The gradient of the mean loss, and the mean metrics, over the samples where `mask` holds."""
    samples, weights = spread((samples, mask / jnp.maximum(jnp.sum(mask), 1)))

    def total(params: PyTree) -> tuple[Array, Metrics]:
        return jax.tree.map(lambda x: jnp.sum(x * weights), loss(params, samples))

    return jax.grad(total, has_aux=True)(params)
