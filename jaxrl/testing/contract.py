"""What every agent must do. Each check rules out a kind of fault that fails silently in RL.

@pytest.mark.parametrize("check", checks_for(candidate))
def test_contract(check, tmp_path):
    check(Trial(candidate, tmp_path))
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import TimeStep, Trajectory
from jaxrl.envs.make import find_spec
from jaxrl.errors import InputError, RunError
from jaxrl.evaluation.evaluator import evaluate
from jaxrl.evaluation.saved import load_policy
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.runs.events import read_events
from jaxrl.runs.files import as_json
from jaxrl.runs.folder import read_manifest, write_manifest
from jaxrl.spaces.shapes import placeholders
from jaxrl.testing.probes import probe
from jaxrl.testing.trial import (
    Candidate,
    Trial,
    extra,
    logged_episodes,
    logged_metrics,
    rollout,
    saved_state,
)

Check: TypeAlias = Callable[[Trial], None]

_CHECKS: list[tuple[Check, tuple[str, ...]]] = []


def checks_for(candidate: Candidate) -> list[Check]:
    """Returns the contract checks that apply to a candidate."""
    return [check for check, traits in _CHECKS if all(getattr(candidate, t) for t in traits)]


def _check(*traits: str) -> Callable[[Check], Check]:
    """Registers a check, for the candidates of which these fields are true."""

    def register(check: Check) -> Check:
        _CHECKS.append((check, traits))
        return check

    return register


@contextmanager
def _raises(kind: type[Exception], *words: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert all(word in str(error) for word in words), f"{error} lacks one of {words}"
    else:
        raise AssertionError(f"No {kind.__name__} was raised.")


def _short_episodes(trial: Trial) -> dict[str, Any]:
    """The EnvPool task of most checks, so that they can share a run."""
    return trial.pooled(max_episode_steps=6, log_every=1, schedule_steps=trial.candidate.steps)


def _assert_values(run_dir: Path, expected: float) -> None:
    value = logged_metrics(run_dir)[-1].get("q")
    if value is None:
        batch, _ = rollout(run_dir)
        value = extra(batch.extras, "value")[~batch.steps.last[:-1]].mean()
    np.testing.assert_allclose(value, expected, rtol=0.08)


def _window(batch: Trajectory, start: int, length: int) -> Trajectory:
    steps = jax.tree.map(lambda x: x[start : start + length + 1], batch.steps)
    action, extras = jax.tree.map(lambda x: x[start : start + length], (batch.action, batch.extras))
    return Trajectory(steps, action, extras, None, batch.weight)


@_check("learns", "critic")
def time_limits_bootstrap(trial: Trial) -> None:
    """Checks that values bootstrap at a time limit.

    A reward of 1 forever at discount 0.9 is worth 10. A limit taken for an ending gives about 3.
    """
    # Memory could count the steps to a fixed limit, where no target would anchor the value.
    task = trial.probe("Sudden") if trial.candidate.remembers else trial.probe("Const", length=5)
    _assert_values(trial.solve(task), 10.0)


@_check("learns", "critic")
def endings_do_not_bootstrap(trial: Trial) -> None:
    """Checks that values do not bootstrap at a terminal step: one reward of 1 is worth 1."""
    _assert_values(trial.solve(trial.probe("Const", length=1, ends=True)), 1.0)


@_check("learns")
def reset_steps_are_not_learned_from(trial: Trial) -> None:
    """Checks that rewards and actions of reset steps do not affect an update, while others do."""
    for name, task in ("probe", trial.probe("Count", length=6)), ("pool", _short_episodes(trial)):
        run_dir = trial.trained(task, name)
        agent = load_policy(run_dir, "latest", trust=True).agent
        learn, state, (batch, _) = jax.jit(agent.learn), saved_state(run_dir), rollout(run_dir)
        reset = np.asarray(batch.steps.last[:-1])
        assert reset[6].all() and not reset[:6].any()
        if agent.plan.replay:  # windows that start with an episode's last transition
            batch, reset = _window(batch, 5, agent.plan.window), reset[5:][: agent.plan.window]
        results = []
        for rows in np.zeros_like(reset), reset, ~reset:
            # Unequal, or a ranking of the environments would not notice.
            reward = batch.steps.reward.at[1:].add(rows * 7.0 * np.arange(rows.shape[1])[None])
            action = batch.action.at[rows].set(0)
            spoiled = batch._replace(steps=batch.steps._replace(reward=reward), action=action)
            results.append(learn(state, spoiled, jnp.zeros(()), jax.random.key(0))[0])
        chex.assert_trees_all_equal(results[0], results[1])
        with _raises(AssertionError):
            chex.assert_trees_all_equal(results[0], results[2])


@_check()
def episodes_are_logged_once_and_whole(trial: Trial) -> None:
    """Checks that each episode is logged once, at the right step and with its full length."""
    num_envs = trial.candidate.num_envs
    for name, task in ("probe", trial.probe("Count", length=6)), ("pool", _short_episodes(trial)):
        run_dir = trial.trained(task, name)
        rows, steps = logged_episodes(run_dir), Checkpoints(run_dir).choose("latest")
        plan = load_policy(run_dir, "latest", trust=True).agent.plan
        time = np.arange(steps // num_envs)
        since_start = time % plan.rollout_length if plan.restarts else time
        # An episode takes six steps, and one more starts the next.
        ends = [
            t * num_envs + env + 1 for t in time[since_start % 7 == 5] for env in range(num_envs)
        ]
        assert [row["step"] for row in rows] == ends
        assert {row["length"] for row in rows} == {6}
        if task["env"] in (probe("Count"), "CartPole-v1"):
            assert {row["return"] for row in rows} == {6}


@_check()
def evaluation_does_not_depend_on_num_envs(trial: Trial) -> None:
    """Checks that evaluation gives the same episodes however many are run at once."""
    for name, task in ("probe", trial.probe("Uneven")), ("pool", _short_episodes(trial)):
        run_dir = trial.trained(task, name)
        play = partial(evaluate, run_dir, episodes=12, max_episode_steps=100, actions="sampled")
        returns = set[float]()
        # A trained policy may end every episode alike, which would hide a mix-up. The first varies.
        for step in Checkpoints(run_dir).steps():
            few, all_at_once = (play(checkpoint=step, num_envs=n, trust=True) for n in (7, 12))
            assert (few.returns, few.lengths) == (all_at_once.returns, all_at_once.lengths)
            returns.update(few.returns)
        assert len(returns) > (3 if trial.candidate.critic else 1)  # a population narrows


@_check()
def intervals_do_not_change_the_result(trial: Trial) -> None:
    """Checks that logging, checkpoint intervals and thread counts do not change what is learned."""
    plain = trial.trained(_short_episodes(trial), name="plain")
    busy = trial.train(
        _short_episodes(trial),
        name="busy",
        log_every=300,
        checkpoint_every=1,
        tensorboard=True,
        env_threads=2,
    )
    chex.assert_trees_all_equal(saved_state(plain), saved_state(busy))
    assert logged_episodes(plain) == logged_episodes(busy)


@_check()
def both_rollout_paths_agree(trial: Trial) -> None:
    """Checks that a compiled rollout matches one that is stepped from Python."""
    run_dir = trial.trained(_short_episodes(trial))
    compiled, stepped = (rollout(run_dir, compile_rollout=path) for path in (True, False))
    chex.assert_trees_all_close(compiled, stepped, rtol=1e-5, atol=1e-5)


@_check("learns")
def off_centre_optimum_is_reached_and_survives_reload(trial: Trial) -> None:
    """Checks that the agent solves the `Target` probe, and that its saved policy does too.

    The cue sits at 1,000 +- 1, so a loaded policy fails without the normaliser's statistics.
    """
    result = evaluate(trial.solve(trial.probe("Target", shift=1000)), episodes=20, trust=True)
    assert result.mean_return > 0.9, result.returns


@_check()
def a_new_process_plays_the_same(trial: Trial) -> None:
    """Checks that evaluation in a new process gives the same returns."""
    run_dir = trial.trained(_short_episodes(trial))
    here = evaluate(run_dir, episodes=20, trust=True)
    command = ["-m", "jaxrl", "evaluate", str(run_dir), "--episodes", "20", "--trust", "--json"]
    output = subprocess.run([sys.executable, *command], capture_output=True, check=True).stdout
    assert json.loads(output)["returns"] == here.returns


@_check("learns", "remembers")
def a_cue_is_remembered_for_eight_steps(trial: Trial) -> None:
    """Checks that a recurrent agent solves the `Recall` probe.

    Without memory, or with one that differs between acting and learning, it scores 0.5.
    """
    steps = 4 * trial.candidate.steps
    result = evaluate(
        trial.train(trial.probe("Recall"), total_steps=steps), episodes=40, trust=True
    )
    assert result.mean_return >= (0.9 if trial.candidate.box else 0.95), result.returns


@_check()
def resume_is_exact(trial: Trial) -> None:
    """Checks that a stopped and resumed run equals an uninterrupted one.

    It fails if the agent keeps anything outside its state and its carry.
    """
    task = _short_episodes(trial)
    unbroken = trial.trained(task, name="unbroken")
    budget = Checkpoints(unbroken).choose("latest")
    run_dir = trial.train(task, total_steps=budget // 2)
    trial.train(task, total_steps=budget)
    assert "resumed exactly" in [event.kind for event in read_events(run_dir)]
    chex.assert_trees_all_equal(saved_state(run_dir), saved_state(unbroken))
    assert logged_episodes(run_dir) == logged_episodes(unbroken)
    for name in "step", "updates", "learning_rate", "epsilon":
        found, expected = (
            [row.get(name) for row in logged_metrics(x)] for x in (run_dir, unbroken)
        )
        assert found == expected


@_check()
def another_config_is_refused(trial: Trial) -> None:
    """Checks that resuming with another seed is refused, and leaves the folder unchanged."""
    run_dir = trial.trained(_short_episodes(trial))
    before = {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
    with _raises(InputError, "--seed: 1 in the folder, 2 now"):
        trial.train(_short_episodes(trial), seed=2)
    assert before == {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}


@_check()
def noise_is_drawn_apart(trial: Trial) -> None:
    """Checks that exploration noise is independent across environments and action dimensions.

    It samples 10,000 actions for two environments that observe the same thing.
    """
    config, agent, policy, _ = load_policy(trial.trained(trial.probe("Uneven")), 0, trust=True)
    no, shapes = jnp.zeros(2, bool), placeholders(find_spec(config, 2).obs, 2)
    step = TimeStep(jax.tree.map(jnp.ones_like, shapes), jnp.zeros(2), ~no, no, no)

    ids = jnp.array([0, config.num_envs - 1])  # neighbours may share a candidate

    def draw(key: jax.Array) -> jax.Array:
        carry_key, act_key = jax.random.split(key)
        carry = agent.init_carry(policy, ids, carry_key)
        return agent.act(policy, carry, step, act_key, explore=True)[0].ravel()

    draws = np.asarray(jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), 10_000)))
    spread = draws.std(axis=0)
    if trial.candidate.even_noise:
        assert spread.min() > 0.05 and spread.max() < 1.1 * spread.min()
    one, other = spread.reshape(2, -1)
    np.testing.assert_allclose(one, other, rtol=0.1)
    np.testing.assert_allclose(np.corrcoef(draws.T), np.eye(len(spread)), atol=0.05)


@_check()
def nan_stops_the_run_and_keeps_a_good_checkpoint(trial: Trial) -> None:
    """Checks that a NaN reward stops the run, and that the latest checkpoint is finite."""
    steps, num_envs = trial.candidate.steps, trial.candidate.num_envs
    task = trial.probe("Const", nan_from=steps // 8 // num_envs)
    with _raises(RunError, "NaN", "reward of environment 0", "between steps"):
        trial.train(task, total_steps=steps, checkpoint_every=1)
    assert 0 < Checkpoints(trial.folder / "run").choose("latest") < steps
    chex.assert_tree_all_finite(saved_state(trial.folder / "run"))


@_check()
def dict_key_order_does_not_matter(trial: Trial) -> None:
    """Checks that the order of an observation's keys does not change the actions."""
    one, other = (
        trial.train(trial.probe("Target", keys=keys), name=keys[0])
        for keys in (["cue", "extra"], ["extra", "cue"])
    )
    chex.assert_trees_all_equal(rollout(one)[1].action, rollout(other)[1].action)


