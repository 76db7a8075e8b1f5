from dataclasses import dataclass
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl import InputError
from jaxrl.agents.sac import SACConfig
from jaxrl.maths.optimisers import Optimiser, OptimiserConfig

RATES = 0.1, 0.05, 0.02


def random_tree(seed, shapes=(("kernel", (4, 3)), ("bias", (3,)))):
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.normal(size=shape), "f") for name, shape in shapes}


def ours(optimiser, params, gradients):
    state, step = optimiser.init(params), jax.jit(optimiser.step)
    for gradient, rate in zip(gradients, RATES, strict=True):
        params, state = step(params, gradient, state, rate)
    return params


def theirs(make, params, gradients):
    optimiser = make(lambda count: jnp.array(RATES)[count])
    state, update = optimiser.init(params), jax.jit(optimiser.update)
    for gradient in gradients:
        updates, state = update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    return params


def decayed_sgd(rate):
    return optax.chain(optax.add_decayed_weights(0.3), optax.sgd(rate))


@pytest.mark.parametrize(
    ("name", "decay", "make"),
    [
        ("adam", None, optax.adam),
        ("adam", 0.3, partial(optax.adamw, weight_decay=0.3)),
        ("adamw", None, optax.adamw),
        ("adamw", 0.3, partial(optax.adamw, weight_decay=0.3)),
        ("rmsprop", None, optax.rmsprop),
        ("muon", None, optax.contrib.muon),
        ("muon", 0.3, partial(optax.contrib.muon, weight_decay=0.3)),
        ("sgd", 0.3, decayed_sgd),
        ("optax:radam", None, optax.radam),
        ("optax:lion", 0.3, partial(optax.lion, weight_decay=0.3)),
        ("optax:lamb", None, optax.lamb),  # it reads the parameters, array by array
        (optax.inject_hyperparams(optax.sgd), None, optax.sgd),
    ],
)
def test_the_update_is_optax_s_own_under_a_schedule_and_clipping(name, decay, make):
    params, *gradients = map(random_tree, range(4))
    optimiser = Optimiser(OptimiserConfig(optimiser=name, weight_decay=decay), 2.0)
    clipped = [jax.tree.map(lambda x, g=g: 2 * x / optax.tree.norm(g), g) for g in gradients]
    found, expected = ours(optimiser, params, gradients), theirs(make, params, clipped)
    chex.assert_trees_all_close(found, expected, atol=2e-6)


@pytest.mark.parametrize("flat_size", [0, 2], ids=["by leaf", "flat"])
def test_adam_follows_the_paper_after_clipping_the_global_norm(flat_size, monkeypatch):
    monkeypatch.setattr("jaxrl.ops.packing.MOST", flat_size)
    params, expected = {"a": jnp.zeros(1), "b": jnp.zeros(1)}, np.zeros(2)
    optimiser, m, v = Optimiser(OptimiserConfig(), 1.0, epsilon=1e-2), 0, 0
    state = optimiser.init(params)
    for t, g in enumerate(np.array([[3.0, 4.0], [0.1, -0.2], [-6.0, 8.0]], "f"), start=1):
        params, state = optimiser.step(params, {"a": g[:1], "b": g[1:]}, state, 0.1)
        g = g / max(np.linalg.norm(g), 1)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        expected -= 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-2)
    np.testing.assert_allclose([params["a"][0], params["b"][0]], expected, rtol=1e-4)


@pytest.mark.parametrize("centred", [False, True])
def test_rmsprop_follows_graves(centred):
    scale = partial(optax.scale_by_stddev if centred else optax.scale_by_rms, 0.95)
    optimiser, mean, square = (
        Optimiser(OptimiserConfig(optimiser="rmsprop"), None, 0.01, scale),
        0,
        0,
    )
    state = optimiser.init(jnp.zeros(2))
    for g in np.array([[3.0, 4.0], [0.1, -0.2], [-6.0, 8.0]], "f"):
        moved, state = optimiser.step(jnp.zeros(2), g, state, 1.0)
        mean, square = 0.95 * mean + 0.05 * g, 0.95 * square + 0.05 * g**2
        np.testing.assert_allclose(-moved, g / np.sqrt(square - centred * mean**2 + 0.01), 1e-5)


@pytest.mark.parametrize(
    ("shapes", "views"),
    [
        ({"kernel": (2, 4, 3), "bias": (2, 3)}, [lambda x: x[0], lambda x: x[1]]),
        ({"kernel": (2, 2, 3, 5)}, [lambda x: x.reshape(12, 5)]),
    ],
    ids=["each critic apart", "a convolution as a matrix"],
)
def test_muon_sees_the_matrices(shapes, views):
    trees = [random_tree(seed, shapes.items()) for seed in range(4)]
    found = ours(Optimiser(OptimiserConfig(optimiser="muon")), trees[0], trees[1:])
    for view in views:
        params, *gradients = jax.tree.map(view, trees)
        expected = theirs(optax.contrib.muon, params, gradients)
        chex.assert_trees_all_close(jax.tree.map(view, found), expected, atol=1e-5)


def test_a_function_of_optax_is_stored_under_its_public_name():
    assert SACConfig(optimiser=optax.radam) == SACConfig(optimiser="optax:radam")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("radam", "takes adam, adamw.*optax:radam"),
        (optax.adam(1e-3), "function from a learning rate.*not GradientTransformation"),
        ("optax:absent", "Cannot import the optimiser"),
        ("math:sqrt", "is not a function from a learning rate"),
        ("optax:scale_by_adam", "climbs the loss"),
    ],
)
def test_what_is_no_optimiser_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(Optimiser(OptimiserConfig(optimiser=name)).init, random_tree(0))


def test_a_property_in_the_setting_s_place_is_refused():
    with pytest.raises(InputError, match="is a setting, and not a property"):

        @dataclass(frozen=True)
        class Stock(SACConfig):
            optimiser = property(lambda _: optax.adam(1e-3))
