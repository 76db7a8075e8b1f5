"""Policies on other tasks or with fewer observations, fine-tuning, and a policy's insides."""

import json
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl import InputError, Task
from jaxrl.agents.uniform import RandomConfig
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec
from jaxrl.evaluation.transfer import changed_task
from jaxrl.sweeps.progress import evaluation_at
from jaxrl.testing import probe
from jaxrl.testing.trial import logged_episodes, logged_metrics, saved_state
from tests import candidates
from tests.envs.test_masks import AGENTS, exported
from tests.jax_probes import jax_probe
from tests.user_envs import Spied

THOROUGH = pytest.mark.thorough
ONE, MINUS_ONE = np.float32([1]), np.float32([-1])


@pytest.mark.parametrize(
    ("agent", "box"),
    [
        ("ppo", False),
        ("sac", True),
        *(
            pytest.param(*x, marks=THOROUGH)
            for x in [("trpo", True), ("td3", True), ("impala", False)]
        ),
    ],
)
def test_only_the_critic_reads_the_privileged_state(run, tmp_path, agent, box):
    run_dir = run(env=Spied, env_option={"box": box}, agent=AGENTS[agent], total_steps=4096)
    policy = jaxrl.load(run_dir, trust=True)
    rich, poor = ({"state": ONE, "privileged_state": x} for x in (ONE, MINUS_ONE))
    np.testing.assert_allclose([policy.values(rich), policy.values(poor)], [6, 1], atol=0.5)
    action = policy(rich, first=True)
    assert action > 0 and ("value" in policy.extras) == (agent not in ("sac", "td3"))
    assert policy(poor, first=True) == policy({"state": ONE}, first=True) == action
    assert "value" not in policy.extras
    call, memory = exported(policy, tmp_path / "p.zip")
    np.testing.assert_allclose(call({"state": ONE[None]}, memory)[0][0], action, atol=1e-5)
    assert jaxrl.evaluate(tmp_path / "p.zip", episodes=20, trust=True).mean_return > 2
    with pytest.raises(InputError, match="privileged_state"):
        policy.values({"state": ONE})


@pytest.mark.parametrize("agent", ["dqn", "pqn", "cem"])
def test_an_agent_with_one_network_gives_it_the_actor_s_keys(agent):
    spec = find_spec(ids.resolve(Task(env=Spied)), 4)
    sizes = []
    for keys in spec.actor_keys, None:
        built = AGENTS[agent].build(replace(spec, actor_keys=keys))
        policy = jax.eval_shape(built.init, jax.random.key(0)).policy.agent[0]
        sizes.append(sum(x.size for x in jax.tree.leaves(policy)))
    assert sizes[1] - sizes[0] == (2 if agent == "cem" else 16)


