"""What a compiler might do to EnvPool's calls, done to them by hand."""

from contextlib import closing

import jax
import numpy as np
import pytest

from jaxrl import RunError
from jaxrl.agents.uniform import RandomConfig
from jaxrl.envs import ids
from jaxrl.envs.envpool import lockstep
from jaxrl.envs.envpool.registry import import_envpool
from jaxrl.envs.half_pools import HalfPools
from jaxrl.envs.make import make_pool
from jaxrl.envs.task import Task
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.runs.events import read_events

# Each takes EnvPool's own recv and send, and gives those that the rollout calls instead.
FAULTS = {
    "second-recv": lambda recv, send: (lambda handle: recv(recv(handle)[0]), send),
    "second-send": lambda recv, send: (recv, lambda handle, x: send(send(handle, x), x)),
    "no-send": lambda recv, send: (recv, lambda handle, x: handle),
}
ADVICE = "out of step with its environments.*--no-compile-rollout"


@pytest.fixture
def rewire(monkeypatch):
    """Passes each pool's compiled calls through a function."""
    mixin = import_envpool().python.lax.XlaMixin
    real = mixin.xla

    def rewire(change):
        def xla(pool):
            handle, recv, send, step = real(pool)
            return handle, *change(recv, send), step

        monkeypatch.setattr(mixin, "xla", xla)

    return rewire


@pytest.fixture
def unread(monkeypatch):
    """The fault is one that the program's text does not show."""
    monkeypatch.setattr(lockstep, "require_paired", lambda program: None)


@pytest.mark.parametrize("half_pools", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_copied_or_dropped_call_is_found_in_the_program(run, rewire, fault, half_pools):
    rewire(FAULTS[fault])
    with pytest.raises(RunError, match=ADVICE) as error:
        run(agent=RandomConfig(rollout_length=4), half_pools=half_pools)
    assert "must take turns" in str(error.value)


@pytest.mark.parametrize("half_pools", [False, True])
def test_a_second_recv_is_found_in_the_steps_too(run, rewire, unread, tmp_path, half_pools):
    def with_two(recv, send):
        def twice(handle):
            # As XLA's copy did, both have results in use, so they do not share their memory.
            handle, (*step, info) = recv(handle)
            handle, (*_, unwritten) = recv(handle)
            return handle, (*step, unwritten | {"kept": info})

        return twice, send

    rewire(with_two)
    with pytest.raises(RunError, match=ADVICE):
        run(half_pools=half_pools)
    assert Checkpoints(tmp_path / "run").steps() == [0]
    assert "out of step" in read_events(tmp_path / "run")[-1].detail


def test_a_recv_before_its_send_is_found_in_the_steps(run, rewire, unread):
    def reordered(recv, send):
        def recv_and_send(handle):
            handle, result = recv(handle)
            return send(handle, np.zeros(4, np.int32)), result

        return recv_and_send, lambda handle, x: handle

    rewire(reordered)
    with pytest.raises(RunError, match=ADVICE):
        run(agent=RandomConfig(rollout_length=4))


def test_half_pools_whose_calls_are_swapped_are_found_in_the_program(run, rewire):
    receivers = []

    def swapped(recv, send):
        receivers.append(recv)
        other = 1 - receivers.index(recv)
        return lambda handle: receivers[other](handle), send

    rewire(swapped)
    with pytest.raises(RunError, match="must take turns"):
        run(agent=RandomConfig(rollout_length=4), half_pools=True)


def test_half_pools_that_are_swapped_are_found_though_their_steps_have_equal_numbers(
    run, monkeypatch
):
    def swapped(pool, traced=HalfPools.traced):
        env = traced(pool)
        return env._replace(halves=env.halves[::-1])

    monkeypatch.setattr(HalfPools, "traced", swapped)
    with pytest.raises(RunError, match=ADVICE):
        run(env="Pendulum", agent=RandomConfig(rollout_length=4), half_pools=True)


def test_the_replay_of_a_resume_is_checked(run, rewire, monkeypatch):
    run(total_steps=64)
    checked = []
    monkeypatch.setattr(lockstep, "require_paired", checked.append)
    run(total_steps=128)
    assert [len(lockstep.pool_calls(x)) for x in checked] == [4, 4]


@pytest.mark.parametrize(
    ("env_id", "number", "over", "due"),
    [
        ([0, 1], [5, 0], [False, False], [6, 1]),
        ([0, 1], [5, 0], [True, False], [0, 1]),
        ([0, 1], [4, 0], [False, False], [-1, 1]),  # the step before, again
        ([1, 0], [5, 0], [False, False], [-1, -1]),
    ],
)
def test_each_row_must_be_its_own_environment_s_next_step(env_id, number, over, due):
    link = lockstep.Link(None, np.array([5, 0]))
    assert link.received(0, *map(np.array, (env_id, number, over))).due.tolist() == due


IN_A_BRANCH = """
%branch (x: u8[8]) -> u8[8] {
  %c = u8[8] custom-call(%x), custom_call_target="Pool_1_recv"
}

ENTRY %main (x: u8[8]) -> u8[8] {
  %a = u8[8] custom-call(%x), custom_call_target="Pool_1_send"
  %b = u8[8] custom-call(%a), custom_call_target="Pool_1_recv"
  %c = u8[8] conditional(%x, %b), branch_computations={%branch}
}
"""


@pytest.mark.parametrize(
    ("program", "message"), [(IN_A_BRANCH, "send, recv, recv"), ("", "no call")], ids=["if", "none"]
)
def test_a_call_in_a_branch_counts_and_a_program_without_calls_does_not_pass(program, message):
    with pytest.raises(RunError, match=message):
        lockstep.require_paired(program)


def test_a_lost_step_is_not_made_up_for():
    link = lockstep.Link(None, np.array([lockstep.LOST]))
    for number in lockstep.LOST, 0:
        assert link.received(0, *map(np.array, ([0], [number], [True]))).due == lockstep.LOST


def test_the_calls_have_side_effects_for_xla_and_none_for_jax_s_dispatch():
    with closing(make_pool(ids.resolve(Task(env="HalfCheetah")), [0])) as pool:
        env = pool.traced()
        traced = jax.jit(env.step).trace(env.state, np.zeros((1, 6), "f"))
    assert not traced.jaxpr.effects
    assert traced.lower().as_text().count("has_side_effect = true") == 2


def test_a_lost_life_and_a_time_limit_keep_step():
    task = ids.resolve(Task(env="Breakout", max_episode_steps=60))
    with closing(make_pool(task, [0, 1])) as pool:
        pool.reset()
        env = pool.traced()
        link, steps = jax.lax.scan(env.step, env.state, np.ones((130, 2), np.int32))
    assert steps.truncated.sum() == 4 and steps.lives.min() < 5
    assert (link.due ^ env.state.due ^ 1).tolist() == [9, 9]  # without the pool's number
