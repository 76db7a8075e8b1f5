"""Loops and branches that depend on data, and their forms that keep a GPU from waiting."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import PyTree, nbytes
from jaxrl.ops import bundles, switch

BRANCH_BYTES = 32_000_000  # a GPU passes over this many in about the time that a branch waits


def scan_first(count: Any, step: Callable[..., PyTree], carry: PyTree, inputs: PyTree) -> PyTree:
    """`lax.scan` over the first `count` inputs; later outputs are 0. Any count is one program."""
    step = jax.jit(step, inline=True)  # so that it is traced once

    def one(index: Any, state: PyTree) -> PyTree:
        carry, output = step(state[0], jax.tree.map(lambda x: x[index], inputs))
        return carry, jax.tree.map(lambda x, new: x.at[index].set(new), state[1], output)

    size, first = len(jax.tree.leaves(inputs)[0]), jax.tree.map(lambda x: x[0], inputs)
    shapes = jax.eval_shape(step, carry, first)[1]
    outputs = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), shapes)
    return jax.lax.fori_loop(0, count, one, (carry, outputs))


def scan_while_due(
    count: Any, step: Callable[..., PyTree], carry: PyTree, inputs: PyTree
) -> PyTree:
    """`scan_first` for a step(due, carry, x) that changes nothing and gives 0 unless it is due.

    A GPU waits for the host in every turn of a loop whose length is data, so it runs all the steps.
    Other devices stop at `count`, which saves a pass over the carry to choose between old and new.
    """
    if not switch.on_gpu():
        return scan_first(count, partial(step, True), carry, inputs)
    due = jnp.arange(len(jax.tree.leaves(inputs)[0])) < count
    return bundles.scan(lambda carry, x: step(x[0], carry, x[1]), carry, (due, inputs))


def update_if(due: Any, update: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """`update(tree)` if it is due, or else `tree`. A GPU always computes it, unless it is large."""
    if due is True or (switch.on_gpu() and nbytes(tree) <= BRANCH_BYTES):
        return optax.tree.where(due, update(tree), tree)
    return jax.lax.cond(due, update, lambda same: same, tree)


def update_seldom(due: Any, update: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """`update_if` for a costly update. Under `vmap` a branch always runs, and a loop does not."""
    return jax.lax.while_loop(lambda x: x[0], lambda x: (False, update(x[1])), (due, tree))[1]
