"""The Flax layers in a user's module, on the kernel and at either precision."""

from contextlib import nullcontext

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.networks.flax_layers import computing_in
from jaxrl.ops import switch

# Each with whether the kernel takes it.
LAYERS = {
    "dense": (lambda: nn.Dense(24), True),
    "two axes": (lambda: nn.DenseGeneral((2, 5), axis=(-2, -1)), False),
    "same": (lambda: nn.Conv(8, (3, 3), 2), True),
    "uneven padding": (lambda: nn.Conv(8, (2, 2), padding=((0, 2), (1, 0)), use_bias=False), True),
    "circular": (lambda: nn.Conv(8, (3, 3), padding="CIRCULAR"), True),
    "oblong": (lambda: nn.Conv(8, (3, 1)), False),
    "dilated": (lambda: nn.Conv(8, (3, 3), kernel_dilation=2), False),
    "grouped": (lambda: nn.Conv(8, (3, 3), feature_group_count=2), False),
}
X = np.random.default_rng(0).standard_normal((3, 7, 6, 4), np.float32)


def rounded(tree):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), tree)


def with_gradients(make, params, x, dtype=None):
    def outputs(params, x):
        with computing_in(dtype) if dtype else nullcontext():
            y, pull_back = jax.vjp(make().apply, params, x)
        return y, pull_back(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 5 - 2)

    program = jax.jit(outputs).lower(params, x)
    return program.compile()(params, x), "jaxrl_" in program.as_text()


@pytest.mark.parametrize(("make", "on_kernel"), LAYERS.values(), ids=LAYERS)
def test_a_layer_equals_flax_s_own_on_factors_of_its_precision(make, on_kernel):
    params = make().init(jax.random.key(0), X)
    for dtype, factors in ("float32", (params, X)), ("bfloat16", rounded((params, X))):
        found, used_kernel = with_gradients(make, params, X, dtype)
        chex.assert_trees_all_close(found, with_gradients(make, *factors)[0], atol=1e-4)
        assert used_kernel == (on_kernel and switch.uses_kernel())


def test_a_layer_with_its_own_precision_is_left_alone():
    def make():
        return nn.Dense(24, precision="highest")

    params = make().init(jax.random.key(0), X)
    chex.assert_trees_all_equal(*(with_gradients(make, params, X, x) for x in ("bfloat16", None)))
