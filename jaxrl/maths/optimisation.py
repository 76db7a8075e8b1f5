"""Minibatches, gradients and optimiser steps."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from jaxrl.core import BATCH_AXIS, Array, Metrics, PyTree, barrier, batch_devices, on_cpu, spread
from jaxrl.errors import require

# (params, samples) -> the loss and the metrics of each step, [N] or in sequences [N, L].
SampleLoss: TypeAlias = Callable[[PyTree, PyTree], tuple[Array, Metrics]]

FLAT_SIZE = 2**14  # parameters
IMAGE_SIZE = 4096  # steps with this many elements go through a CPU in micro-batches
MICRO_BATCH = 64  # their activations then stay in cache


def adam(max_gradient_norm: float | None, epsilon: float) -> optax.GradientTransformation:
    return _after_clipping(max_gradient_norm, optax.scale_by_adam(eps=epsilon))


def rmsprop(
    max_gradient_norm: float | None, epsilon: float, decay: float, centred: bool
) -> optax.GradientTransformation:
    """The gradient over the root of epsilon plus its running square, or its running variance."""
    scale = optax.scale_by_stddev if centred else optax.scale_by_rms
    return _after_clipping(max_gradient_norm, scale(decay, epsilon))


def _after_clipping(
    max_norm: float | None, scale: optax.GradientTransformation
) -> optax.GradientTransformation:
    """The direction to descend. A small network goes as one flat vector, in fewer operations."""
    clip = optax.clip_by_global_norm(max_norm) if max_norm else optax.identity()
    by_leaf = optax.chain(clip, scale)

    def suited(tree: PyTree) -> optax.GradientTransformation:
        return optax.flatten(by_leaf) if optax.tree.size(tree) <= FLAT_SIZE else by_leaf

    def update(gradient: PyTree, state: optax.OptState) -> tuple[PyTree, optax.OptState]:
        # Without the barrier, XLA repeats a gradient's transposition in each use of it.
        return suited(gradient).update(barrier(gradient), state)

    return optax.GradientTransformation(lambda params: suited(params).init(params), update)


def descend(params: PyTree, direction: PyTree, rate: Array | float) -> PyTree:
    return jax.tree.map(lambda param, step: param - rate * step, params, direction)


def require_minibatches(
    num_envs: int, rollout_length: int, count: int, recurrent: bool = False
) -> None:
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
    require(
        num_envs % count == 0,
        f"Here a minibatch takes whole environments, and {num_envs} do not split into {count} "
        "equal parts. Change --num-envs or --agent.num-minibatches.",
    )


def shuffled_minibatches(key: Array, size: int, count: int) -> Array:
    """Indices [count, size / count] that name every sample once."""
    return (_permutation if on_cpu() else jax.random.permutation)(key, size).reshape(count, -1)


def _permutation(key: Array, size: int) -> Array:
    """The result of `jax.random.permutation`. A CPU sorts one array much faster than two."""
    order = jnp.arange(size)
    for _ in range(math.ceil(3 * math.log2(size) / 32)):  # until ties are unlikely to last
        key, round_key = jax.random.split(key)
        ranks = jax.random.bits(round_key, (size,), jnp.uint32)
        with jax.enable_x64(True):
            packed = ranks.astype(jnp.uint64) << 32 | jnp.arange(size, dtype=jnp.uint64)
            places = jnp.sort(packed, stable=False).astype(jnp.uint32)
        order = order[places]
    return order


def shuffled_epochs(key: Array, size: int, count: int, epochs: int) -> Array:
    """The minibatches of several passes, one after another."""
    shuffle = partial(shuffled_minibatches, size=size, count=count)
    return jnp.concatenate(jax.vmap(shuffle)(jax.random.split(key, epochs)))


def equal_parts(tree: PyTree, most: int) -> PyTree:
    """[B, ...] -> [parts, B / parts, ...], in the fewest parts of at most that many rows."""
    size = len(jax.tree.leaves(tree)[0])
    rows = max(n for n in range(1, most + 1) if size % n == 0)
    return jax.tree.map(lambda x: x.reshape(-1, rows, *x.shape[1:]), tree)


def mean_gradient(
    loss: SampleLoss, params: PyTree, samples: PyTree, mask: Array
) -> tuple[PyTree, Metrics]:
    """The gradient of the mean loss, and the mean metrics, over the samples where `mask` holds."""
    weights = mask / jnp.maximum(jnp.sum(mask), 1)

    def gradient(params: PyTree, part: tuple[PyTree, Array]) -> tuple[PyTree, Metrics]:
        part_samples, part_weights = part

        def total(params: PyTree) -> tuple[Array, Metrics]:
            return jax.tree.map(lambda x: jnp.sum(x * part_weights), loss(params, part_samples))

        return jax.grad(total, has_aux=True)(params)

    images = optax.tree.size(samples) >= IMAGE_SIZE * mask.size
    if not (on_cpu() and images) or len(mask) % batch_devices():
        return gradient(params, spread((samples, weights)))
    most = max(MICRO_BATCH * len(mask) // mask.size, 1)
    in_parts = partial(_sum_over_micro_batches, gradient, most)
    if batch_devices() == 1:
        return in_parts(params, (samples, weights))
    return jax.shard_map(  # XLA cannot split a loop among devices
        lambda *own: jax.lax.psum(in_parts(*own), BATCH_AXIS),
        in_specs=(PartitionSpec(), PartitionSpec(BATCH_AXIS)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(params, (samples, weights))


def _sum_over_micro_batches(
    function: Callable[[PyTree, PyTree], PyTree], most: int, params: PyTree, batch: PyTree
) -> PyTree:
    parts = equal_parts(batch, most)
    if len(jax.tree.leaves(parts)[0]) == 1:
        return function(params, batch)
    shapes = jax.eval_shape(function, params, jax.tree.map(lambda x: x[0], parts))
    return jax.lax.scan(
        lambda total, part: (optax.tree.add(total, function(params, part)), None),
        optax.tree.zeros_like(shapes),
        parts,
    )[0]
