"""A batch as one array, since each array that enters a compiled program has a fixed cost."""

import math
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxrl.core import PyTree

# 32-bit words, and then any pictures. To copy those into the words would cost more than it saves.
Packet: TypeAlias = list[Any]


class Layout:
    """Packs batches, such as a pool's steps, on the host. A compiled program unpacks them."""

    def __init__(self, example: PyTree) -> None:
        """The batches may have any number of rows."""
        leaves, self._structure = jax.tree.flatten(example)
        self._fields = [(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype)) for x in leaves]
        self._pictures = [i for i, x in enumerate(leaves) if x.dtype == np.uint8]
        self._words = [
            (i, np.dtype(np.float32 if x.dtype.kind == "f" else np.int32))
            for i, x in enumerate(leaves)
            if i not in self._pictures
        ]

    def pack(self, batch: PyTree) -> Packet:
        """Packs NumPy arrays."""
        leaves = jax.tree_util.tree_leaves(batch)
        words = b"".join([np.asarray(leaves[i], word).tobytes() for i, word in self._words])
        return [np.frombuffer(words, np.int32), *map(leaves.__getitem__, self._pictures)]

    def unpack(self, packet: Packet) -> PyTree:
        """Undoes `pack` for traced arrays."""
        words, *pictures = packet
        sizes = np.array([math.prod(self._fields[i][0]) for i, _ in self._words])
        count = len(words) // sizes.sum()
        leaves = dict(zip(self._pictures, pictures, strict=True))
        parts = jax.lax.split(words, (count * sizes).tolist())
        for (i, word), x in zip(self._words, parts, strict=True):
            shape, dtype = self._fields[i]
            leaves[i] = x.view(word).astype(dtype).reshape(count, *shape)
        return jax.tree.unflatten(self._structure, [leaves[i] for i in sorted(leaves)])
