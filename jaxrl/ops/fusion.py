"""Keeps XLA's CPU compiler from repeating work."""

import jax

from jaxrl.core import PyTree
from jaxrl.ops import switch


def computed_once(tree: PyTree) -> PyTree:
    """The identity. Without it, XLA on a CPU may compute `tree` anew inside each of its uses."""
    return jax.lax.optimization_barrier(tree) if switch.on_cpu() else tree
