"""What each release stored opens, scores and goes on as it did there. See store.py."""

import importlib
import json
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import chex
import numpy as np
import pytest

from jaxrl import Config, load_study, rollout, run_experiment, train
from jaxrl.agents.bc import BCConfig
from jaxrl.cli.main import main
from jaxrl.core import CloningConfig
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.ops.packing import unpack
from jaxrl.runs.events import read_events
from jaxrl.runs.folder import read_manifest
from jaxrl.testing.trial import logged_metrics, saved_state

FORMAT_1, FORMAT_2 = "a8fcdac", "0e10938"
RUNS = {
    FORMAT_1: "ppo-cnn ppo-lstm dqn sac cma-es",
    FORMAT_2: "ppo-cnn ppo-gru-mask ppo-jax rainbow xqc hindsight fork cloning",
}
TIMINGS = "seconds", "steps_per_second", "collect_share"


@pytest.fixture
def release():
    """Unless a test names its releases."""
    return FORMAT_1


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "rnd", raising=False)  # the stored fork, and not today's
    expected = json.loads(Path("expected.json").read_text())
    assert [*expected["runs"]] == RUNS[release].split()
    yield expected
    sys.modules.pop("rnd", None)


def status(function, *arguments):
    with pytest.raises(SystemExit) as exit_:
        function(*arguments)
    return exit_.value.code


def returns(source, expected, capsys):
    flags = f"{expected['scoring']} --json" + " --trust" * (source == "fork")
    assert status(main, ["evaluate", source, *flags.split()]) == 0
    return json.loads(capsys.readouterr().out)["returns"]


def retuned(config):
    """The experiment as a later release might have it."""
    agent = replace(config.agent, normalise=replace(config.agent.normalise, clip=1))
    agent = replace(agent, discount=0.5) if hasattr(agent, "discount") else agent
    return replace(config, num_envs=3 * config.num_envs, agent=agent)


def resume(stored, name, change=retuned, more=""):
    module, *flags = f"{stored['command']} --total-steps {2 * stored['steps']} {more}".split()
    experiment = importlib.import_module(module)
    presets = {"paper": experiment.PAPER} if hasattr(experiment, "PAPER") else {}
    return status(run_experiment, change(experiment.DEFAULTS), presets, [*flags, "--run-dir", name])


def assert_went_on_as_it_did(run_dir, stored, rel=2e-3):
    assert read_events(run_dir)[-2].kind == "resumed exactly"
    later = {key: x for key, x in stored["later_metrics"].items() if key not in TIMINGS}
    found = logged_metrics(run_dir)[-1]
    assert {key: found[key] for key in later} == pytest.approx(later, rel=rel, abs=2e-7)
    logs = (run_dir / "episodes.csv").read_text(), stored["later_episodes"]
    found, later = ([row.split(",")[:-1] for row in log.splitlines()] for log in logs)
    assert [row[:2] + row[3:] for row in found] == [row[:2] + row[3:] for row in later]
    found, later = ([float(row[2]) for row in rows[1:]] for rows in (found, later))
    assert found == pytest.approx(later, rel=1e-4)  # continuous actions may round otherwise


def test_every_release_is_tested():
    assert {x.name for x in Path(__file__).parent.glob("*.xz")} == {f"{x}.tar.xz" for x in RUNS}


@pytest.mark.parametrize(("release", "name"), [(x, y) for x in RUNS for y in RUNS[x].split()])
def test_a_run_scores_and_resumes_as_it_did_though_its_defaults_change(name, expected, capsys):
    stored = expected["runs"][name]
    assert returns(name, expected, capsys) == pytest.approx(stored["returns"], rel=1e-3)

    assert resume(stored, name) == 0
    kept = capsys.readouterr().err
    assert "--agent.normalise.clip: " in kept
    assert "--agent.discount: " in kept or name == "cloning"
    # Another CPU may resize a pixel to the next grey level, which normalisation magnifies.
    rel = 5e-2 if "--transform.resize" in stored["command"] else 2e-3
    assert_went_on_as_it_did(Path(name), stored, rel)
    # The folder now has today's format, and still keeps its values.
    assert resume(stored, name) == 0 and "is complete" in capsys.readouterr().err


