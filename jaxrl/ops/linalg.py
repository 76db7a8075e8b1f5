"""Matrix factorisations that are safe under `vmap`. They are not for use under a gradient.

On a CPU, a batch of factorisations hands its parts to XLA's threads and waits for them on one of
those threads. Once as many batches wait as there are threads, the program hangs. So a CPU takes
a batch's matrices in turn.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from jaxrl.core import Array
from jaxrl.ops import switch


def orthogonal(key: Array, shape: tuple[int, ...], gain: float = 1.0) -> Array:
    """Random weights that are `gain` times an orthogonal matrix, with the last axis for columns."""
    draw = jax.nn.initializers.orthogonal(gain)
    return _in_turn(lambda key: draw(key, shape, jnp.float32))(key)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """A symmetric matrix's eigenvalues, rising, and its eigenvectors as columns."""
    return _in_turn(jnp.linalg.eigh)(matrix)


def solve(matrix: Array, vector: Array) -> Array:
    """The x for which matrix @ x = vector."""
    return _in_turn(jnp.linalg.solve)(matrix, vector)


def _in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    return sequential_vmap(lambda *arrays: function(*arrays)) if switch.on_cpu() else function
