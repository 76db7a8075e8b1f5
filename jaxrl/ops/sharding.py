"""How the devices that learn together share the rows of a batch."""

from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec

from jaxrl.core import Array, PyTree

BATCH_AXIS = "batch"  # the one axis of a mesh of devices
_ROWS, _WHOLE = PartitionSpec(BATCH_AXIS), PartitionSpec()


def batch_devices() -> int:
    """How many devices share the update that is being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return int(mesh.shape[BATCH_AXIS]) if BATCH_AXIS in mesh.auto_axes else 1


def spread(tree: PyTree) -> PyTree:
    """Deals the rows out to those devices. After a shuffle, each would otherwise compute all."""
    count = batch_devices()

    def deal(x: Array) -> Array:
        return x if len(x) % count else jax.lax.with_sharding_constraint(x, _ROWS)

    return tree if count == 1 else jax.tree.map(deal, tree)


def on_own_rows(function: Callable[..., Array], x: Array, *weights: Array) -> Array:
    """function(x, *weights) with a share of x on each device, for what XLA cannot split itself."""
    if (count := batch_devices()) == 1 or len(x) % count:
        return function(x, *weights)
    specs = _ROWS, *[_WHOLE] * len(weights)
    return jax.shard_map(function, in_specs=specs, out_specs=_ROWS, check_vma=False)(x, *weights)