@pytest.mark.parametrize("release", [FORMAT_2])
def test_a_sweep_is_done_and_a_larger_budget_extends_it(expected, capsys):
    sweep = expected["sweep"]
    assert status(main, ["sweep", *sweep["command"].split()]) == 0
    assert "2 done, 0 running or queued, 0 to do" in capsys.readouterr().err
    for name, stored in sweep["runs"].items():
        assert returns(name, expected, capsys) == pytest.approx(stored["returns"], rel=1e-3)
    assert status(main, ["sweep", *sweep["longer"].split()]) == 0
    for name, stored in sweep["runs"].items():
        assert_went_on_as_it_did(Path(name), stored)
    assert [*load_study("sweep").scores["ppo_control"]["Pendulum-v1"]] == ["1", "2"]


@pytest.mark.parametrize("release", [FORMAT_2])
def test_a_search_gives_its_result_again_and_goes_on_to_a_further_seed(expected, capsys):
    command, result = expected["search"]["command"], expected["search"]["result"]
    assert status(main, ["tune", *command.split()]) == 0
    said = capsys.readouterr()
    found = json.loads(said.out)
    assert found | {"commands": []} == result | {"commands": []} and "training" not in said.err
    # The command that it prints now spells out the defaults that have changed.
    [now], [then] = found["commands"], result["commands"]
    assert set(then.split()) < set(now.split()) and "--agent.initial-log-std -0.7" in now
    assert status(main, ["tune", *command.replace("fresh-seeds 1", "fresh-seeds 2").split()]) == 0
    [(first, second)] = json.loads(capsys.readouterr().out)["scores"].values()
    assert [[first]] == [*result["scores"].values()] and second != first


@pytest.mark.parametrize("name", ["sac", "ppo-lstm"])
@pytest.mark.parametrize("more", ["--agent.discount 0.7", "--preset paper"])
def test_another_command_is_refused(expected, capsys, more, name):
    assert resume(expected["runs"][name], name, lambda same: same, more) == 2
    assert "learns something else" in capsys.readouterr().err


@pytest.mark.parametrize("code", [{"wrapper": "absent:wrap"}, {"env_option": ["vzd_path=./mine"]}])
def test_code_that_only_the_folder_names_is_never_run(expected, capsys, code):
    manifest = json.loads((path := Path("sac/config.json")).read_text())
    path.write_text(json.dumps(manifest | {"config": manifest["config"] | code}))
    assert resume(expected["runs"]["sac"], "sac") == 2
    assert "learns something else" in capsys.readouterr().err
    assert status(main, ["evaluate", "sac"]) == 2 and "--trust" in capsys.readouterr().err


def test_a_new_seed_beside_an_old_one_has_its_values_but_a_schedule_of_its_own(expected):
    stored = expected["runs"]["cma-es"]
    stored["command"] = stored["command"].replace("--schedule-steps 1000", "")
    Path("seeds").mkdir(), Path("cma-es").rename("seeds/seed1")
    for _ in range(2):
        assert resume(stored, "seeds", more="--seed 2 1") == 0
    old, new = (read_manifest(Path(f"seeds/seed{seed}")).config for seed in (1, 2))
    assert (old["schedule_steps"], new["schedule_steps"]) == (1000, 480)
    assert old["agent"] == new["agent"]


def test_the_optimiser_s_state_is_the_same_however_it_is_packed(expected, monkeypatch):
    packed = saved_state(Path("sac"))
    monkeypatch.setattr("jaxrl.ops.packing.MOST", 0)
    by_leaf = saved_state(Path("sac"))
    chex.assert_trees_all_equal(unpack(packed), by_leaf)
    assert by_leaf.learner.optimiser[1].nu["params"]["Dense_0"]["kernel"].all()


@pytest.mark.parametrize("release", RUNS)
def test_the_export_plays_as_it_did(expected, capsys):
    assert returns("policy.zip", expected, capsys) == expected["exported_returns"]


@pytest.mark.parametrize("release", [FORMAT_2])
@pytest.mark.parametrize("source", ["policy.zip", "ppo-gru-mask"])
def test_a_policy_with_memory_and_masks_takes_the_actions_that_it_took(expected, source):
    [actions] = rollout(source, episodes=1, max_episode_steps=120).actions
    assert actions.tolist() == expected["exported_actions"] and len(np.unique(actions)) > 1


def test_the_demonstrations_are_cloned(expected):
    network, cloning = (
        NetworkConfig(hidden_sizes=(8,)),
        CloningConfig(batch_size=16, updates=20, held_out=0),
    )
    agent = BCConfig(rollout_length=4, learning_rate=0.05, network=network, cloning=cloning)
    settings = {"demonstrations": "demonstrations", "total_steps": 24, "run_dir": "clone"}
    train(Config(env="CartPole", agent=agent, num_envs=2, **settings))
    assert logged_metrics(Path("clone"))[-1]["accuracy"] > 0.8
