"""JAX fixes its devices at start-up, so the simulated ones live in a process of their own."""

import math
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import chex
import jax
import numpy as np
import pytest

from jaxrl import Config, InputError, evaluate, train_seeds
from jaxrl.core import Box, Discrete, Spec, TimeStep, Trajectory
from jaxrl.data.buffer import example_rollout
from jaxrl.maths.returns import n_step_lookahead
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.ops.packing import unpack
from jaxrl.ops.switch import without_kernel
from jaxrl.parallel.mesh import DeviceMesh
from jaxrl.process.machine import available_cpus
from jaxrl.runs.events import read_events
from jaxrl.runs.folder import read_manifest
from jaxrl.testing import Trial
from jaxrl.testing.trial import logged_episodes, saved_state
from jaxrl.training.iteration import Stepwise
from jaxrl.training.update import Learning, Schedule, TrainState, update
from tests.candidates import CANDIDATES
from tests.jax_probes import JaxTrial

GRADIENT_BASED = [name for name, x in CANDIDATES.items() if x.learns and x.critic]


@pytest.fixture(scope="module")
def on_four_devices():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JAX_NUM_CPU_DEVICES", "4")
            process.submit(int).result()
        yield lambda *call, **options: process.submit(*call, **options).result()


def updated_once(candidate, folder, name, **settings):
    trial = Trial(candidate, folder)
    replay = getattr(candidate.agent, "replay", None)
    steps = 1 + (replay.warm_up_steps if replay else 0)
    return trial.train(
        trial.pooled(), name, **{"total_steps": steps, "schedule_steps": 9999} | settings
    )


@pytest.mark.parametrize(
    "name",
    [
        x if x in ("ppo", "dqn") else pytest.param(x, marks=pytest.mark.thorough)
        for x in GRADIENT_BASED
    ],
)
def test_an_update_on_1_2_and_4_devices_agrees(on_four_devices, tmp_path, name):
    candidate = CANDIDATES[name]
    if replay := getattr(candidate.agent, "replay", None):
        agent = replace(candidate.agent, replay=replace(replay, steps_per_update=32))
        candidate = replace(candidate, agent=agent)
    one, two, four = (
        on_four_devices(updated_once, candidate, tmp_path, str(count), devices=count)
        for count in (1, 2, None)
    )
    assert '"4 x cpu"' in (four / "config.json").read_text()
    for run_dir in two, four:
        chex.assert_trees_all_close(saved_state(run_dir), saved_state(one), rtol=2e-3, atol=2e-4)
    assert evaluate(four, episodes=1).step > 0  # in this process, on one device


def update_from_pixels(devices, kernel):
    """The next policy, and how much arithmetic each device does for it."""
    network = NetworkConfig(torso="nature", hidden_sizes=(8,))
    config = replace(CANDIDATES["ppo"].agent, epochs=1, num_minibatches=1, network=network)
    spec = Spec(Box((1, 36, 36), "uint8"), Discrete(3), 4)
    agent, mesh = (
        replace(config, shared_torso=True).build(spec),
        DeviceMesh(jax.devices()[0], devices),
    )
    state, rng = jax.jit(agent.init)(jax.random.key(0)), np.random.default_rng(0)

    def rows(count, tree):
        return jax.tree.map(
            lambda x: (rng.random((count, *x.shape[1:])) * (x.dtype != bool) * 2).astype(x.dtype),
            tree,
        )

    example = example_rollout(agent, state.policy, spec)
    carry = agent.init_carry(state.policy, np.arange(4), jax.random.key(0))
    batch = example._replace(
        steps=rows(17, example.steps),
        action=rows(16, example.action),
        extras=rows(16, example.extras),
        carry=carry,
        weight=np.ones(4),
    )
    state = mesh.replicate(TrainState(state, np.uint32([0, 1])))
    arguments = state, mesh.shard(batch), None, Schedule(np.float32(0))
    with mesh.scope(), without_kernel(None if kernel else "of this test"):
        program = jax.jit(partial(update, Learning(agent))).lower(*arguments).compile()
    # XLA counts no operations for a custom call, so the kernel's are measured by its outputs.
    outputs = re.findall(
        r'= f32\[([\d,]+)\].*"jaxrl_(?:forward|input_gradient)"', program.as_text()
    )
    work = sum(math.prod(map(int, shape.split(","))) for shape in outputs)
    assert bool(work) == kernel
    learner = jax.device_get(unpack(program(*arguments)[0].agent.learner))
    return learner, work or program.cost_analysis()["flops"]


