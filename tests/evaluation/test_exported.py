import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import InputError
from jaxrl.agents.cem import CEMConfig
from jaxrl.agents.hiro import HIROConfig
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.agents.ppo import PPOConfig
from jaxrl.cli.main import main
from jaxrl.evaluation.exported import About
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.runs.files import as_json
from jaxrl.testing import probe

# As in docs/export.md, with everything but JAX and what it needs out of reach.
ALONE = """
import json, sys, zipfile
for name in "jaxrl", "flax", "optax", "chex", "envpool", "gymnasium", "orbax":
    sys.modules[name] = None
import jax, numpy as np

for path in sys.argv[1:]:
    archive = zipfile.ZipFile(path)
    about = json.loads(archive.read("about.json"))
    policy = jax.jit(jax.export.deserialize(bytearray(archive.read("policy.jaxexport"))).call)
    episodes = np.load(path + ".npz")
    for batch in 1, 3:
        memory = np.zeros((batch, about["memory_size"]), np.uint32)
        for time in range(8):
            action, memory, extras = policy(episodes["observations"][:batch, time], memory)
            np.testing.assert_allclose(action, episodes["actions"][:batch, time], atol=1e-5)
            np.testing.assert_allclose(extras["value"], episodes["values"][:batch, time], atol=1e-4)
    print("same")
"""


def export(run_dir, *flags):
    with pytest.raises(SystemExit) as stop:
        main(["export", str(run_dir), *flags])
    assert stop.value.code == 0
    [path] = run_dir.glob("policy-*.zip")
    return path


def ppo(network, **settings):
    return PPOConfig(rollout_length=8, epochs=1, learning_rate=0.01, network=network, **settings)


def test_exported_policies_act_alike_without_jaxrl(run, tmp_path):
    small, paths = NetworkConfig(hidden_sizes=(8,)), []
    camera = jaxrl.TransformConfig(grey=True, resize=(36, 36), frame_stack=2)
    for name, settings in {
        "cnn": {
            "env": "CarRacing",
            "agent": ppo(NetworkConfig(torso="nature", hidden_sizes=(8,))),
            "transform": camera,
        },
        "lstm": {"env": "Acrobot", "agent": ppo(NetworkConfig(hidden_sizes=(8,), memory="lstm"))},
        "mlp": {
            "env": "Pendulum",
            "agent": ppo(small, normalise=NormaliseConfig(observations=True)),
        },
    }.items():
        run_dir = run(**settings, total_steps=32, run_dir=tmp_path / name)
        paths.append(export(run_dir))
        played = jaxrl.rollout(run_dir, episodes=3, max_episode_steps=8)
        arrays = {"observations": played.observations, "actions": played.actions}
        np.savez(f"{paths[-1]}.npz", **arrays, values=played.extras["value"])
        program = zipfile.ZipFile(paths[-1]).read("policy.jaxexport")
        assert b".py" not in program and str(Path(jaxrl.__file__).parent).encode() not in program
    output = subprocess.run([sys.executable, "-c", ALONE, *paths], capture_output=True, text=True)
    assert output.stdout.split() == ["same"] * 3, output.stderr


@pytest.mark.parametrize(
    ("env", "agent"),
    [("PointMaze_UMazeDense-v3", HIROConfig(rollout_length=2)), ("CartPole", CEMConfig())],
    ids=["hiro", "cem"],
)
def test_the_evaluator_scores_an_exported_file_as_it_does_the_run(run, env, agent):
    run_dir = run(env=env, agent=agent, max_episode_steps=30, total_steps=1)
    from_file = jaxrl.evaluate(export(run_dir, "--actions", "sampled"), episodes=4)
    from_run = jaxrl.evaluate(run_dir, episodes=4, actions="sampled")
    assert from_file.returns == pytest.approx(from_run.returns, rel=1e-4)
    assert len(set(from_file.returns)) > 1 and from_file.actions == "sampled"


def test_files_that_cannot_be_used_are_named(run, tmp_path):
    path = export(run(env=probe("Const")), "--trust")
    good = path.read_bytes()
    with pytest.raises(InputError, match="--trust"):
        jaxrl.load(path)
    with pytest.raises(InputError, match="holds one policy"):
        jaxrl.load(path, actions="sampled", trust=True)
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(path.parent), "--trust"])
    assert path.read_bytes() == good
    middle = len(good) // 2
    for content in b"", good[:middle], good[:middle] + b"\xff\0" + good[middle + 2 :]:
        path.write_bytes(content)
        with pytest.raises(InputError, match="is damaged"):
            jaxrl.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("about.json", '{"format_version": 3}')
    with pytest.raises(InputError, match="Upgrade jaxrl"):
        jaxrl.evaluate(path)


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("0.4.30", r"has expired: JAX .* no longer reads what JAX 0.4.30 .*install jax==0.4.30"),
        ("0.100.0", r"needs JAX 0.100.0, and this is .*install jax==0.100.0"),
        (jax.__version__, r"is damaged .*Export its run again.$"),
    ],
)
def test_a_program_that_this_jax_cannot_read_names_the_jax_that_can(tmp_path, version, message):
    about = About(
        task=jaxrl.Task(env="CartPole-v1"),
        spec={},
        step=0,
        actions="sampled",
        memory_size=4,
        versions={"jax": version},
    )
    with zipfile.ZipFile(path := tmp_path / "policy.zip", "w") as archive:
        archive.writestr("about.json", as_json(about))
        archive.writestr("policy.jaxexport", "of another time")
    with pytest.raises(InputError, match=message):
        jaxrl.load(path)
