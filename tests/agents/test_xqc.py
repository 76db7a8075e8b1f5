from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from jaxrl import InputError
from jaxrl.agents.xqc import XQC, XQCConfig
from jaxrl.core import Box, Spec, State, TimeStep
from jaxrl.maths.categorical import Support
from jaxrl.networks.torsos import NetworkConfig

KEY = jax.random.key(0)
SPEC = Spec(Box((3,)), Box((2,)), 2)
ATOMS = np.linspace(-3, 3, 7)
SMALL = XQCConfig(
    discount=0.9,
    n_steps=2,
    temperature=0.3,
    target_rate=0.25,
    learning_rate=1e-2,
    actor_sizes=(6,),
    support=Support(atoms=7, low=-3.0, high=3.0),
    network=NetworkConfig(hidden_sizes=(8,)),
)


def forward(plain, variables, x, running):
    """The outputs of one hidden layer, by the running statistics or by those of the batch."""
    params = variables["params"]

    def norm(name, x):
        mean, variance = x.mean(axis=0), x.var(axis=0)
        if running:
            mean, variance = (variables["batch_stats"][name][k] for k in ("mean", "var"))
        scale = params[name]["scale"] / jnp.sqrt(variance + 1e-3)
        return (x - mean[None]) * scale[None] + params[name].get("bias", np.zeros(1))[None]

    hidden = jnp.tanh(norm("BatchNorm_1", norm("BatchNorm_0", x) @ params["Dense_0"]["kernel"]))
    return plain.layer(params["Dense_1"], hidden)


def sampled(outputs, key):
    noise = jax.random.normal(key, (len(outputs), 2))
    log_std = -4 + 6 * jnp.tanh(outputs[:, 2:])
    action = jnp.tanh(x := outputs[:, :2] + jnp.exp(log_std) * noise)
    density = -(noise**2) / 2 - log_std - np.log(2 * np.pi) / 2
    return action, (density + 2 * (jnp.logaddexp(x, -x) - np.log(2))).sum(axis=1)


def member(variables, index):
    return {k: jax.tree.map(lambda x: x[index], tree["q"]) for k, tree in variables.items()}


@pytest.mark.usefixtures("optimised")
def test_an_update_equals_the_recipe_written_out(plain):
    agent, batch = XQC(SMALL, SPEC, lambda obs: obs), plain.windows(SPEC, 2, size=20)
    policy, learner = jax.jit(agent.init)(KEY)

    def scrambled(variables, seed):
        mixed = plain.scrambled(variables, seed)
        return mixed | {"batch_stats": jax.tree.map(np.exp, mixed["batch_stats"])}

    actor, online, target = map(scrambled, (policy.actor, *[learner.critics.params] * 2), (1, 2, 3))
    critics = learner.critics._replace(params=online, target=target["params"])
    state = State(policy._replace(actor=actor), learner._replace(critics=critics))
    new, metrics, priority = jax.jit(agent.learn)(state, batch, 0.0, KEY)

    fit_key, actor_key = jax.random.split(KEY)
    obs, ahead = np.array(batch.steps.obs), list(plain.lookahead(batch, 0.9))
    following = np.array([obs[t, sample] for sample, (_, _, t) in enumerate(ahead)])
    outputs = forward(plain, actor, following, running=True)
    next_action, log_prob = map(np.array, sampled(outputs, jax.random.split(fit_key, 3)[0]))
    joined = np.block([[obs[0], np.array(batch.action[0])], [following, next_action]])
    own, later = (
        np.array([forward(plain, member(x, i), joined, running=False) for i in range(2)])
        for x in (online, target)
    )
    losses = np.zeros(20)
    for sample, (reward, discount, _) in enumerate(ahead):
        lowest = min(map(plain.softmax, later[:, 20 + sample]), key=lambda p: p @ ATOMS)
        moved = reward + discount * (ATOMS - 0.3 * log_prob[sample])
        wanted = plain.projected(ATOMS, moved, lowest)
        losses[sample] = -sum(wanted @ np.log(plain.softmax(x)) for x in own[:, sample])
    np.testing.assert_allclose(priority, losses, rtol=1e-4)
    np.testing.assert_allclose(metrics["q_loss"], np.mean(batch.weight * losses), rtol=1e-4)

    critics = new.learner.critics
    for before, after, x in (
        (member(online, 1), member(critics.params, 1), joined),
        (actor, new.policy.actor, obs[0]),
    ):
        old, now = (v["batch_stats"]["BatchNorm_0"]["mean"] for v in (before, after))
        np.testing.assert_allclose(now, 0.99 * old + 0.01 * x.mean(axis=0), rtol=1e-5)
    tracked = jax.tree.map(
        lambda a, b: a / 4 + 0.75 * b, critics.params["params"], target["params"]
    )
    chex.assert_trees_all_close(critics.target, tracked, atol=1e-6)

    def actor_loss(params):
        action, log_prob = sampled(forward(plain, {"params": params}, obs[0], False), actor_key)
        x = jnp.hstack([obs[0], action])
        logits = [forward(plain, member(critics.params, i), x, running=True) for i in range(2)]
        return jnp.mean(0.3 * log_prob - jnp.minimum(*(jax.nn.softmax(y) @ ATOMS for y in logits)))

    gradient = jax.jit(jax.grad(actor_loss))(actor["params"])
    moved = jax.tree.map(lambda x, g: x - 1e-2 * np.sign(g), actor["params"], gradient)
    kernel = moved["Dense_1"]["kernel"]  # Adam's first step has the length of its rate
    found = new.policy.actor["params"]["Dense_1"]["kernel"]
    np.testing.assert_allclose(found, kernel / np.linalg.norm(kernel, axis=0), atol=1e-4)