@pytest.mark.parametrize("kernel", [True, False], ids=["kernel", "XLA"])
def test_devices_share_the_work_of_a_shuffled_batch_of_images(on_four_devices, kernel):
    (alone, all_work), (shared, work_of_each) = (
        on_four_devices(update_from_pixels, n, kernel) for n in (1, 4)
    )
    chex.assert_trees_all_close(shared, alone, rtol=1e-3, atol=1e-6)
    assert work_of_each < 0.45 * all_work


def program_that_looks_ahead():
    mesh, flags = DeviceMesh(jax.devices()[0], 4), np.zeros((4, 8), bool)
    steps = TimeStep(np.zeros((4, 8, 5), np.uint8), np.zeros((4, 8), "f"), flags, flags, flags)
    batch = mesh.shard(Trajectory(steps, None, None, None, np.ones(8, "f")))
    return jax.jit(n_step_lookahead).lower(batch.steps, 0.9).compile().as_text()


def test_devices_exchange_no_replayed_observations(on_four_devices):
    assert not re.search("all-(gather|reduce|to-all)", on_four_devices(program_that_looks_ahead))


def test_actors_on_their_own_devices_collect_the_same_and_resume_on_fewer(
    on_four_devices, tmp_path
):
    candidate = replace(CANDIDATES["ppo"], actors=2, lag=1)
    apart = on_four_devices(
        updated_once, candidate, tmp_path, "apart", total_steps=256, actor_devices=2
    )
    assert "2 x cpu, and 2 to act" in (apart / "config.json").read_text()
    for name in "apart", "together":
        together = updated_once(candidate, tmp_path, name, total_steps=384)
    assert read_events(apart)[-2].kind == "resumed exactly"
    assert logged_episodes(apart) == logged_episodes(together)


@pytest.mark.parametrize("settings", [{"devices": 64}, {"actor_devices": 63, "actors": 64}])
def test_more_devices_than_there_are_is_refused(run, settings):
    with pytest.raises(InputError, match=re.escape("Lower --devices or --actor-devices")):
        run(num_envs=64, **settings)


def devices_of_runs(folder, *most):
    runs = [
        updated_once(CANDIDATES["random"], folder, str(n), xla_threads=3, cpu_devices=n)
        for n in most
    ]
    return [read_manifest(run).device for run in runs]


def test_a_run_splits_the_cpu_by_its_threads_and_the_next_need_not_follow(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert process.submit(devices_of_runs, tmp_path, 8, 1).result() == ["2 x cpu", "cpu"]


def trained_together(candidate, folder):
    trial = Trial(candidate, folder)
    config = Config(**trial.pooled(), agent=candidate.agent, num_envs=2, run_dir=folder)
    config = replace(config, schedule_steps=256, checkpoint_every=999)
    run, seeds_of_replay = Stepwise.run, set()  # that a device holds after an iteration

    def spy(*arguments):
        state, results = run(*arguments)
        for column in jax.tree.leaves(state.replay):
            seeds_of_replay.update(len(x.data) for x in column.addressable_shards)
        return state, results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepwise, "run", spy)
        for steps in 192, 256:
            train_seeds(replace(config, total_steps=steps), [1, 2])
    return seeds_of_replay


@pytest.mark.parametrize("name", [pytest.param("ppo", marks=pytest.mark.thorough), "dqn"])
def test_seeds_on_a_split_cpu_learn_what_they_do_on_one_device(tmp_path, name):
    if available_cpus() == 1 or jax.default_backend() != "cpu":
        pytest.skip("It needs several CPUs, and no accelerator.")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        shares = process.submit(trained_together, CANDIDATES[name], tmp_path / "split").result()
    assert shares == ({1} if name == "dqn" else set())
    trained_together(CANDIDATES[name], tmp_path / "whole")
    split, whole = tmp_path / "split/seed2", tmp_path / "whole/seed2"
    assert read_manifest(split).device == "2 x cpu"
    assert read_events(split)[-2].kind == "resumed exactly"
    chex.assert_trees_all_close(saved_state(split), saved_state(whole), rtol=2e-3, atol=2e-4)


def test_jax_environments_on_two_devices_play_as_on_one(on_four_devices, tmp_path):
    one, two = (
        on_four_devices(
            JaxTrial(CANDIDATES["ppo"], tmp_path).train,
            {"env": "gymnax/CartPole-v1"},
            str(count),
            devices=count,
        )
        for count in (1, 2)
    )
    assert logged_episodes(one) == logged_episodes(two) != []
    chex.assert_trees_all_close(saved_state(one).policy, saved_state(two).policy, atol=1e-3)
