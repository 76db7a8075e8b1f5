import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

from jaxrl import Config, train
from jaxrl.agents.ppo import PPOConfig
from jaxrl.networks.torsos import NetworkConfig

# A silent broadcast of [N] against [N, 1] is the classic way to break a loss.
jax.config.update("jax_numpy_rank_promotion", "raise")

# The tests compile far longer than they compute.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version__.startswith("0.10."):  # three times quicker; later releases lack the first flag
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"

jax.devices()  # now no test can split the CPU for the tests after it

os.fsync = lambda descriptor: None  # no test cuts the power, and a slow disk adds minutes

gc.set_threshold(100_000, 20, 100)  # tracing makes objects by the million

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")

TINY_PPO = PPOConfig(rollout_length=16, epochs=1, network=NetworkConfig(hidden_sizes=(8,)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = tuple(Path(__file__).with_name("thorough.txt").read_text().splitlines())
    for item in items:
        if item.name.startswith(slow):
            item.add_marker(pytest.mark.thorough)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory, worker_id):
    """One cache for all workers and their child processes, apart from the user's own."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base if worker_id == "master" else base.parent) / "compilation-cache")
    jax.config.update("jax_compilation_cache_dir", folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", folder)
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        yield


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