@_check()
def budgets_pass_32_bits(trial: Trial) -> None:
    """Checks that step counts and schedules still work beyond 2^31 steps."""
    task = _short_episodes(trial) | {"schedule_steps": None}
    run_dir = trial.train(task, total_steps=3 * 10**9, total_episodes=1)
    # Skip ahead, and run the last steps of the budget.
    checkpoints, late = Checkpoints(run_dir), 3 * 10**9 - 1
    record = checkpoints.record(checkpoints.choose("latest"))
    moved = (run_dir / f"checkpoints/{record.step}").rename(run_dir / f"checkpoints/{late}")
    (moved / "record.json").write_bytes(as_json(replace(record, step=late)))
    # Its schedules are then at their end, as are those of a copy whose horizon is one step.
    manifest = read_manifest(ended := shutil.copytree(run_dir, trial.folder / "ended"))
    write_manifest(ended, replace(manifest, config=manifest.config | {"schedule_steps": 1}))
    for name in run_dir.name, ended.name:
        trial.train(task, name, total_steps=3 * 10**9, exact_resume_seconds=0)
    chex.assert_trees_all_equal(saved_state(run_dir), saved_state(ended))
    assert logged_metrics(run_dir)[-1]["step"] >= 3 * 10**9
    assert logged_episodes(run_dir)[-1]["step"] > late


@_check()
def nothing_recompiles(trial: Trial) -> None:
    """Checks that a long run compiles no more functions than a short one."""
    traces: list[str] = []

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event.endswith("jaxpr_to_mlir_module_duration"):
            traces.append(event)

    trial.trained(_short_episodes(trial), name="warm-up")
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        trial.train(_short_episodes(trial), name="short", total_steps=trial.candidate.steps // 16)
        short = len(traces)
        trial.train(_short_episodes(trial), name="long")
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert 0 < len(traces) - short <= short
