"""Factories, worker processes, vector environments, and the numbers of an info."""

import subprocess
import sys
from contextlib import closing
from functools import partial

import chex
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import jaxrl
from jaxrl import InputError, RunError, Task, TransformConfig
from jaxrl.envs import ids
from jaxrl.envs.make import interface_of, make_pool
from jaxrl.runs.logs import read_episodes
from jaxrl.testing.trial import logged_episodes, logged_metrics, rollout
from tests.candidates import DQN
from tests.user_envs import Doors, PureDoors

THOROUGH = pytest.mark.thorough


def played(task, count=3, steps=12, **settings):
    with closing(make_pool(ids.resolve(task), range(count), **settings)) as pool:
        outcomes = [pool.reset()]
        for _ in range(steps):
            mask = outcomes[-1].action_mask
            outcomes.append(pool.step(np.zeros(count, int) if mask is None else mask.argmax(1)))
    return outcomes


def test_a_lambda_is_known_by_what_it_does(run, tmp_path):
    def factory(source):
        return lambda: Doors(source)

    run_dir = run(env=factory("info"))
    run(env=factory("info"), total_steps=256)
    with pytest.raises(InputError, match="learns something else"):
        run(env=factory("method"), total_steps=384)
    assert jaxrl.evaluate(run_dir, episodes=2, trust=True).lengths == [3, 3]


class Settings:
    def __init__(self, cell):
        self.table = np.zeros((50, 50))
        self.table[25, 25] = cell

    def make(self):
        return self


def local_class(value):
    class Local:
        def __call__(self):
            return value

    return Local


@pytest.mark.parametrize(
    "factory",
    [
        lambda x: lambda own=Settings(x): own,  # noqa: B008
        lambda x: lambda *, own=x: own,
        lambda x: partial(Doors, Settings(x).table),
        lambda x: Settings(x).make,
        lambda x: (lambda inner: lambda: inner())(lambda: x),
        local_class,
    ],
)
def test_factories_have_the_same_name_only_if_they_hold_the_same(factory):
    one, again, other = (Task(env=factory(x)).env for x in (1, 1, 2))
    assert one == again != other


def test_a_factory_keeps_its_name_while_what_it_reads_changes():
    made = []
    name = Task(env=(factory := lambda: made.append(1))).env
    factory()
    assert Task(env=factory).env == name


@THOROUGH
def test_another_process_is_told_that_it_cannot_import_a_lambda(run):
    command = [sys.executable, "-m", "jaxrl", "evaluate", run(env=lambda: Doors()), "--trust"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 2 and "From Python, give the same one again" in ended.stderr


def test_a_factory_gets_its_options_and_a_time_limit():
    steps = played(Task(env=Doors, env_option={"source": "method"}, max_episode_steps=2))
    assert [x.truncated[0] for x in steps[:6]] == [False, False, True] * 2
    env = Doors()
    for task, message in [
        (Task(env=Doors, env_option={"colour": 1}), "unexpected keyword argument 'colour'"),
        (Task(env=lambda: env), "the same environment each time"),
        (Task(env=lambda: 3), "gives a int"),
    ]:
        with pytest.raises(InputError, match=message):
            played(task)


def test_a_jax_task_may_hold_lists():
    task = Task(env=PureDoors, backend="jax", transform=TransformConfig(keep=[0]))
    assert [x.terminated[0] for x in played(task, steps=3)] == [False, False, False, True]


def test_workers_give_the_steps_of_one_process():
    class WithSimulator(Doors):
        def close(self):  # it would hang if the signal were ignored
            simulator = subprocess.Popen(["sleep", "60"])
            simulator.terminate()
            simulator.wait(20)

    gymnasium.register("OnlyHere-v0", lambda: WithSimulator("obs"))
    task = Task(
        env=lambda: gymnasium.make("OnlyHere-v0", disable_env_checker=True),
        log_info="door",
        transform=TransformConfig(action_repeat=2),
    )
    chex.assert_trees_all_equal(played(task, workers=2), played(task))
    del gymnasium.registry["OnlyHere-v0"]


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        (partial(Doors, dies_at=5), RunError, "environments 0 to 2 .* ended by SIGKILL"),
        pytest.param(partial(Doors, "hidden"), RunError, "Door 0 is locked", marks=THOROUGH),
        pytest.param(lambda: 3, InputError, "gives a int", marks=THOROUGH),
        pytest.param(
            partial(gymnasium.make_vec, "CartPole-v1"),
            InputError,
            "one seed for all",
            marks=THOROUGH,
        ),
    ],
    ids=["dies", "raises", "refused", "one-seed"],
)
def test_a_worker_that_fails_is_an_error(env, error, message):
    with pytest.raises(error, match=message):
        played(Task(env=env), workers=1)


