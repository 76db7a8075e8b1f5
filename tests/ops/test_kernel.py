"""The kernel against XLA. docs/cpu-kernel.md says how to run these on other builds."""

import os
import subprocess
import sys
from functools import partial
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from jaxrl.ops import build, layers, switch
from jaxrl.ops.layers import ACTIVATIONS

EXAMPLES = int(os.environ.get("JAXRL_KERNEL_EXAMPLES", 12))
SIZES = st.sampled_from([1, 2, 3, 5, 7, 8, 15, 16, 17, 32, 33, 64, 65])
activations = st.sampled_from(list(ACTIVATIONS))


@pytest.fixture(autouse=True, scope="module")
def on_the_kernel():
    assert build.obstacle() is None
    with jax.default_device("cpu"):
        yield


def plain_convolution(x, kernel, bias, stride=1, activation=None, planar=False):
    layout = "NHWC", "HWIO", "NHWC"
    y = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", dimension_numbers=layout)
    return ACTIVATIONS[activation](y + bias[None, None, None])


def plain_dense(x, kernel, bias, activation=None):
    return ACTIVATIONS[activation](jnp.dot(x, kernel) + bias[None])


def arrays(x_shape, kernel_shape, mapped=(False,) * 3):
    """The input, the kernel and the bias. Each sum of their products is exact in float32."""
    rng = np.random.default_rng(0)
    shapes = x_shape, kernel_shape, kernel_shape[-1:]
    x, kernel, bias = (
        rng.integers(-4, 5, (3,) * more + shape).astype("f") / 4
        for shape, more in zip(shapes, mapped, strict=True)
    )
    # So rounding cannot move a ReLU across its kink, and the bias keeps it off the kink itself.
    return x, kernel / 8, bias + 2**-9


def values_and_gradients(layer, inputs):
    y, pull_back = jax.vjp(layer, *inputs)
    return y, *pull_back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))


def assert_agree(ours, plain, inputs, derive=values_and_gradients):
    program = jax.jit(partial(derive, ours)).lower(inputs)
    assert "jaxrl_forward" in program.as_text()
    pairs = program.compile()(inputs), jax.jit(partial(derive, plain))(inputs)
    for found, expected in zip(*map(jax.tree.leaves, pairs), strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, atol=3e-5 * max(np.abs(expected).max(), 1))


@settings(max_examples=EXAMPLES)
@given(
    batch=st.integers(1, 14),
    margins=st.tuples(st.integers(0, 12), st.integers(0, 12)),
    channels=SIZES,
    size=st.integers(1, 5),
    stride=st.integers(1, 4),
    features=SIZES,
    activation=activations,
    planar=st.booleans(),
)
@example(5, (76, 76), 4, 8, 4, 32, "elu", True)  # the Nature CNN
@example(9, (16, 16), 32, 4, 2, 64, "relu", False)
@example(3, (0, 0), 3, 3, 2, 130, "tanh", False)  # one patch, which is the whole image
@example(2, (1, 2), 2, 1, 3, 300, None, False)  # pixels that no patch holds
def test_a_convolution_and_its_gradients(
    batch, margins, channels, size, stride, features, activation, planar
):
    image = *(size + margin for margin in margins), channels
    options = {"stride": stride, "activation": activation, "planar": planar}
    inputs = arrays((batch, *image), (size, size, channels, features))
    assert_agree(*(partial(f, **options) for f in (layers.convolution, plain_convolution)), inputs)


@settings(max_examples=EXAMPLES)
@given(st.integers(1, 600), st.integers(1, 600), st.integers(2, 300), activations)
@example(1, 3136, 512, "relu")
@example(1100, 17, 6, "tanh")  # a sum in slices, into a narrow kernel
def test_a_dense_layer_and_its_gradients(rows, inputs, features, activation):
    assume(inputs * features >= layers.TINY)
    pair = (partial(f, activation=activation) for f in (layers.dense, plain_dense))
    assert_agree(*pair, arrays((rows, inputs), (inputs, features)))


def rounded(x):
    return np.asarray(x).astype(jnp.bfloat16).astype("f")


