"""A pool's step as one array, since each array that enters a compiled program has a fixed cost."""

import math
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxrl.envs.pool import EnvStep

# 32-bit words, and then any pictures. To copy those into the words would cost more than it saves.
Packet: TypeAlias = list[Any]


class Layout:
    """Packs a pool's steps on the host, and unpacks them in a compiled program."""

    def __init__(self, example: EnvStep) -> None:
        """The steps may be of any number of environments."""
        leaves, self._structure = jax.tree.flatten(example)
        self._fields = [(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype)) for x in leaves]
        self._pictures = [i for i, x in enumerate(leaves) if x.dtype == np.uint8]
        self._words = [
            (i, np.dtype(np.float32 if x.dtype.kind == "f" else np.int32))
            for i, x in enumerate(leaves)
            if i not in self._pictures
        ]

    def pack(self, step: EnvStep) -> Packet:
        """Packs NumPy arrays."""
        leaves = jax.tree_util.tree_leaves(step)
        words = b"".join([np.asarray(leaves[i], word).tobytes() for i, word in self._words])
        return [np.frombuffer(words, np.int32), *map(leaves.__getitem__, self._pictures)]

    def unpack(self, packet: Packet) -> EnvStep:
        """Undoes `pack` for traced arrays."""
        words, *pictures = packet
        sizes = np.array([math.prod(self._fields[i][0]) for i, _ in self._words])
        count = len(words) // sizes.sum()
        leaves = dict(zip(self._pictures, pictures, strict=True))
        parts = jax.lax.split(words, (count * sizes).tolist())
        for (i, word), x in zip(self._words, parts, strict=True):
            shape, dtype = self._fields[i]
            leaves[i] = x.view(word).astype(dtype).reshape(count, *shape)
        step: EnvStep = self._structure.unflatten([leaves[i] for i in sorted(leaves)])
        return step