@pytest.mark.parametrize("residual", [False, True])
def test_weights_keep_their_length_and_the_actor_waits_its_turn(plain, residual):
    agent, batch = XQC(replace(SMALL, residual=residual), SPEC, lambda x: x), plain.windows(SPEC, 2)

    def step(state, key):
        return agent.learn(state, batch, 0.5, key)[0], state

    states = jax.jit(lambda: jax.lax.scan(step, agent.init(KEY), jax.random.split(KEY, 8))[1])()
    for variables in states.policy.actor, states.learner.critics.params:
        flat = flatten_dict(variables["params"], sep="/")
        for path, x in flat.items():
            if path.endswith("kernel"):
                np.testing.assert_allclose(np.linalg.norm(x, axis=-2), 1, rtol=1e-5)
            if path.endswith("scale"):
                squares = x**2 + flat.get(path.replace("scale", "bias"), 0) ** 2
                assert np.allclose(squares.mean(axis=-1), 1, atol=1e-5) == residual
    steps = np.abs(np.diff(states.learner.log_temperature))
    assert np.flatnonzero(steps).tolist() == [0, 3, 6]
    assert steps[0] == pytest.approx(0.55e-2, rel=1e-3)  # half way down to a tenth


def test_noise_is_held_for_k_steps_with_a_chance_that_falls_as_its_square():
    agent = XQC(replace(SMALL, noise_hold=3), SPEC, lambda obs: obs)
    policy, no = jax.jit(agent.init)(KEY).policy, jnp.zeros(4000, bool)

    def play(carry, inputs):
        step = TimeStep(jnp.ones((4000, 3)), jnp.zeros(4000), no | inputs[0], no, no)
        action, carry, _ = agent.act(policy, carry, step, inputs[1], explore=True)
        return carry, action

    inputs = jnp.array([1, 0, 0, 0, 1], bool), jax.random.split(KEY, 5)
    actions = jax.lax.scan(play, agent.init_carry(policy, no, KEY), inputs)[1]
    same = (actions[1:] == actions[:-1]).all(axis=2)
    held = np.bincount(np.cumprod(same[:3], axis=0).sum(axis=0)) / 4000
    np.testing.assert_allclose(held, np.array([36, 9, 4]) / 49, atol=0.02)
    assert not same[3].any()  # a new episode


def test_residual_blocks_of_two_widths_are_refused():
    with pytest.raises(InputError, match="one width"):
        replace(SMALL, residual=True, actor_sizes=(8, 16))
