"""Values as a least-squares fit to simple features (Duan et al. 2016, arXiv:1604.06778).

The paper's powers of the time are left out. Returns here bootstrap at a time limit, so they do not
depend on the time, and a fit that could see it would have nothing to anchor the last step's value.
"""

import jax
import jax.numpy as jnp

from jaxrl.core import Array, PyTree

RIDGE = 1e-4  # on features of unit size; enough for a float32 solve
SMALLEST_SIZE = 0.01  # a feature that has hardly varied is not blown up


def features(inputs: PyTree, shape: tuple[int, ...]) -> Array:
    """[*shape, F]: the observations, their squares and a constant."""
    flat = [x.reshape(*shape, -1) for x in jax.tree.leaves(inputs)]
    x = jnp.clip(jnp.concatenate(flat, axis=-1), -10, 10)
    return jnp.concatenate([x, x**2, jnp.ones((*shape, 1))], axis=-1)


def fit(inputs: PyTree, target: Array, valid: Array) -> Array:
    """The weights that predict `target` best where `valid` holds."""
    weight = jnp.sqrt(valid / jnp.maximum(valid.sum(), 1)).ravel()
    x = features(inputs, target.shape).reshape(len(weight), -1) * weight[:, None]
    size = jnp.linalg.norm(x, axis=0) + SMALLEST_SIZE
    x, y = x / size[None], target.ravel() * weight
    with jax.default_matmul_precision("highest"):
        return jnp.linalg.solve(x.T @ x + RIDGE * jnp.eye(len(size)), x.T @ y) / size
