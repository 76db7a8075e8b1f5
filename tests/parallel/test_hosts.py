"""Real processes on loopback."""

import signal
import socket
import subprocess
import sys
import time

import pytest

from jaxrl import InputError, evaluate
from jaxrl.parallel.hosts import HostsConfig, _launched_processes
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.runs.events import read_events
from jaxrl.testing.trial import logged_episodes

# With few updates: each waits for the other process, which on a busy machine takes long.
PPO = (
    "experiments.ppo_control --total-steps 60000 --agent.epochs 4 --agent.num-minibatches 4 "
    "--agent.learning-rate 2e-3"
)
DQN = (
    "experiments.dqn_control "
    "--total-steps 50000 --num-envs 8 --agent.n-steps 20 --agent.learning-rate 3e-3 "
    "--agent.network.hidden-sizes 64 64 --agent.replay.steps-per-update 16 "
    "--agent.replay.batch-size 128 --agent.normalise.observations"
)


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch(line, own=("", "")):
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared = f"--hosts.count 2 --hosts.coordinator 127.0.0.1:{free.getsockname()[1]}"
        for rank in 0, 1:
            flags = f"{line} {shared} --hosts.rank {rank} {own[rank]} --no-tensorboard --run-dir"
            command = [sys.executable, "-m", *flags.split(), tmp_path / "run"]
            started.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        return started[-2:]

    yield launch
    for process in started:
        process.kill()
        process.communicate()


def outcomes(processes):
    return [(x.communicate(timeout=400)[1], x.returncode) for x in processes]


def wait_for_checkpoint(run_dir, processes):
    while not any(Checkpoints(run_dir).steps()):
        assert all(x.poll() is None for x in processes), outcomes(processes)
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("line", "victim"),
    [
        (PPO, 1),
        pytest.param(DQN, 0, marks=pytest.mark.thorough),
    ],
    ids=["ppo", "dqn"],
)
def test_two_hosts_solve_cartpole_and_survive_the_loss_of_one(launch, tmp_path, line, victim):
    run_dir, processes = tmp_path / "run", launch(line)
    wait_for_checkpoint(run_dir, processes)
    processes[victim].kill()
    text, status = outcomes(processes)[1 - victim]
    assert status != 0 and (victim == 0 or "Another host has stopped" in text), text

    (text, status), (other_text, other_status) = outcomes(launch(line))
    assert status == other_status == 0, text + other_text
    assert "2 x cpu on 2 hosts" in text and "steps/s" not in other_text
    assert [event.kind for event in read_events(run_dir)][-2:] == ["resumed exactly", "done"]
    episodes = logged_episodes(run_dir)
    firsts = {row["env"]: row["length"] for row in reversed(episodes)}
    half = len(firsts) // 2
    assert [firsts[env] for env in range(half)] != [firsts[half + env] for env in range(half)]
    assert evaluate(run_dir, episodes=20).mean_return >= 475


@pytest.mark.thorough
def test_a_signal_to_one_host_saves_all_and_a_single_process_goes_on(launch, tmp_path):
    line = "experiments.dqn_control --agent.replay.prioritised --checkpoint-every 2000"
    run_dir, processes = tmp_path / "run", launch(line)
    wait_for_checkpoint(run_dir, processes)
    processes[1].terminate()
    assert [status for _, status in outcomes(processes)] == [128 + signal.SIGTERM] * 2
    budget = Checkpoints(run_dir).choose("latest") + 400
    flags = f"{line} --total-steps {budget} --run-dir"
    subprocess.run([sys.executable, "-m", *flags.split(), run_dir], check=True)
    assert "another number of hosts" in read_events(run_dir)[-2].detail


@pytest.mark.thorough
def test_hosts_with_different_flags_are_refused(launch):
    for text, status in outcomes(launch("experiments.ppo_control", ("", "--seed 2"))):
        assert status != 0 and ("flags or run folders differ" in text or "coordinat" in text)


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({}, 1),
        ({"SLURM_NTASKS": "4"}, 1),  # a batch script without srun
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}, 4),
        ({"OMPI_COMM_WORLD_SIZE": "3"}, 3),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, 2),
    ],
)
def test_launchers_are_recognised(monkeypatch, variables, count):
    monkeypatch.setattr("os.environ", variables)
    assert _launched_processes() == count


@pytest.mark.parametrize(
    "flags",
    [
        {"count": 2, "rank": 2, "coordinator": "localhost:1"},
        {"count": 2, "rank": 0},
        {"rank": 0, "coordinator": "localhost:1"},
        {"count": 2, "rank": 0, "coordinator": "localhost"},
    ],
)
def test_incomplete_flags_are_refused(flags):
    with pytest.raises(InputError, match=r"rank|HOST:PORT"):
        HostsConfig(**flags)
