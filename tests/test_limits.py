"""Sizes past a limit are refused, and no process outlasts a signal."""

import signal
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from jaxrl import Config, InputError, RunError, evaluate
from jaxrl.agents.dqn import DQNConfig
from jaxrl.agents.ppo import PPO, PPOConfig
from jaxrl.agents.uniform import RandomConfig
from jaxrl.core import ReplayConfig
from jaxrl.envs import ids
from jaxrl.envs.make import make_pool
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.parallel.hosts import Hosts
from jaxrl.parallel.mesh import DeviceMesh
from jaxrl.process import machine
from jaxrl.runs.events import read_events
from jaxrl.training.memory import Memory
from jaxrl.training.setup import Setup
from tests.conftest import TINY_PPO


def test_sizes_are_refused_before_anything_is_made(run, monkeypatch, tmp_path):
    monkeypatch.setattr("jaxrl.process.machine.available_bytes", lambda: 2 * 10**9)
    monkeypatch.setattr("jaxrl.training.train.Run", None)  # or they would take all memory
    wide = replace(TINY_PPO, network=NetworkConfig(hidden_sizes=(16_000, 16_000)))
    for attempt, message in [
        (lambda: NetworkConfig(hidden_sizes=(100_000, 100_000)), "and 16384, not .100000"),
        (lambda: PPOConfig(epochs=10**9), "epochs must be"),
        (lambda: run(xla_threads=65_536), "xla-threads must be"),
        (lambda: run(evaluate_episodes=10**10), "evaluate-episodes must be"),
        (lambda: evaluate(tmp_path, episodes=2 * 10**9), "episodes must be"),
        (lambda: run(agent=wide), "A policy of 512,2.* GB"),
        (
            lambda: run(env="Humanoid", num_envs=65_536, agent=RandomConfig(rollout_length=1)),
            "environments need",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            attempt()
    assert not (tmp_path / "run").exists()


# 0.18 GB of agent and 0.17 GB of replay.
LARGE_DQN = DQNConfig(
    network=NetworkConfig(hidden_sizes=(2400, 2400)), replay=ReplayConfig(capacity=4_700_000)
)


def replay_on(place, platform, host, device, monkeypatch):
    """Where a run would keep its replay, on a machine with so many GB."""
    monkeypatch.setattr("jaxrl.ops.switch.platform", lambda: platform)
    monkeypatch.setattr("jaxrl.process.machine.available_bytes", lambda: host * 10**9)
    monkeypatch.setattr(DeviceMesh, "bytes_of_each_device", lambda _: device * 10**9)
    config = ids.resolve(Config(env="CartPole", agent=LARGE_DQN, replay_on=place))
    return Memory(Setup([config], jax.devices()[0], Hosts(), 1)).replay_place()


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        (
            ("auto", "cpu", 0.3, 0.3),
            "0.4 GB in all, and .* has 0.3.*\n.*policy.*\n.*replay",
        ),
        (("auto", "gpu", 0.3, 9), "in all, and this machine has 0.3"),
        (("auto", "gpu", 9, 0.1), "A policy .* 0.2 GB, and the device has 0.1 GB"),
        (("device", "gpu", 9, 0.3), "the 0.1 GB that the rest of the run leaves"),
    ],
)
def test_parts_that_fit_one_by_one_must_fit_together_on_the_host_and_the_device(
    machine, message, monkeypatch
):
    with pytest.raises(InputError, match=message):
        replay_on(*machine, monkeypatch)


@pytest.mark.parametrize(("device", "kind"), [(0.4, "host"), (0.6, "device")])
def test_replay_takes_at_most_half_of_what_the_rest_leaves(device, kind, monkeypatch):
    assert replay_on("auto", "gpu", 9, device, monkeypatch) == kind


def test_running_out_of_memory_is_one_message_and_the_run_resumes(run, monkeypatch, tmp_path):
    def greedy(self, batch):
        half_a_petabyte = jnp.outer(jnp.arange(2**24) * batch.steps.reward.sum(), jnp.arange(2**23))
        return jnp.sort(half_a_petabyte)[batch.action, 0]

    with monkeypatch.context() as patch:
        patch.setattr(PPO, "added_to_rewards", greedy)
        with pytest.raises(RunError, match=r"not enough memory .*lower --num-envs") as error:
            run()
    assert "\n" not in str(error.value) and read_events(tmp_path / "run")[-1].kind == "failed"
    assert read_events(run())[-1].kind == "done"


REUSE = """
from jaxrl.process.machine import resident_bytes

def small_blocks():
    return [bytes([1]) * 20_000 for _ in range(5000)]

kept = small_blocks()[::100]  # these keep the heap from shrinking
before = resident_bytes()
kept += small_blocks()
print(resident_bytes() - before)
"""


def test_memory_that_was_freed_does_not_hide_the_size_of_what_comes_next():
    # In its own process, where nothing of an earlier test is freed meanwhile.
    assert int(subprocess.check_output([sys.executable, "-c", REUSE])) > 80e6


def test_memory_that_is_freed_while_environments_are_measured_does_not_hide_them(run, monkeypatch):
    garbage = [bytes([1]) * 10**8]

    def free_and_make(*arguments):
        garbage.clear()
        return make_pool(*arguments)

    monkeypatch.setattr("jaxrl.training.memory.make_pool", free_and_make)
    monkeypatch.setattr("jaxrl.process.machine.available_bytes", lambda: 2 * 10**9)
    monkeypatch.setattr("jaxrl.training.train.Run", None)
    with pytest.raises(InputError, match="32,768 environments need"):
        run(env="Humanoid", num_envs=32_768, agent=RandomConfig(rollout_length=1))


def test_a_grid_that_is_too_large_is_refused_before_an_episode_is_played(run):
    folder = run(agent=RandomConfig(rollout_length=1), total_steps=1)
    with pytest.raises(InputError, match="past the limit of 8192"):
        evaluate(folder, grid=True, episodes=36, scale=16)
    assert not (folder / "evaluation").exists()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/job_7/memory.max": "1000",
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/slurm/job_7\n3:cpu,cpuacct:/slurm/job_7",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": "1000",
                "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_a_job_s_nested_control_group_sets_its_limits(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "cgroup")
    assert (machine.available_bytes(), machine.available_cpus()) == (1000, 1)


STUCK = """
import ctypes, gymnasium, jaxrl
from gymnasium.envs.classic_control import CartPoleEnv
from jaxrl.agents.uniform import RandomConfig
from jaxrl.cli import deadline

class Stuck(CartPoleEnv):
    def step(self, action):
        print("stepping", flush=True)
        lock = ctypes.create_string_buffer(64)
        for _ in range(2):  # a deadlock in C, with Python's lock held
            ctypes.PyDLL(None).pthread_mutex_lock(lock)

deadline.SECONDS = 1
gymnasium.register("Stuck-v0", Stuck)
jaxrl.run_experiment(jaxrl.Config(env="Stuck-v0", agent=RandomConfig(), num_envs=1))
"""


def test_a_process_that_is_stuck_ends_after_a_signal_and_says_where(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    command = [sys.executable, "stuck.py"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "stepping\n" in process.stderr
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            process.send_signal(signal.SIGTERM)
            assert process.wait(20) == -signal.SIGUSR2
        finally:
            process.kill()
        said = process.stderr.read()
    assert "after a signal" in said and 'stuck.py", line 12 in step' in said