def test_keys_are_checked(run):
    spec = find_spec(ids.resolve(Task(env="Go1JoystickFlatTerrain-v1")), 1)
    assert (spec.actor_keys, spec.critic_keys) == (("state",), None)

    class Nested(Spied):
        observation_space = spaces.Dict(
            state=spaces.Discrete(2), privileged_state=Spied.observation_space
        )

    assert find_spec(ids.resolve(Task(env=Nested, action_masks="off")), 1).actor_keys == ("state",)
    shared = replace(candidates.PPO, shared_torso=True)
    for settings, message in [
        ({"env": Spied, "actor_keys": "stat"}, "no entry 'stat'. Did you mean state"),
        ({"critic_keys": "state"}, "one array, and not a Dict"),
        (
            {"env": Spied, "critic_keys": "privileged_state", "agent": shared},
            "cannot share a torso",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            run(**settings)


def test_a_run_of_format_1_keeps_an_actor_that_reads_everything(run):
    path = run(env=Spied, actor_keys=("privileged_state", "state")) / "config.json"
    manifest = json.loads(path.read_text())
    del manifest["config"]["actor_keys"]
    path.write_text(json.dumps(manifest | {"format_version": 1}))
    policy = jaxrl.load(run(env=Spied, total_steps=256), trust=True)
    assert policy.params["agent.params.params.torso.Dense_0.kernel"].shape == (2, 8)


@pytest.mark.parametrize("agent", ["sac", pytest.param("dqn", marks=THOROUGH)])
def test_a_replay_agent_starts_with_all_it_had_learned_and_fills_replay_by_it(run, tmp_path, agent):
    config, box = AGENTS[agent], agent == "sac"
    task = {"env": probe("Target"), "env_option": {"box": box}}
    source = run(**task, agent=config, total_steps=4096)
    waits = replace(config, replay=replace(config.replay, warm_up_steps=512))
    tuned = {"agent": waits, "run_dir": tmp_path / "tuned"}
    run(**task, **tuned, init_from=source, total_steps=128)
    run_dir = run(**task, **tuned, total_steps=256)  # a resume may leave the flag out
    chex.assert_trees_all_equal(saved_state(run_dir), saved_state(source))
    returns = [row["return"] for row in logged_episodes(run_dir)]
    assert min(np.mean(returns[:64]), np.mean(returns[64:])) > 0.85
    with pytest.raises(InputError, match="not of this agent's kind"):
        run(
            **task,
            agent=AGENTS["td3" if box else "pqn"],
            init_from=source,
            run_dir=tmp_path / "other",
        )


def test_a_started_run_keeps_its_own_fixed_temperature_and_the_units_of_its_critics(run, tmp_path):
    task, sac = {"env": probe("Target"), "env_option": {"box": True}}, AGENTS["sac"]
    task |= {"init_from": run(**task, agent=sac), "run_dir": tmp_path / "tuned"}
    scaled = replace(sac, normalise=replace(sac.normalise, rewards=not sac.normalise.rewards))
    with pytest.raises(InputError, match=r"--agent\.normalise\.rewards"):
        run(**task, agent=scaled)
    fixed = replace(sac, learn_temperature=False, temperature=0.05)
    run_dir = run(**task, agent=fixed, total_steps=1024, log_every=1)
    assert logged_metrics(run_dir)[-1]["temperature"] == pytest.approx(0.05)


def test_a_started_run_may_change_its_precision(run, tmp_path):
    ppo = replace(AGENTS["ppo"], learning_rate=1e-30)
    source = run(agent=AGENTS["ppo"])
    rounding = replace(ppo, network=replace(ppo.network, dtype="bfloat16"))
    tuned = run(agent=rounding, init_from=source, run_dir=tmp_path / "tuned")
    chex.assert_trees_all_close(
        *(saved_state(x).policy.agent.params for x in (tuned, source)), atol=1e-20
    )


@pytest.mark.parametrize("typed", ["Pong-ram", "Breakout-ram"])
def test_a_game_s_ram_is_another_task_than_its_screen(typed):
    assert changed_task(ids.resolve(Task(env="Pong")), typed).atari.ram


def test_a_policy_plays_another_task_with_its_spaces(run):
    run_dir = run(env=probe("Const"))
    counted = jaxrl.evaluate(run_dir, episodes=2, env_option={"length": 7}, trust=True)
    assert counted.returns == [7, 7]
    other = jaxrl.evaluate(run_dir, episodes=4, env=probe("Target"), trust=True)
    assert (other.env, other.lengths) == (probe("Target"), [1] * 4)
    assert evaluation_at(run_dir, 128) is None  # neither is the run's own score
    policy = jaxrl.load(run_dir, trust=True)
    assert jaxrl.rollout(policy, probe("Target"), episodes=4).returns.tolist() == other.returns
    for task, message in [
        ("CartPole-v1", "other observations"),
        (Task(env=probe("Const"), env_option={"box": True}), "other actions"),
    ]:
        with pytest.raises(InputError, match=message):
            jaxrl.rollout(policy, task)


def test_another_task_need_not_have_the_info_that_the_run_logged(run):
    run_dir = run(
        **jax_probe("Const"), log_info="time", agent=RandomConfig(rollout_length=1), total_steps=1
    )
    played = jaxrl.rollout(run_dir, "tests.envs.test_jax:Falling", max_episode_steps=3, trust=True)
    assert played.lengths.tolist() == [3]


def test_physics_is_set_for_training_as_for_evaluation(run, tmp_path):
    task = {"env": "Hopper", "max_episode_steps": 20}
    run_dir = run(**task, env_param={"gravity": 100})
    assert max(row["length"] for row in logged_episodes(run_dir)) < 20
    (tmp_path / "p.csv").write_text("gravity\n100\n")
    own, by_file, lighter = (
        jaxrl.evaluate(run_dir, episodes=2, **x).returns
        for x in ({}, {"env_params": str(tmp_path / "p.csv")}, {"env_param": "gravity=9.81"})
    )
    assert own == by_file != lighter
    assert ids.resolve(Task(env="Pendulum", env_param="g=3")).backend == "gymnasium"
    for env, message in ("Hopper", "Did you mean gravity"), ("Pong", "takes no parameters"):
        with pytest.raises(InputError, match=message):
            run(env=env, env_param="gravty=3", run_dir=tmp_path / "bad")


def test_a_loaded_policy_shows_what_its_next_call_would_do(run):
    config = replace(candidates.PPO, network=candidates.LSTM)
    policy = jaxrl.load(run(agent=config, transform=jaxrl.TransformConfig(frame_stack=2)))
    for obs in np.random.default_rng(0).normal(size=(3, 2, 4)):
        pi, values = policy.distribution(obs), policy.values(obs)
        action = policy(obs)
        np.testing.assert_array_equal(pi.mode(), action)
        np.testing.assert_allclose(pi.log_prob(action), policy.extras["log_prob"], atol=1e-5)
        np.testing.assert_allclose(values, policy.extras["value"], atol=1e-5)
    assert (policy.values(obs, first=True) != policy.values(obs)).all()
