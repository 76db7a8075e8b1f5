import errno
import os
import re
import signal
import time
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import pytest

from jaxrl import RunError, TransformConfig, evaluate
from jaxrl.agents.uniform import RandomAgent, RandomConfig
from jaxrl.core import Plan, State
from jaxrl.runs import action_log
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.runs.events import read_events
from jaxrl.runs.logs import Logs
from jaxrl.testing import probe
from jaxrl.testing.trial import logged_episodes, saved_state
from jaxrl.training.actors import Actor
from jaxrl.training.callbacks import Watchers

RANDOM = RandomConfig(rollout_length=16)


def kinds(run_dir):
    return [event.kind for event in read_events(run_dir)]


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "AntMaze", "max_episode_steps": 20},  # its goals travel in the compiled call
        {"transform": TransformConfig(action_repeat=2, frame_stack=3)},
        {"env": probe("Uneven"), "actors": 2, "lag": 2},
        {"env": "Breakout", "transform": TransformConfig(resize=(40, 40))},
    ],
    ids=["maze", "repeat", "gymnasium-threads", "atari"],
)
def test_a_run_stopped_twice_logs_the_same_episodes(run, tmp_path, settings):
    budget = 1024 if settings.get("env") == "Breakout" else 320
    unbroken = run(agent=RANDOM, total_steps=budget, run_dir=tmp_path / "unbroken", **settings)
    for steps in 64, 192, budget:
        run_dir = run(agent=RANDOM, total_steps=steps, **settings)
    assert kinds(run_dir) == ["started", "done", *["resumed exactly", "done"] * 2]
    assert logged_episodes(run_dir) == logged_episodes(unbroken) != []


@dataclass(frozen=True)
class Hoarder(RandomAgent):
    """Keeps the types that NumPy's files cannot name in its carry and its state."""

    def init(self, key):
        return State(jnp.zeros((), jnp.bfloat16), key)

    def init_carry(self, policy, env_ids, key):
        return jax.random.split(key, len(env_ids)), jnp.zeros(len(env_ids), jnp.bfloat16)

    def act(self, policy, carry, step, key, *, explore):
        keys = jax.vmap(jax.random.fold_in, (0, None))(carry[0], 0)
        action = jax.vmap(jax.random.bernoulli)(keys).astype(jnp.int32)
        return action, (keys, carry[1] + action), carry[1]

    def learn(self, state, batch, progress, key):
        learner = jax.random.fold_in(state.learner, 0)
        return State(state.policy + batch.extras[-1, 0], learner), {}, None


@dataclass(frozen=True)
class HoarderConfig:
    def build(self, spec):
        return Hoarder(Plan(16), spec.action)


def test_keys_and_bfloat16_survive(run, tmp_path):
    unbroken = run(agent=HoarderConfig(), lag=1, total_steps=256, run_dir=tmp_path / "unbroken")
    for steps in 128, 256:
        run_dir = run(agent=HoarderConfig(), lag=1, total_steps=steps)
    states = [
        Checkpoints(x).load_state(256, Hoarder(0, 0).init(jax.random.key(0)))
        for x in (run_dir, unbroken)
    ]
    assert states[0].policy == states[1].policy > 0 and states[0].learner == states[1].learner


def test_an_environment_that_ignores_its_seed_gets_fresh_episodes(run, user_module, capsys):
    module = user_module(
        "import os, gymnasium\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Moody(CartPoleEnv):\n"
        "    def step(self, action):\n"
        "        obs, _, *rest = super().step(action)\n"
        "        return obs, os.urandom(1)[0] if not hasattr(self, 'calm') else 1.0, *rest\n"
        "    def reset(self, **options):\n"
        "        if self.state is not None:\n"
        "            self.calm = True\n"  # so only the checksum can tell
        "        return super().reset(**options)\n"
        "gymnasium.register('Moody-v0', Moody, max_episode_steps=10)\n"
    )
    for steps in 128, 256:
        run_dir = run(agent=RANDOM, env=f"{module}:Moody-v0", total_steps=steps)
    event = read_events(run_dir)[2]
    assert event.kind == "resumed afresh" and "did not repeat itself" in event.detail
    assert event.detail in capsys.readouterr().err
    assert {row["length"] for row in logged_episodes(run_dir)} <= set(range(8, 11))


def slow_down_the_replay(patch, run_dir):
    patch.setattr(Actor, "replay_actions", lambda *_: time.sleep(0.1))
    return {"exact_resume_seconds": 0.05}


def flip_an_action(patch, run_dir):
    path = run_dir / "actions/0.bin"
    path.write_bytes(b"\x07" + path.read_bytes()[1:])
    return {}


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        (lambda *_: {"exact_resume_seconds": 0}, "--exact-resume-seconds"),
        (slow_down_the_replay, "--exact-resume-seconds"),
        (flip_an_action, "actions/ is missing or damaged"),
    ],
)
def test_fresh_episodes_say_why_and_later_resumes_are_exact(run, monkeypatch, obstacle, reason):
    run_dir = run(agent=RANDOM)
    with monkeypatch.context() as patch:
        run(agent=RANDOM, total_steps=256, checkpoint_every=1, **obstacle(patch, run_dir))
    run(agent=RANDOM, total_steps=320)
    _, _, afresh, _, exactly, _ = read_events(run_dir)
    assert (afresh.kind, afresh.step) == ("resumed afresh", 128) and reason in afresh.detail
    assert "replay of 128 steps is verified" in exactly.detail
    assert [path.name for path in run_dir.glob("actions/*")] == ["128.bin"]


