import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxrl.core import Box, Discrete, Spec
from jaxrl.errors import InputError
from jaxrl.maths.distributions import Categorical
from jaxrl.maths.trust_region import fisher_product
from jaxrl.networks import convolution
from jaxrl.networks.dense import dense
from jaxrl.networks.inputs import random_shift, to_floats
from jaxrl.networks.torsos import NetworkConfig, Torso
from jaxrl.spaces import as_image

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("height", "width", "size", "stride", "chunk_bytes"),
    [(20, 20, 8, 4, 1), (23, 18, 8, 4, 10**9), (9, 12, 4, 2, 1), (7, 5, 3, 1, 10**9)],
)
def test_the_cpu_s_convolution_has_the_same_first_and_second_derivatives(
    height, width, size, stride, chunk_bytes, monkeypatch
):
    monkeypatch.setattr(convolution, "CHUNK_BYTES", chunk_bytes)
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(4, height, width, 3)), rng.normal(size=(size, size, 3, 20)) / size

    def layer(x, kernel):
        params = {"kernel": kernel, "bias": jnp.zeros(20)}
        return convolution.Convolution(20, size, stride).apply({"params": params}, x)

    def results(on_cpu):
        def derivatives(*inputs):
            first = jax.grad(lambda *inputs: jnp.sin(layer(*inputs)).mean(0).sum(), (0, 1))
            found, pull_back = jax.vjp(first, *inputs)
            return layer(*inputs), found, pull_back(jax.tree.map(jnp.cos, found))

        monkeypatch.setattr(convolution, "on_cpu", lambda: on_cpu)
        return jax.jit(derivatives)(x.astype("f"), kernel.astype("f"))

    found = results(True)
    chex.assert_trees_all_close(found, results(False), atol=2e-3, rtol=1e-4)
    window = x[1, stride : stride + size, :size]
    np.testing.assert_allclose(found[0][1, 1, 0], np.tensordot(window, kernel, 3), atol=1e-4)


def test_the_cpu_s_gradient_and_fisher_product_convolve_only_in_the_fast_layout(monkeypatch):
    monkeypatch.setattr(convolution, "on_cpu", lambda: True)
    network, x = Torso(NetworkConfig("nature", (8,))), jnp.zeros((2, 4, 36, 36))

    def product(params):
        flat, unravel = ravel_pytree(params)
        mask = jnp.ones(2, bool)
        return fisher_product(lambda p: Categorical(network.apply(unravel(p), x)), flat, mask)(flat)

    text = jax.jit(product).lower(jax.eval_shape(network.init, KEY, x)).as_text()
    layouts = set(re.findall(r"stablehlo.convolution.*dim_numbers = (.*?), window", text))
    assert layouts == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}


@pytest.mark.parametrize(
    ("torso", "count"),
    [("nature", 1_684_128), ("impala", 592 + 4 * 2320 + 4640 + 9 * 9248 + 3873 * 512)],
)
def test_parameter_counts_on_atari(torso, count):
    network = Torso(NetworkConfig(torso, hidden_sizes=(512,)))
    params = jax.eval_shape(network.init, KEY, jnp.zeros((1, 4, 84, 84)))
    assert sum(x.size for x in jax.tree.leaves(params)) == count


@pytest.mark.parametrize("torso", ["nature", "impala"])
def test_one_set_of_parameters_serves_cpu_accelerator_and_bfloat16(torso, monkeypatch):
    x = jax.random.uniform(KEY, (2, 2, 36, 40))
    network, half = (Torso(NetworkConfig(torso, (16,), "relu", d)) for d in ("float32", "bfloat16"))
    params = jax.jit(network.init)(KEY, x)

    def apply(network):
        function = jax.jit(lambda params: network.apply(params, x))
        return function(params), "optimization_barrier" not in function.lower(params).as_text()

    monkeypatch.setattr(convolution, "on_cpu", lambda: True)
    on_cpu, native = apply(network)
    assert not native and on_cpu.any()
    monkeypatch.setattr(convolution, "on_cpu", lambda: False)
    on_accelerator, native = apply(network)
    assert native
    np.testing.assert_allclose(on_accelerator, on_cpu, atol=1e-4 * on_cpu.max())
    rounded, _ = apply(half)
    assert rounded.dtype == jnp.float32 and (rounded != on_accelerator).any()
    np.testing.assert_allclose(rounded, on_cpu, atol=0.05 * on_cpu.max())
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(half.init, KEY, x), params)


@pytest.mark.parametrize(
    ("shape", "image"),
    [
        ((4, 84, 84), (84, 84, 4)),
        ((96, 96, 3), (96, 96, 3)),
        ((40, 50), (40, 50, 1)),
        ((4, 40, 50, 3), (40, 50, 12)),
        ((128,), None),
        ((4, 17), None),
    ],
)
def test_image_layouts(shape, image):
    found = as_image(jnp.zeros((2, *shape)))
    assert (None if found is None else found.shape[1:]) == image


@pytest.mark.parametrize("rows", [1, 3, 32, 65])
def test_a_large_dense_layer_has_the_same_result_and_gradients_for_any_number_of_rows(rows):
    rng = np.random.default_rng(0)
    x, kernel, dy = (
        rng.normal(size=s).astype("f") / 8 for s in [(rows, 2048), (2048, 256), (rows, 256)]
    )

    def layer(x, kernel):
        return dense(256, 1.0).apply({"params": {"kernel": kernel, "bias": jnp.ones(256)}}, x)

    y, pull_back = jax.vjp(layer, x, kernel)
    expected = x @ kernel + 1, dy @ kernel.T, x.T @ dy
    chex.assert_trees_all_close((y, *pull_back(dy)), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(7, 9, 2), (2, 7, 9), (2, 7, 9, 1)])
def test_random_shifts_move_each_whole_stack_and_repeat_the_edge(shape):
    image = jnp.arange(126, dtype=jnp.uint8).reshape(1, *shape)
    shifted = as_image(random_shift(jnp.repeat(image, 400, axis=0), 2, KEY))
    padded = np.pad(as_image(image)[0], [(2, 2), (2, 2), (0, 0)], mode="edge")
    crops = {padded[i : i + 7, j : j + 9].tobytes() for i, j in np.ndindex(5, 5)}
    assert {one.tobytes() for one in np.asarray(shifted)} == crops


def test_inputs_become_floats():
    spec = Spec({"a": Discrete(3), "b": Box((1,), "uint8"), "c": Box((1,))}, Discrete(2), 1)
    obs = {"c": jnp.array([[51.0]]), "a": jnp.array([2]), "b": jnp.array([[51]], jnp.uint8)}
    expected = {"a": np.array([[0, 0, 1.0]]), "b": np.array([[0.2]]), "c": np.array([[51.0]])}
    chex.assert_trees_all_close(to_floats(spec, obs), expected)


@pytest.mark.parametrize(("shape", "message"), [((4,), "needs images"), ((7, 7, 3), "36x36")])
def test_the_nature_torso_refuses_what_it_cannot_convolve(shape, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(Torso(NetworkConfig("nature")).init, KEY, jnp.zeros((1, *shape)))