def test_workers_are_for_gymnasium(run):
    with pytest.raises(InputError, match="--env-workers is for the Gymnasium back end"):
        run(env_workers=2)


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("source", ["obs", "info", "method"])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_vector_shows_whole_episodes_in_every_mode(mode, source, limit):
    def make(num_envs):
        return SyncVectorEnv([partial(Doors, source)] * num_envs, autoreset_mode=mode)

    settings = {"log_info": ("cost", "door"), "max_episode_steps": limit}
    steps = played(Task(env=make, **settings))
    alone = played(Task(env=partial(Doors, source), **settings))
    length = limit or 3
    chex.assert_trees_all_equal(steps[:length], alone[:length])
    if mode == AutoresetMode.NEXT_STEP and not limit:
        chex.assert_trees_all_equal(steps, alone)
    for number, step in enumerate(steps):
        time = number % (length + 1)
        assert ((step.obs["time"] if source == "obs" else step.obs) == time).all()
        assert (step.terminated == (time == 3)).all() and (step.truncated == (time == limit)).all()
        door = steps[number - 1].action_mask.argmax(1) * (time > 0)
        np.testing.assert_array_equal([step.reward, step.score, step.logged["door"]], [door] * 3)
        assert (step.logged["cost"] == (time > 0)).all()
        assert (step.action_mask.sum(axis=1) == 2).all() or time == length


@THOROUGH
def test_an_asynchronous_vector_trains_resumes_and_is_scored(run):
    def make(num_envs):
        carts = [partial(gymnasium.make, "CartPole-v1")] * num_envs
        return AsyncVectorEnv(carts, context="forkserver", autoreset_mode="SameStep")

    run(env=make)
    run_dir = run(env=make, total_steps=256)
    assert "resumed exactly" in (run_dir / "events.jsonl").read_text()
    assert all(row["return"] == row["length"] > 7 for row in logged_episodes(run_dir))
    few, many = (jaxrl.evaluate(run_dir, episodes=3, num_envs=n, trust=True) for n in (1, 3))
    assert few.returns == many.returns


def test_a_vector_of_its_own_kind_and_a_fixed_size(run):
    def make():
        return gymnasium.make_vec("CartPole-v1", 4, "vector_entry_point")

    run_dir = run(env=make, total_steps=512)
    assert all(row["return"] == row["length"] > 7 for row in logged_episodes(run_dir))
    result = jaxrl.evaluate(run_dir, episodes=6, trust=True)
    assert result.returns == result.lengths and len(result.returns) == 6
    with pytest.raises(InputError, match="makes 4 environments, and 5 are needed"):
        played(Task(env=make), count=5)
    with pytest.raises(InputError, match=r"ignores reset.*reset_mask"):
        played(Task(env=make, max_episode_steps=5))
    assert interface_of(ids.resolve(Task(env=lambda: SyncVectorEnv([Doors])))).most_at_once == 1


@pytest.mark.parametrize(
    "task",
    [{"env": Doors}, {"env": PureDoors, "backend": "jax", "agent": DQN}],
    ids=["gymnasium", "jax"],
)
def test_info_is_summed_over_each_episode_and_reaches_the_batch(run, tmp_path, task):
    task = task | {"log_info": ("door", "cost"), "log_every": 64}
    for steps in 64, 192:
        run_dir = run(**task, total_steps=steps)
    rows = logged_episodes(run_dir)
    assert all((row["info/door"], row["info/cost"]) == (row["return"], 3) for row in rows)
    assert len(rows) == len(read_episodes(run_dir)) == 48
    assert logged_metrics(run_dir)[-1]["info/cost"] == 3
    steps = rollout(run_dir)[0].steps
    np.testing.assert_array_equal(steps.info["door"], steps.reward)


def test_envpool_s_info_adds_up_to_its_reward_across_a_resume(run, tmp_path):
    keys = "reward_run", "reward_ctrl"
    task = {
        "env": "HalfCheetah-v4",
        "log_info": keys,
        "max_episode_steps": 25,
        "schedule_steps": 256,
    }
    run(**task, total_steps=64)
    run_dir = run(**task, total_steps=256)
    rows = logged_episodes(run_dir)
    sums = [sum(row[f"info/{key}"] for key in keys) for row in rows]
    np.testing.assert_allclose(sums, [row["return"] for row in rows], atol=1e-4)
    assert len(rows) == 8


def test_a_key_that_the_info_lacks_is_named(capsys):
    for task in Task(env="HalfCheetah"), Task(env=PureDoors, backend="jax"):
        with pytest.raises(InputError, match=r"has no 'cots'. It has .*(cost|reward_ctrl)"):
            played(Task(**vars(task) | {"log_info": "cots"}))
    played(Task(env=Doors, log_info="cots"))
    assert capsys.readouterr().err.count("has no 'cots'. It has action_mask, cost, door.") == 1
    with pytest.raises(InputError, match=r"one number, and action_mask is int8 of shape .4,."):
        played(Task(env=Doors, log_info="action_mask"))
