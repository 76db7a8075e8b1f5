"""A small tree of arrays as one vector, on which an optimiser needs far fewer operations."""

import math
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Array, PyTree

MOST = 2**14  # elements. Past this, the copies cost more than the operations that they save


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A tree as one flat vector. A checkpoint holds its leaves, so `MOST` is free to change."""

    vector: Array
    structure: Any = field(metadata={"static": True})
    leaves: tuple[jax.ShapeDtypeStruct, ...] = field(metadata={"static": True})


def pack_if_small(tree: PyTree) -> PyTree:
    """The tree as a `Packed` where that is faster, and otherwise as it is."""
    return _pack(tree) if 0 < sum(x.size for x in jax.tree.leaves(tree)) <= MOST else tree


def unpack(tree: PyTree) -> PyTree:
    """Replaces each `Packed` within the tree by the tree that it holds."""

    def held(node: Any) -> PyTree:
        if not _is_packed(node):
            return node
        ends = accumulate(sizes := [math.prod(leaf.shape) for leaf in node.leaves])
        return node.structure.unflatten(
            node.vector[end - size : end].reshape(leaf.shape).astype(leaf.dtype)
            for end, size, leaf in zip(ends, sizes, node.leaves, strict=True)
        )

    return jax.tree.map(held, tree, is_leaf=_is_packed)


def pack_like(template: PyTree, tree: PyTree) -> PyTree:
    """Undoes `unpack(template)` for a tree of that structure."""
    return jax.tree.map(
        lambda node, part: _pack(part) if _is_packed(node) else part,
        template,
        tree,
        is_leaf=_is_packed,
    )


def _pack(tree: PyTree) -> Packed:
    arrays, structure = jax.tree.flatten(tree)
    leaves = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
    return Packed(jnp.concatenate([x.ravel() for x in arrays]), structure, leaves)


def _is_packed(node: Any) -> bool:
    return isinstance(node, Packed)