def test_the_action_log_stops_at_its_limit(run, monkeypatch):
    monkeypatch.setattr(action_log, "MAX_BYTES", 300)
    run_dir = run(agent=RANDOM, total_steps=640)
    assert sum(path.stat().st_size for path in run_dir.glob("actions/*")) <= 512
    assert kinds(run(agent=RANDOM, total_steps=704))[-2] == "resumed afresh"


@pytest.mark.parametrize(
    "path", ["record.json", "policy/_METADATA", "learner/_METADATA", "bookmark/arrays.npz"]
)
def test_a_damaged_checkpoint_falls_back_and_the_result_is_the_same(run, capsys, path):
    run_dir = run(checkpoint_every=1)
    state, episodes = saved_state(run_dir), logged_episodes(run_dir)
    (run_dir / "checkpoints/128" / path).write_text("?")
    assert evaluate(run_dir, episodes=1).step == (64 if path[0] in "rp" else 128)
    run(total_steps=192, checkpoint_every=1)
    assert "Falling back on step 64" in capsys.readouterr().err
    assert kinds(run_dir)[2:] == ["fell back", "resumed exactly", "done"]
    assert (run_dir / "checkpoints/damaged-128" / path).read_text() == "?"
    chex.assert_trees_all_equal(Checkpoints(run_dir).load_state(128, state), state)
    assert logged_episodes(run_dir)[: len(episodes)] == episodes


@pytest.mark.parametrize("scored", [(0, 128, 192), (0, 128)], ids=["on-the-way", "the-last"])
def test_a_signal_cuts_an_evaluation_short_and_the_resume_makes_up_for_it(run, monkeypatch, scored):
    score = Watchers._score

    def endless(self, member, *more):
        if member.record.step == 0:
            return score(self, member, *more)
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(60)
        raise AssertionError("The signal did not end the evaluation.")

    settings = {
        "agent": RANDOM,
        "evaluate_every": 128,
        "evaluate_episodes": 1,
        "total_steps": scored[-1],
    }
    with monkeypatch.context() as patch:
        patch.setattr(Watchers, "_score", endless)
        run_dir = run(**settings)
    assert read_events(run_dir)[-1].step == 128
    assert kinds(run_dir) == ["started", "stopped"]
    run(**settings)
    rows = (run_dir / "evaluations.jsonl").read_text().splitlines()
    assert [row.split(",")[0] for row in rows] == [f'{{"step": {x}' for x in scored]
    assert Checkpoints(run_dir).record(scored[-1]).evaluation > 0


def test_a_signal_during_the_replay_leaves_the_run_as_it_was(run, monkeypatch):
    run_dir = run(agent=RANDOM, total_steps=640)
    with monkeypatch.context() as patch:
        patch.setattr(Actor, "replay_actions", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        run(agent=RANDOM, total_steps=704)
    run(agent=RANDOM, total_steps=704)
    assert kinds(run_dir) == ["started", "done", "stopped", "resumed exactly", "done"]


def test_updates_too_slow_to_wait_for_are_each_saved(run, monkeypatch):
    monkeypatch.setattr("jaxrl.training.group.SLOW_SECONDS", 0)
    run_dir = run(agent=RANDOM, total_steps=256, keep_checkpoints="all")
    assert Checkpoints(run_dir).steps() == [0, 128, 192, 256]


def test_a_full_disk_is_an_error_and_the_run_resumes(run, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_dir = run(agent=RANDOM)
    for target, name in (Logs, "write_episodes"), (action_log.ActionLog, "mark"):
        with monkeypatch.context() as patch, pytest.raises(RunError, match="disk is full"):
            patch.setattr(target, name, full)
            run(agent=RANDOM, total_steps=256)
        assert kinds(run_dir)[-1] == "failed"
    unbroken = run(agent=RANDOM, total_steps=256, run_dir=tmp_path / "unbroken")
    assert logged_episodes(run(agent=RANDOM, total_steps=256)) == logged_episodes(unbroken)


def test_a_resume_names_lost_rows_and_what_may_change_the_rounding(run, capsys):
    run_dir = run(agent=RANDOM, max_episode_steps=7)
    config, log = run_dir / "config.json", run_dir / "episodes.csv"
    config.write_text(re.sub('"jax": ".*"', '"jax": "0.1"', config.read_text()))
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-3]))
    for steps in 192, 256:
        run(agent=RANDOM, max_episode_steps=7, total_steps=steps)
    assert "episodes.csv has lost 3 rows" in capsys.readouterr().err
    changed, same = (event.detail for event in read_events(run_dir)[2::2])
    assert f"jax was 0.1 and is {jax.__version__}" in changed and same.endswith("verified.")