def assert_multiplies_rounded_factors(ours, plain, x_shape, kernel_shape):
    """On the kernel, with weights that were packed beforehand, and by XLA."""
    rng = np.random.default_rng(0)
    x, kernel, bias = (
        rng.normal(size=s).astype("f") for s in (x_shape, kernel_shape, kernel_shape[-1:])
    )
    y, pull_back = jax.vjp(plain, rounded(x), rounded(kernel), bias)
    dy = rng.normal(size=y.shape).astype("f")
    expected = y, *pull_back(rounded(dy))[:2], pull_back(dy)[2]

    def derive(*inputs):
        y, pull_back = jax.vjp(partial(ours, dtype=jnp.bfloat16), *inputs)
        with layers.packed(inputs[1]):
            return y, *pull_back(dy), ours(*inputs, dtype=jnp.bfloat16)

    for reason in None, "of this test":
        with switch.without_kernel(reason), mock.patch.object(layers, "LARGE", 1):
            program = jax.jit(derive).lower(x, kernel, bias)
        assert ("pairs = true" in program.as_text()) == (reason is None)
        *results, from_packed = program.compile()(x, kernel, bias)
        np.testing.assert_array_equal(from_packed, results[0])
        for found, wanted in zip(results, expected, strict=True):
            # Any factor left in float32 would differ by about 2e-3.
            np.testing.assert_allclose(found, wanted, atol=1e-5 * max(np.abs(wanted).max(), 1))


@settings(max_examples=EXAMPLES)
@given(
    st.integers(1, 14),
    st.integers(0, 12),
    SIZES,
    st.integers(1, 5),
    st.integers(1, 4),
    SIZES,
    st.booleans(),
)
@example(5, 76, 4, 8, 4, 32, True)  # planes pair with planes, and all images but one with images
@example(4, 76, 3, 8, 4, 32, True)
@example(26, 16, 32, 4, 2, 64, False)
@example(2, 6, 64, 3, 1, 64, False)  # the halves of a patch lie at uneven distances
@example(1, 0, 1, 1, 1, 1, False)  # nothing to pair with
def test_a_convolution_in_bfloat16(batch, margin, channels, size, stride, features, planar):
    pair = (
        partial(f, stride=stride, planar=planar) for f in (layers.convolution, plain_convolution)
    )
    image = size + margin, size + margin // 2 * 2, channels
    assert_multiplies_rounded_factors(*pair, (batch, *image), (size, size, channels, features))


@settings(max_examples=EXAMPLES)
@given(st.integers(1, 600), st.integers(1, 600), st.integers(2, 300))
@example(1, 3136, 512)
@example(32, 513, 130)  # the last block has one row, without a partner
@example(1101, 17, 6)
def test_a_dense_layer_in_bfloat16(rows, inputs, features):
    assume(inputs * features >= layers.TINY)
    assert_multiplies_rounded_factors(layers.dense, plain_dense, (rows, inputs), (inputs, features))


@pytest.mark.parametrize("seeds", [0, 2])
def test_weights_are_packed_once_for_a_loop_and_give_the_same_bits(seeds):
    rng = np.random.default_rng(0)
    x, kernel = (
        rng.normal(size=(seeds,) * bool(seeds) + s).astype("f") for s in [(5, 3, 300), (300, 130)]
    )

    def loop(is_packed, x, kernel):
        with layers.packed(kernel if is_packed else None):
            return jax.lax.map(lambda x: layers.dense(x, kernel, jnp.ones(130), "elu"), x)

    once, each = (
        jax.jit((jax.vmap if seeds else partial)(partial(loop, x))) for x in (True, False)
    )
    assert once.lower(x, kernel).compile().as_text().count('target="jaxrl_pack"') == 1
    chex.assert_trees_all_equal(once(x, kernel), each(x, kernel))


TWO = np.array([1, -2], "f")
SMALL = (2, 7, 6, 3), (3, 3, 3, 5)
OURS, PLAIN = (
    partial(f, stride=2, activation="tanh") for f in (layers.convolution, plain_convolution)
)


