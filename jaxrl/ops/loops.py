"""Scans whose number of steps is data, so that a new number compiles nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import PyTree
from jaxrl.ops import switch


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
    A CPU stops at `count`, which saves it a pass over the carry to choose between old and new.
    """
    if switch.on_cpu():
        return scan_first(count, partial(step, True), carry, inputs)
    due = jnp.arange(len(jax.tree.leaves(inputs)[0])) < count
    return jax.lax.scan(lambda carry, x: step(x[0], carry, x[1]), carry, (due, inputs))
