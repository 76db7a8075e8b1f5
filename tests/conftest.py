import gc
import os
from pathlib import Path

import hypothesis
import jax
import psutil
import pytest

from jaxrl import Config, train
from jaxrl.agents.ppo import PPOConfig
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.process.machine import resident_bytes
from tests import research

# A silent broadcast of [N] against [N, 1] is the classic way to break a loss.
jax.config.update("jax_numpy_rank_promotion", "raise")

# The tests compile far longer than they compute.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version__.startswith("0.10."):  # three times quicker; later releases lack the first flag
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"

jax.config.update("jax_traceback_in_locations_limit", 1)  # lowering records each operation's stack

# Threads that wake each other then wait their turn. Gloo's, which spin, get three times as far.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share a GPU
jax.devices()  # now no test can split the CPU for the tests after it

os.fsync = lambda descriptor: None  # no test cuts the power, and a slow disk adds minutes

gc.set_threshold(100_000, 20, 100)  # tracing makes objects by the million

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")

MOST_BYTES = 2.4e9  # of a worker between tests
TINY_PPO = PPOConfig(rollout_length=16, epochs=1, network=NetworkConfig(hidden_sizes=(8,)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = tuple(Path(__file__).with_name("thorough.txt").read_text().splitlines())
    for item in items:
        if item.name.startswith(slow):
            item.add_marker(pytest.mark.thorough)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(pytestconfig):
    """One for all workers, child processes and later runs, which --cache-clear empties."""
    folder = str(pytestconfig.cache.mkdir("compiled"))
    with pytest.MonkeyPatch.context() as patch:
        for option, value in {
            "jax_compilation_cache_dir": folder,
            "jax_persistent_cache_min_compile_time_secs": 0,  # small programs recur in many tests
            "jax_disable_most_optimizations": True,
        }.items():
            jax.config.update(option, value)
            patch.setenv(option.upper(), str(value))
        yield


@pytest.fixture(autouse=True)
def bounded_memory():
    """JAX keeps all that it has traced, and the allocator what simulators have freed."""
    yield
    # resident_bytes first hands back all that is free, which takes a while.
    if psutil.Process().memory_info().rss > MOST_BYTES and resident_bytes() > 0.8 * MOST_BYTES:
        jax.clear_caches()
        resident_bytes()


@pytest.fixture
def optimised():
    """Compiles with XLA's optimisations, as users do. They have rounded a gradient to 0 / 0."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def run(tmp_path):
    """Trains a tiny PPO in tmp_path/run, at 64 steps an update, and returns that folder."""

    def run(callbacks=(), **settings):
        defaults = {
            "env": "CartPole-v1",
            "agent": TINY_PPO,
            "num_envs": 4,
            "total_steps": 128,
            "checkpoint_every": 10**9,
            "tensorboard": False,
            "run_dir": tmp_path / "run",
        }
        config = Config(**defaults | settings)
        train(config, callbacks)
        return config.run_dir

    return run


@pytest.fixture
def user_module(tmp_path, monkeypatch, request):
    """Writes a module as a user would, and returns its name."""

    def write(source):
        name = f"user_code_{abs(hash(request.node.nodeid))}"
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return name

    return write


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder is a researcher's: see research.py."""
    research.open_folder(tmp_path, monkeypatch)
    yield
    research.forget_modules()
