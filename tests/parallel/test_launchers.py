"""Hosts that Open MPI starts, and hosts with network stacks of their own."""

import os
import shutil
import subprocess
import sys
import time

import chex
import pytest

from jaxrl import evaluate
from jaxrl.parallel.runtime import HEARTBEAT_SECONDS
from jaxrl.runs.events import read_events
from jaxrl.testing.trial import logged_episodes, saved_state
from tests.parallel.test_hosts import PPO, outcomes, wait_for_checkpoint

pytestmark = pytest.mark.thorough


def test_two_ranks_of_open_mpi_find_each_other_and_solve_cartpole(tmp_path):
    if not shutil.which("mpirun"):
        pytest.skip("It needs Open MPI.")
    mpirun = "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"
    command = *mpirun, sys.executable, "-m", *PPO.split(), "--run-dir", tmp_path
    ended = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert ended.returncode == 0 and "on 2 hosts" in ended.stderr, ended.stderr
    assert evaluate(tmp_path, episodes=20).mean_return >= 475


class Network:
    """Two network namespaces, joined by one cable and to nothing else."""

    def __init__(self):
        self.names, self.processes = [f"jaxrl{os.getpid()}-{rank}" for rank in (0, 1)], []

    def ip(self, rank, words):
        subprocess.run(["ip", "-n", self.names[rank], *words.split()], check=True)

    def connect(self):
        self.ip(0, f"link add cable type veth peer name cable netns {self.names[1]}")
        for rank in 0, 1:
            self.ip(rank, f"address add 192.0.2.{rank + 1}/24 dev cable")
            self.ip(rank, "link set cable up")
            self.ip(rank, "link set lo up")

    def launch(self, run_dir):
        for rank, name in enumerate(self.names):
            # Between CPUs, JAX connects to the address that a host's name resolves to.
            named = "unshare", "--uts", "sh", "-c", f'hostname 192.0.2.{rank + 1}; exec "$@"', "-"
            flags = f"{PPO} --hosts.count 2 --hosts.rank {rank} --hosts.coordinator 192.0.2.1:12355"
            command = [sys.executable, "-m", *flags.split(), "--run-dir", run_dir]
            self.processes.append(
                subprocess.Popen(
                    ["ip", "netns", "exec", name, *named, *command],
                    stderr=subprocess.PIPE,
                    text=True,
                )
            )
        return self.processes[-2:]


@pytest.fixture
def network():
    network = Network()
    if not shutil.which("ip") or subprocess.call(["ip", "netns", "add", network.names[0]]):
        pytest.skip("It needs iproute2, and the right to make network namespaces.")
    try:
        subprocess.run(["ip", "netns", "add", network.names[1]], check=True)
        network.connect()
        yield network
    finally:
        for process in network.processes:
            process.kill()
            process.communicate()
        for name in network.names:
            subprocess.call(["ip", "netns", "delete", name])


def test_a_cut_link_ends_both_hosts_and_the_resume_is_exact(network, tmp_path):
    cut, unbroken = tmp_path / "cut", tmp_path / "unbroken"
    processes = network.launch(cut)
    wait_for_checkpoint(cut, processes)
    network.ip(1, "link set cable down")
    began, ends = time.monotonic(), outcomes(processes)
    print(f"Both ended within {time.monotonic() - began:.0f} s.", *(x[-1500:] for x, _ in ends))
    assert all(status != 0 for _, status in ends)
    assert time.monotonic() - began < 3 * HEARTBEAT_SECONDS

    network.ip(1, "link set cable up")
    for run_dir in cut, unbroken:
        ends = outcomes(network.launch(run_dir))
        assert [status for _, status in ends] == [0, 0], ends
    assert [event.kind for event in read_events(cut)][-2:] == ["resumed exactly", "done"]
    chex.assert_trees_all_equal(saved_state(cut), saved_state(unbroken))
    assert logged_episodes(cut) == logged_episodes(unbroken)
