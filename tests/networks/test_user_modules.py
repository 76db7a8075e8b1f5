import json
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl import InputError
from jaxrl.cli.experiment import run_experiment
from jaxrl.core import Box, Discrete, Spec
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.runs.trees import by_name
from tests.candidates import CANDIDATES
from tests.conftest import TINY_PPO


class Wide(nn.Module):
    width: int = 7

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.width)(jnp.hstack(jax.tree.leaves(obs)))


class Unflattened(nn.Module):
    def __call__(self, obs):
        return obs[:, None]


class WithStatistics(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.BatchNorm(use_running_average=True)(obs)


def shapes(agent, box=False, **network):
    config = replace(agent, network=NetworkConfig(hidden_sizes=(3,), **network))
    built = config.build(Spec(Box((2,)), Box((1,)) if box else Discrete(2), 64, 5))
    return {k: x.shape for k, x in by_name(jax.eval_shape(built.init, jax.random.key(0))).items()}


@pytest.mark.parametrize("name", ["ppo", "trpo", "a2c", "dqn", "pqn", "td3", "sac", "cem"])
def test_any_agent_takes_a_torso_with_options_before_its_dense_layers(name):
    agent, box = CANDIDATES[name].agent, CANDIDATES[name].box
    found = shapes(agent, box, torso=Wide, torso_option={"width": 11})
    if name == "cem":
        assert found["policy.agent.mean"] == (3 * 11 + 12 * 3 + 4 * 2,)
    else:
        assert {x for k, x in found.items() if k.endswith("own.Dense_0.kernel")} == {(2, 11)}
        assert (11, 3) in found.values()


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (
            {"torso": "resnet"},
            "nature-padded, impala, minatar or module:Name, not 'resnet'",
        ),
        ({"memory": "rnn"}, "gru or module:Name, not 'rnn'"),
        ({"torso": "absent:Net"}, "Cannot import the torso absent:Net"),
        ({"torso": "json:loads"}, "must be a subclass of flax.linen.Module"),
        ({"memory": Wide}, "must be a subclass of flax.linen.RNNCellBase"),
        ({"torso": Wide, "torso_option": "depth=2"}, "unexpected keyword argument 'depth'"),
        ({"torso_option": "depth=2"}, "not for mlp"),
        ({"torso": Unflattened}, r"one array \[batch, features\]"),
        ({"torso": WithStatistics}, "keeps batch_stats"),
    ],
)
def test_a_module_that_does_not_fit_is_named(network, message):
    with pytest.raises(InputError, match=message):
        shapes(TINY_PPO, **network)


def test_a_folder_s_module_is_imported_only_with_trust(run, user_module, tmp_path, capsys):
    defaults = jaxrl.Config(env="CartPole-v1", agent=TINY_PPO, num_envs=4, total_steps=64)
    flags = ["--run-dir", str(run_dir := tmp_path / "run")]
    with pytest.raises(SystemExit, match="0"):
        run_experiment(defaults, args=flags)
    module = user_module("raise SystemError('It ran.')")
    manifest = json.loads((run_dir / "config.json").read_text())
    for config in manifest["config"], manifest["defaults"]["config"]:
        config["agent"]["network"]["torso"] = f"{module}:Net"
    (run_dir / "config.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=f"{module}:Net. Add --trust"):
        jaxrl.load(run_dir)
    with pytest.raises(SystemExit, match="2"):
        run_experiment(defaults, args=flags)
    assert "learns something else" in capsys.readouterr().err
