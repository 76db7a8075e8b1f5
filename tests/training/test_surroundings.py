"""A run copes with its process's settings and limits, a damaged cache, and a user's slips."""

import errno
import os
import resource
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl import Config, InputError, RunError
from jaxrl.agents.ppo import PPO, PPOConfig
from jaxrl.agents.uniform import RandomConfig
from jaxrl.cli import export
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.ops import build
from jaxrl.parallel.runtime import jax_option, use_compilation_cache
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.runs.events import read_events
from jaxrl.testing.trial import logged_episodes, saved_state
from tests.candidates import DQN, SAC, TRPO
from tests.conftest import TINY_PPO
from tests.research import python

SMALL = Config(env="CartPole", agent=TINY_PPO, num_envs=4, total_steps=256, checkpoint_every=64)


@pytest.mark.parametrize(
    ("settings", "step"),
    [({"keep_checkpoints": 1}, 128), ({"agent": DQN}, 256), ({"env": "gymnax/CartPole-v1"}, 64)],
)
def test_seeds_that_a_kill_parted_resume_from_their_common_checkpoint(
    tmp_path, monkeypatch, settings, step
):
    def save(self, record, *others, real=Checkpoints.save):
        if record.step == step and self.run_dir.name == "seed2":
            raise KeyboardInterrupt
        real(self, record, *others)

    killed, whole = (replace(SMALL, run_dir=tmp_path / x, **settings) for x in ("killed", "whole"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", save)
        jaxrl.train_seeds(killed, [1, 2])
    for config in killed, whole:
        jaxrl.train_seeds(config, [1, 2])
    for seed in "seed1", "seed2":
        folders = tmp_path / "killed" / seed, tmp_path / "whole" / seed
        assert read_events(folders[0])[-2].step == step - 64
        assert logged_episodes(folders[0]) == logged_episodes(folders[1])
        chex.assert_trees_all_equal(*map(saved_state, folders))


@pytest.mark.parametrize(
    ("option", "value", "agent"),
    [
        ("jax_enable_x64", True, SAC),
        ("jax_default_prng_impl", "rbg", TINY_PPO),
        ("jax_numpy_dtype_promotion", "strict", TINY_PPO),
        pytest.param("jax_enable_x64", True, TRPO, marks=pytest.mark.thorough),
    ],
)
def test_a_process_s_jax_settings_change_nothing_and_stay(run, tmp_path, option, value, agent):
    def results(name):
        folder = run(look, env="Pendulum", agent=agent, total_steps=192, run_dir=tmp_path / name)
        export.run([str(folder)]) if name == "plain" else python(f"jaxrl export {folder}")
        sources = folder, folder / "policy-192.zip"
        scores = [jaxrl.evaluate(x, episodes=1, max_episode_steps=5).returns for x in sources]
        played = jaxrl.rollout(folder, max_episode_steps=3).actions
        return scores, played, jaxrl.load(folder)(np.ones(3)), dict(jaxrl.load(folder).params)

    def look(_):
        in_callback.append(jax.config.jax_enable_x64)

    in_callback = []
    plain = results("plain")
    with jax_option(option, value):
        own = results("own")
        assert getattr(jax.config, option) == value
    chex.assert_trees_all_equal(own, plain)
    assert in_callback[-1] == (option == "jax_enable_x64")


class Fine:
    """Pays 1 only if it computes in 64 bits."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)
    max_episode_steps = 3

    def reset(self, key):
        return (jnp.ones(()), 2**40), jax.random.normal(key, (2,))

    def step(self, state, action, key):
        x = jax.lax.fori_loop(0, 2, lambda _, x: x + 1e-12, state[0])
        obs = jnp.linalg.solve(2 * jnp.eye(2), jax.random.uniform(key, (2,)))
        return (x, state[1] + 1), obs, (x > state[0]) & (state[1] >= 2**40), False, False, {"x": x}


def test_a_jax_environment_gets_the_64_bit_mode_that_its_user_is_in(tmp_path):
    config = replace(SMALL, env=Fine, backend="jax", run_dir=tmp_path, total_steps=64)
    with jax.enable_x64(True):
        for steps in 64, 128:
            results = jaxrl.train_seeds(replace(config, total_steps=steps), [1, 2])
        assert [x.mean_return for x in results] == [3, 3]
        assert jaxrl.evaluate(results[0].run_dir, episodes=2, trust=True).returns == [3, 3]
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("precision", ["highest", "bfloat16"])
def test_a_matmul_precision_works_with_pictures(run, precision):
    agent = replace(TINY_PPO, network=NetworkConfig(torso="minatar", hidden_sizes=(8,)))
    with jax_option("jax_default_matmul_precision", precision):
        folder = run(env="gymnax/Breakout-MinAtar", agent=agent)
        assert python(f"jaxrl export {folder}").status == 0
        assert jaxrl.evaluate(folder / "policy-128.zip", episodes=1).returns


def test_many_seeds_need_one_open_file_each(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    config = replace(
        SMALL, agent=RandomConfig(rollout_length=4), num_envs=1, total_steps=4, run_dir=tmp_path
    )
    jaxrl.train(replace(config, run_dir=tmp_path / "imports"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (len([*Path("/dev/fd").iterdir()]) + 80, limits[1]))
    try:
        assert len(jaxrl.train_seeds(config, range(60))) == 60
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("name", ["tfevents", "episodes.csv", "config.json", "0.bin"])
def test_a_full_disk_is_one_message(tmp_path, monkeypatch, capsys, name):
    def open_or_fail(file, mode="r", *others, real=open, **options):
        full.extend([True] * (name in str(file) and "seed3" in str(file) and "r" not in mode))
        if full and "r" not in mode and str(tmp_path) in str(file):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(file, mode, *others, **options)

    full = []
    for place in "builtins.open", "io.open":
        monkeypatch.setattr(place, open_or_fail)
    with pytest.raises(RunError, match="disk is full") as failure:
        jaxrl.train_seeds(
            replace(SMALL, agent=RandomConfig(rollout_length=16), run_dir=tmp_path), range(4)
        )
    assert "Traceback" not in capsys.readouterr().err and "\n" not in str(failure.value)


@pytest.mark.parametrize("kept", [0.5, 0.9])
def test_a_kernel_that_is_cut_short_is_built_again_once(tmp_path, monkeypatch, kept):
    def copy(path, replace):
        built.append(path)
        path.unlink()
        path.write_bytes(whole)
        build._receipt(path, path).touch()

    if build.obstacle():
        pytest.skip("There is no compiler.")
    whole, built = build.library_path().read_bytes(), []
    (path := tmp_path / "kernel.so").write_bytes(whole[: int(kept * len(whole))])
    monkeypatch.setattr(build, "_build", copy)
    for _ in range(2):
        build.load(path)
    assert built == [path]


CUT = """
import pathlib, sys, jax
from jaxrl.parallel.runtime import use_compilation_cache
use_compilation_cache()
def sizes():
    jax.clear_caches()
    jax.jit(lambda x: x * 3 + 1)(2.0)
    return {x: x.stat().st_size for x in pathlib.Path(sys.argv[1]).iterdir()}
whole = sizes()
for kept in 0.5, 0:
    for path, size in whole.items():
        path.write_bytes(path.read_bytes()[: int(kept * size)])
    assert whole and all(size > 0.9 * whole[path] for path, size in sizes().items())
"""


def test_a_cut_entry_of_the_compilation_cache_is_compiled_again_once(tmp_path):
    use_compilation_cache()
    variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", CUT, tmp_path], env=variables, check=True
    )


class Dropping(nn.Module):
    deterministic: bool | None = None

    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.1, deterministic=self.deterministic)(nn.Dense(4)(x))


class DroppingCell(nn.GRUCell):
    @nn.compact
    def __call__(self, carry, x):
        return carry, nn.Dropout(0.1, deterministic=False)(x)


@pytest.mark.parametrize(
    "network",
    [
        {"torso": f"{__name__}:Dropping"},
        {"torso": f"{__name__}:Dropping", "torso_option": ("deterministic=false",)},
        {"memory": f"{__name__}:DroppingCell", "memory_size": 8},
    ],
)
def test_a_network_with_dropout_is_refused(run, tmp_path, network):
    agent = replace(TINY_PPO, network=NetworkConfig(hidden_sizes=(8,), **network))
    with pytest.raises(InputError, match=r"draws random numbers, as nn\.Dropout does"):
        run(agent=agent)
    assert not [*tmp_path.iterdir()]


class Slipping(PPO):
    def loss(self, *arguments, **options):
        return len(3) if self.config.slip == "type" else self.missing


@dataclass(frozen=True)
class SlippingConfig(PPOConfig):
    slip: str = "type"

    def make_agent(self, spec, prepare):
        return Slipping(spec, prepare, self)


@pytest.mark.parametrize(("slip", "error"), [("type", TypeError), ("name", AttributeError)])
def test_a_fork_s_own_fault_shows_among_runs_with_other_floats(tmp_path, slip, error):
    agents = {x: SlippingConfig(rollout_length=16, learning_rate=x, slip=slip) for x in (0.1, 0.2)}
    with pytest.raises(error) as failure:
        jaxrl.train_many(
            [replace(SMALL, agent=x, run_dir=tmp_path / str(k)) for k, x in agents.items()]
        )
    assert failure.traceback[-1].name == "loss"
