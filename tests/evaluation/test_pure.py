"""A loaded policy under JAX's transformations, with other weights, and from a callback."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import InputError, TransformConfig
from jaxrl.cli import export
from tests import candidates

OBS = np.random.default_rng(0).normal(size=(6, 3)).astype("f") / 2
HEAD = "agent.params.params.policy"


def close(found, expected, atol=1e-5):
    np.testing.assert_allclose(found, expected, atol=atol, rtol=1e-4)


def slopes(function, x, step=1e-2):
    return [
        (function(x + step * e) - function(x - step * e)) / (2 * step) for e in np.eye(3, dtype="f")
    ]


@pytest.mark.parametrize("name", ["PPO", "SAC", "TD3"])
def test_it_goes_through_jit_vmap_and_grad(run, name):
    policy = jaxrl.load(run(env="Pendulum", agent=getattr(candidates, name), total_steps=192))
    for function in policy, policy.values, lambda obs: policy.distribution(obs).mean:
        found = jax.jit(function)(OBS), jax.vmap(function)(OBS), jax.jit(jax.vmap(function))(OBS)
        close(found, [function(OBS)] * 3)

        def total(obs, function=function):
            return function(obs).sum()

        gradient = jax.grad(total)(OBS[0])
        close(gradient, slopes(total, OBS[0]), atol=5e-3 * max(np.abs(gradient).max(), 0.1))
        assert gradient.any()
    close(jax.jit(lambda: policy(OBS))(), policy(OBS))
    action = np.full((6, 1), 1.5, "f")
    close(jax.jit(policy.values)(OBS, action), policy.values(OBS, action))


def test_other_weights_make_another_policy_and_have_a_gradient(run):
    policy = jaxrl.load(run(env="Pendulum"))
    before, kernel = policy(OBS), policy.params[f"{HEAD}.kernel"]
    pruned = policy.with_params({f"{HEAD}.kernel": 0 * kernel, f"{HEAD}.bias": [0.25]})
    close(pruned(OBS), np.full((6, 1), 0.5))  # the bounds are -2 and 2
    close(policy(OBS), before)
    gradient = jax.jit(jax.grad(lambda x: policy.with_params(x)(OBS).sum()))(policy.params)
    close(gradient[f"{HEAD}.bias"], [12])
    biases = jnp.array([[0.0], [0.1]])
    each = jax.vmap(lambda x: pruned.with_params({f"{HEAD}.bias": x})(OBS[0]))(biases)
    close(each, 2 * biases)
    with pytest.raises(InputError, match=f"Did you mean {HEAD}.bias"):
        policy.with_params({f"{HEAD}.bais": [0.0]})
    with pytest.raises(InputError, match=r"has the shape \(1,\), and not \(2,\)"):
        policy.with_params({f"{HEAD}.bias": [0.0, 0.0]})


@pytest.mark.parametrize(
    "settings",
    [
        {"agent": replace(candidates.PPO, network=candidates.LSTM)},
        {"transform": TransformConfig(frame_stack=3)},
    ],
    ids=["lstm", "stack"],
)
def test_act_carries_the_memory_and_its_gradient(run, settings):
    policy, first = jaxrl.load(run(env="Pendulum", **settings)), np.arange(6) == 4

    def play(obs):
        def step(memory, x):
            return policy.act(x[0], memory, first=x[1])[::-1]

        return jax.lax.scan(step, policy.initial_memory(), (obs, first))[1]

    close(jax.jit(play)(OBS), [policy(*x) for x in zip(OBS, first, strict=True)], 1e-6)
    heeded = jax.grad(lambda obs: play(obs)[2, 0] + play(obs)[4, 0])(OBS).any(axis=1)
    assert heeded.tolist() == [True, True, True, False, True, False]
    for function in policy, policy.values:
        with pytest.raises(InputError, match="remembers earlier steps"):
            jax.jit(function)(OBS)
        close(jax.jit(lambda x, f=function: f(x, first=True))(OBS), function(OBS, first=True))


def test_a_policy_that_samples_needs_a_key(run):
    policy, obs = jaxrl.load(run(), actions="sampled"), np.zeros(4, "f")
    for call in jax.jit(policy), policy.act:
        with pytest.raises(InputError, match="samples its actions"):
            call(obs)
    keys = jax.random.split(jax.random.key(0), 2000)
    actions, _ = jax.vmap(lambda key: policy.act(obs, key=key))(keys)
    assert float(actions.mean()) == pytest.approx(
        float(policy.distribution(obs).probs[1]), abs=0.04
    )


def test_masks_and_discrete_observations_are_traced_too(run):
    policy = jaxrl.load(run(env="Taxi-v3", agent=candidates.DQN, total_steps=64))
    states, masks = np.arange(6), np.eye(6, dtype=bool)
    assert jax.jit(lambda x, m: policy(x, action_mask=m))(states, masks).tolist() == [*range(6)]
    q = jax.vmap(lambda x, m: policy.values(x, action_mask=m))(states, masks)
    close(q, policy.values(states, action_mask=masks))


def test_an_export_says_that_it_cannot_be_traced(run, tmp_path):
    export.run([str(run()), "--out", str(tmp_path / "policy.zip")])
    with pytest.raises(InputError, match="load the run's folder"):
        jax.jit(jaxrl.load(tmp_path / "policy.zip"))(np.zeros(4, "f"))


@pytest.mark.parametrize("rates", [[1e-2], [1e-2, 3e-2]], ids=["alone", "two settings"])
def test_a_callback_keeps_each_step_s_policy(tmp_path, rates):
    task = {"env": "Pendulum", "num_envs": 4, "total_steps": 256, "checkpoint_every": 64}
    configs = [
        jaxrl.Config(
            **task, agent=replace(candidates.SAC, learning_rate=x), run_dir=tmp_path / str(x)
        )
        for x in rates
    ]
    kept, late = {}, []
    jaxrl.train_many(
        configs, [late.append, lambda x: x.step and kept.update({(x.run_dir, x.step): x.policy})]
    )
    for config in configs:
        early, last = (jaxrl.load(config.run_dir, checkpoint=step) for step in (192, 256))
        assert np.abs(early(OBS) - last(OBS)).max() > 1e-3
        for saved in early, last:
            close(kept[config.run_dir, saved.step](OBS), saved(OBS))
            close(kept[config.run_dir, saved.step].values(OBS), saved.values(OBS))
    with pytest.raises(InputError, match="within the callback"):
        late[0].policy(OBS)
