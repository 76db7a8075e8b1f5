"""Trees of arrays as flat mappings, which depend neither on a device nor on a library's classes."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.core import PyTree
from jaxrl.envs.seeds import is_key


def by_name(tree: PyTree) -> dict[str, Any]:
    """Returns a tree's leaves, keyed by their dotted paths."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def by_path(tree: PyTree) -> dict[str, Any]:
    """Returns a tree's leaves, keyed by dotted paths that are also valid file names."""
    return {name.replace("/", ".") or "value": leaf for name, leaf in by_name(tree).items()}


def flatten(tree: PyTree) -> dict[str, np.ndarray]:
    """Converts a tree to NumPy arrays keyed by path. Random keys become their raw data."""
    return {
        name: np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for name, leaf in by_path(tree).items()
    }


def unflatten(arrays: Mapping[str, Any], template: PyTree) -> PyTree:
    """Rebuilds a tree from `flatten`'s arrays.

    `template` gives the structure, and the types that a file cannot name.
    """

    def typed(array: Any, leaf: Any) -> Any:
        if is_key(leaf):
            return jax.random.wrap_key_data(array)
        return array.view(leaf.dtype) if array.dtype.kind == "V" else array  # such as bfloat16

    leaves = [typed(np.asarray(arrays[name]), leaf) for name, leaf in by_path(template).items()]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


class StateDict(dict[str, np.ndarray]):
    """The saved state of a run's parts: named trees, flattened together."""

    def has(self, name: str) -> bool:
        """Whether a tree of this name was saved."""
        return any(path.split(".")[0] == name for path in self)

    def fits(self, name: str, template: PyTree) -> bool:
        """Whether the tree of this name has the template's paths and shapes."""
        saved = {path: x.shape for path, x in self.items() if path.split(".")[0] == name}
        return saved == {path: x.shape for path, x in flatten({name: template}).items()}

    def read(self, name: str, template: PyTree) -> PyTree:
        """The tree of this name, in the template's structure."""
        return unflatten(self, {name: template})[name]
