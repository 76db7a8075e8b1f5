import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxrl.core import Box, Discrete, Spec
from jaxrl.errors import InputError
from jaxrl.maths.distributions import Categorical
from jaxrl.maths.trust_region import fisher_product
from jaxrl.networks.inputs import random_shift, to_floats
from jaxrl.networks.torsos import NetworkConfig, Torso
from jaxrl.ops import switch
from jaxrl.spaces.shapes import as_image, is_planar

KEY = jax.random.key(0)


@switch.without_kernel("of this test")
def test_without_the_kernel_a_cpu_s_fisher_product_convolves_only_in_the_fast_layout(monkeypatch):
    monkeypatch.setattr(switch, "on_cpu", lambda: True)
    network, x = Torso(NetworkConfig(torso="nature", hidden_sizes=(8,))), jnp.zeros((2, 4, 36, 36))

    def product(params):
        flat, unravel = ravel_pytree(params)
        mask = jnp.ones(2, bool)
        return fisher_product(lambda p: Categorical(network.apply(unravel(p), x)), flat, mask)(flat)

    text = jax.jit(product).lower(jax.eval_shape(network.init, KEY, x)).as_text()
    layouts = set(re.findall(r"stablehlo.convolution.*dim_numbers = (.*?), window", text))
    assert layouts == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}


@pytest.mark.parametrize(
    ("torso", "count"),
    [
        ("nature", 1_684_128),
        ("nature-padded", 1_684_128 + (11**2 - 7**2) * 64 * 512),
        ("impala", 592 + 4 * 2320 + 4640 + 9 * 9248 + 3873 * 512),
    ],
)
def test_parameter_counts_on_atari(torso, count):
    network = Torso(NetworkConfig(torso=torso, hidden_sizes=(512,)))
    params = jax.eval_shape(network.init, KEY, jnp.zeros((1, 4, 84, 84)))
    assert sum(x.size for x in jax.tree.leaves(params)) == count


def test_the_padded_torso_is_three_convolutions_with_same_padding():
    network = Torso(NetworkConfig(torso="nature-padded", hidden_sizes=(), activation="relu"))
    x = jax.random.uniform(KEY, (2, 4, 42, 44))
    found, params = jax.jit(network.init_with_output)(KEY, x)
    [layers], x = params["params"].values(), x.transpose(0, 2, 3, 1)
    for layer, stride in zip(layers.values(), (4, 2, 1), strict=True):
        *size, _, features = layer["kernel"].shape
        x = nn.relu(nn.Conv(features, size, stride, "SAME").apply({"params": layer}, x))
    np.testing.assert_allclose(found, x.reshape(2, -1), atol=1e-4)


def test_the_residual_torso_starts_with_features_that_a_value_head_can_take():
    network = Torso(NetworkConfig(torso="impala", hidden_sizes=(256,), activation="relu"))
    features, _ = jax.jit(network.init_with_output)(KEY, jax.random.uniform(KEY, (2, 3, 32, 32)))
    assert 0.1 < jnp.sqrt(jnp.mean(features**2)) < 5


@pytest.mark.parametrize("torso", ["nature", "impala"])
def test_one_set_of_parameters_serves_cpu_accelerator_and_bfloat16(torso, monkeypatch):
    x = jax.random.uniform(KEY, (2, 2, 36, 40))
    network, half = (
        Torso(NetworkConfig(torso=torso, hidden_sizes=(16,), activation="relu", dtype=d))
        for d in ("float32", "bfloat16")
    )
    params = jax.jit(network.init)(KEY, x)

    def apply(network):
        function = jax.jit(lambda params: network.apply(params, x))
        text = function.lower(params).as_text()
        return function(params), set(re.findall("optimization_barrier|jaxrl_forward", text))

    with jax.default_device("cpu"):
        on_cpu, tuning = apply(network)
        assert tuning == {"jaxrl_forward"} and on_cpu.any()
        with switch.without_kernel("of this test"):
            by_xla, tuning = apply(network)
        assert tuning == {"optimization_barrier"}
    np.testing.assert_allclose(by_xla, on_cpu, atol=1e-4 * on_cpu.max())
    monkeypatch.setattr(switch, "on_cpu", lambda: False)
    on_accelerator, tuning = apply(network)
    assert not tuning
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
    assert is_planar(shape) == (shape == (4, 84, 84))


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
        jax.eval_shape(Torso(NetworkConfig(torso="nature")).init, KEY, jnp.zeros((1, *shape)))
