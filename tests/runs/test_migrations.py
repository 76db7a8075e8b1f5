"""No stored run depends on a default of today's classes."""

import json
import tarfile
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

from jaxrl import Config
from jaxrl.runs import agent_names, stored
from jaxrl.runs.migrations import IMPLIED, with_implied

RELEASES = Path(__file__).parents[1] / "release"
FIRST_FIELDS = json.loads((RELEASES / "fields.json").read_text())  # as each class was first stored


def parts_of(config):
    yield type(config)
    for value in vars(config).values():
        yield from parts_of(value) if is_dataclass(value) else ()


CONFIGS = [Config(agent=agent_names.class_named(name)()) for name in agent_names.BUILT_IN]
KINDS = {kind.__name__: kind for config in CONFIGS for kind in parts_of(config)}


@pytest.mark.parametrize("name", sorted(KINDS))
def test_each_field_was_always_stored_or_has_an_implied_value(name):
    today = stored.learning_fields({x.name: None for x in fields(KINDS[name])})
    filled = with_implied(dict.fromkeys(FIRST_FIELDS[name].split()), KINDS[name])
    assert not today.keys() - filled.keys()


def test_a_stored_run_takes_the_table_s_value_and_not_the_class_s(monkeypatch):
    with tarfile.open(RELEASES / "a8fcdac.tar.xz") as archive:
        values = json.load(archive.extractfile("./dqn/config.json"))["config"]
    rainbow = agent_names.class_named("rainbow")  # DQN's fields, with other defaults
    monkeypatch.setitem(IMPLIED, "NormaliseConfig", IMPLIED["NormaliseConfig"] | {"min_std": 0.25})
    agent = stored.config_from(Path(), values, rainbow).agent
    assert (agent.noisy, agent.categorical, agent.normalise.min_std) == (False, False, 0.25)


def test_a_fork_that_is_not_imported_compares_equal_with_its_later_seeds():
    old, new = {"agent": {"clip": 0.2}}, {"clip": 0.2, "optimiser": "adam", "weight_decay": None}
    assert with_implied(old, Config)["agent"] == new


@pytest.mark.parametrize("run", ["ppo-cnn", "rainbow", "xqc"])
def test_such_a_fork_gets_the_fields_that_its_base_class_has_gained(run):
    with tarfile.open(RELEASES / "0e10938.tar.xz") as archive:
        manifest = json.load(archive.extractfile(f"./{run}/config.json"))
    known = with_implied(manifest["config"], Config, agent_names.class_named(manifest["agent"]))
    assert with_implied(manifest["config"], Config) == known != manifest["config"]