@pytest.mark.parametrize("mapped", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1)], ids=str)
def test_under_vmap_in_a_scan(mapped):
    def derive(layer, inputs):
        axes = tuple(0 if more else None for more in mapped)
        inner = jax.vmap(lambda *own: values_and_gradients(layer, own), axes)
        outer = values_and_gradients(jax.vmap(layer, axes), inputs)
        return outer, jax.lax.scan(lambda _, s: (_, inner(s * inputs[0], *inputs[1:])), 0, TWO)[1]

    assert_agree(OURS, PLAIN, arrays(*SMALL, mapped), derive)


@pytest.mark.parametrize("mapped", [(1, 0, 0), (0, 1, 0), (1, 1, 1)], ids=str)
def test_under_vmap_over_nothing(mapped):
    inputs = [x[:0] if more else x for x, more in zip(arrays(*SMALL, mapped), mapped, strict=True)]
    axes = tuple(0 if more else None for more in mapped)
    found, expected = (
        jax.jit(partial(values_and_gradients, jax.vmap(layer, axes)))(inputs)
        for layer in (OURS, PLAIN)
    )
    chex.assert_trees_all_equal(found, expected, strict=True)


def test_forward_and_second_derivatives():
    def derive(layer, inputs):
        def first(*inputs):
            return values_and_gradients(lambda *x: layer(*x) ** 2, inputs)

        found, pull_back = jax.vjp(first, *inputs)
        return jax.jvp(first, inputs, inputs), pull_back(found)

    assert_agree(OURS, PLAIN, arrays(*SMALL), derive)


@pytest.mark.parametrize(
    ("name", "exact"),
    [("tanh", np.tanh), ("elu", lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))))],
)
def test_the_activations_are_accurate_at_every_size(name, exact):
    sizes = np.r_[np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 25, 5000), np.inf]
    x = np.r_[sizes, -sizes].astype("f")
    found = layers.dense(x[:, None], jnp.ones((1, 64)), jnp.zeros(64), name)[:, 0]
    np.testing.assert_allclose(found, exact(x.astype(float)), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_nan_is_not_hidden(name, dtype):
    y = layers.dense(jnp.array([[jnp.nan], [1]]), jnp.ones((1, 67)), jnp.zeros(67), name, dtype)
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


def test_shapes_that_do_not_fit_never_reach_the_kernel():
    for x, kernel in ((1, 5, 5, 2), (3, 3, 3, 4)), ((1, 2, 5, 3), (3, 3, 3, 4)):
        with pytest.raises(AssertionError):
            layers.convolution(*arrays(x, kernel), 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("features", [6, 300])
def test_a_row_s_result_does_not_depend_on_the_other_rows(features, dtype):
    x, kernel = np.random.default_rng(0).normal(size=(2, 300, 300)).astype("f")
    kernel = kernel[:, :features]
    layer = partial(layers.dense, kernel=kernel, bias=kernel[0], activation="elu", dtype=dtype)
    chex.assert_trees_all_equal(layer(x)[13:14], layer(x[13:14]))


DIGEST = """
import hashlib, jax, numpy as np
from jaxrl.ops.layers import convolution
rng, digest = np.random.default_rng(0), hashlib.sha256()
for image, kernel, stride in [
    ((21, 20, 20, 32), (4, 4, 32, 64), 2), ((700, 1, 1, 300), (1, 1, 300, 200), 1),
    ((30, 1, 1, 900), (1, 1, 900, 70), 1),
]:
    inputs = [rng.normal(size=shape).astype("f") / 8 for shape in (image, kernel, kernel[-1:])]
    for dtype in "float32", "bfloat16":
        layer = lambda *x: convolution(*x, inputs[2], stride, "elu", dtype=dtype)
        y, pull_back = jax.vjp(layer, *inputs[:2])
        for array in y, *pull_back(y):
            digest.update(np.asarray(array).tobytes())
print(digest.hexdigest())
"""


def test_the_results_do_not_depend_on_the_number_of_threads():
    def digest(threads):
        env = os.environ | {"PJRT_NPROC": str(threads), "JAX_PLATFORMS": "cpu"}
        return subprocess.check_output([sys.executable, "-c", DIGEST], env=env)

    assert digest(1) == digest(5)
