"""Minibatches, gradients and optimiser steps."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import Array, Metrics, PyTree
from jaxrl.errors import require
from jaxrl.ops.fusion import computed_once
from jaxrl.ops.packing import pack_if_small, unpack
from jaxrl.ops.sharding import spread
from jaxrl.ops.shuffle import permutation

# (params, samples) -> the loss and the metrics of each step, [N] or in sequences [N, L].
SampleLoss: TypeAlias = Callable[[PyTree, PyTree], tuple[Array, Metrics]]


def adam(max_gradient_norm: float | None, epsilon: float) -> optax.GradientTransformation:
    """Adam (Kingma and Ba 2015), after clipping gradients to a global norm if one is given.

    It gives a direction for `descend`, which applies the learning rate.
    """
    return _after_clipping(max_gradient_norm, optax.scale_by_adam(eps=epsilon))


def rmsprop(
    max_gradient_norm: float | None, epsilon: float, decay: float, centred: bool
) -> optax.GradientTransformation:
    """RMSProp, after clipping gradients to a global norm if one is given.

    The direction for `descend` is g / sqrt(v + epsilon). v is the running mean of g^2, or with
    `centred` the running variance of g.
    """
    scale = optax.scale_by_stddev if centred else optax.scale_by_rms
    return _after_clipping(max_gradient_norm, scale(decay, epsilon))


def _after_clipping(
    max_norm: float | None, scale: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Chains gradient clipping and `scale` into an optimiser that gives a direction to descend."""
    clip = optax.clip_by_global_norm(max_norm) if max_norm is not None else optax.identity()
    chain = optax.chain(clip, scale)

    def update(gradient: PyTree, state: optax.OptState) -> tuple[PyTree, optax.OptState]:
        direction, state = chain.update(pack_if_small(computed_once(gradient)), state)
        return unpack(direction), state

    return optax.GradientTransformation(lambda params: chain.init(pack_if_small(params)), update)


def gradient_norm(gradient: PyTree) -> Metrics:
    """The metric of a gradient's global norm, before any clipping."""
    # In the optimiser's own form, so that XLA computes it once for both.
    return {"gradient_norm": optax.tree.norm(pack_if_small(computed_once(gradient)))}


def descend(params: PyTree, direction: PyTree, rate: Array | float) -> PyTree:
    """Takes one step of gradient descent: params - rate * direction."""
    return jax.tree.map(lambda param, step: param - rate * step, params, direction)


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
