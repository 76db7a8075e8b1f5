"""The learning suite's tasks, its scale and its command."""

import json

import gymnasium
import pytest

from benchmarks import suite, tables
from benchmarks.suite_tasks import TASKS, Task, earlier_flags
from jaxrl import Task as Named
from jaxrl.envs import ids
from jaxrl.runs.folder import read_manifest
from jaxrl.runs.migrations import EARLIER_DEFAULTS


def test_no_task_is_in_both_halves_and_each_has_the_id_that_its_runs_store():
    tuning, held_out = (
        {task.env for halves in TASKS.values() for task in halves[half]}
        for half in ("tuning", "held-out")
    )
    assert not tuning & held_out
    assert [env for env in tuning | held_out if ids.resolve(Named(env=env)).env != env] == []


def test_a_mark_from_gymnasium_is_its_reward_threshold():
    thresholds = {x.name: x.reward_threshold for x in gymnasium.registry.values()}
    tasks = [x for halves in TASKS.values() for own in halves.values() for x in own]
    marks = {x.env.partition("-")[0]: x.mark for x in tasks if x.source == "R"}
    assert marks and marks.items() <= thresholds.items()


UP, DOWN = Task("Up", 1000, 110, "Z"), Task("Down", 2000, -100, "T")
ROWS = {
    "Up": {"random": 10, "scores": {"1": 60, "2": 220}},  # 0.5 and 2.1
    "Down": {"random": -300, "scores": {"1": -320, "2": -160}},  # -0.1 and 0.7
}


def test_scores_are_scaled_from_random_play_to_the_mark():
    assert suite.summary([UP, DOWN], ROWS) == "IQM 0.60, mean 0.80, worst 0.30 on Down"


def test_a_table_sums_up_only_a_half_that_is_complete(monkeypatch):
    monkeypatch.setitem(TASKS, "mine", {"tuning": [UP, DOWN]})
    results = {"today": ROWS, "before": {"Up": ROWS["Up"]}}
    assert tables.suite_table("mine", results).splitlines()[2:] == [
        "| **Tuning** |  |  |  | IQM 0.60, mean 0.80, worst 0.30 on Down |",
        "| Up | 1k | 110 (Z) | 140 (60.0/220) | 140 (60.0/220) |",
        "| Down | 2k | -100 (T) |  | -240 (-320/-160) |",
    ]


@pytest.mark.parametrize("experiment", EARLIER_DEFAULTS)
def test_the_changelog_has_the_flags_of_the_earlier_defaults(experiment):
    flags = " ".join(earlier_flags(experiment))
    assert f"`{flags}`" in (tables.ROOT / "CHANGELOG.md").read_text()


def test_what_is_kept_is_not_run_again(tmp_path, monkeypatch):
    asked = []

    def score(experiment, version, tasks, *_):
        asked.extend((version, x.env) for x in tasks)
        return {x.env: {"scores": ROWS[x.env]["scores"]} for x in tasks}

    monkeypatch.setitem(TASKS, "mine", {"tuning": [UP, DOWN]})
    monkeypatch.setattr(suite, "score", score)
    monkeypatch.setattr(suite, "random_play", lambda *_: {"Up": 10, "Down": -300})
    monkeypatch.setattr(suite, "_compare", lambda *_: None)
    monkeypatch.setattr(suite, "KEPT", tmp_path / "suite.json")
    for envs in ("Down",), ():
        suite.main(("mine",), ("tuning",), ("today", "before", "peer"), envs, keep=True)
    assert asked == [("today", "Down"), ("today", "Up")]
    assert json.loads(suite.KEPT.read_text()) == {"mine": {"today": ROWS}}
    with pytest.raises(SystemExit, match="--keep is for the defaults"):
        suite.main(flags="--agent.discount 0.9", keep=True)


@pytest.mark.thorough
def test_the_command_trains_compares_and_resumes(tmp_path, monkeypatch, capfd):
    tasks = {"tuning": [Task("CartPole-v1", 10_000, 500, "Z")]}
    monkeypatch.setattr(suite, "TASKS", {"ppo_control": tasks})
    settings = {"flags": "--agent.epochs 9", "seeds": "1-2", "runs": tmp_path}
    for _ in range(2):
        capfd.readouterr()
        suite.main(("ppo_control",), ("tuning",), ("before",), **settings)
    assert "Of 2 runs: 2 done" in capfd.readouterr().err
    row = json.loads((tmp_path / "results.json").read_text())["ppo_control"]["before"]
    assert 15 < row["CartPole-v1"]["random"] < 30 < min(row["CartPole-v1"]["scores"].values())
    folder = tmp_path / "ppo_control/before/tuning"
    assert (folder / "comparison/aggregates.csv").exists()
    agent = read_manifest(folder / "ppo_control/CartPole-v1/seed1").config["agent"]
    assert (agent["epochs"], agent["initial_log_std"]) == (9, -0.7)
    again = "ppo_control", "before", tasks["tuning"], settings["flags"], "2", folder
    assert [*suite.score(*again)["CartPole-v1"]["scores"]] == ["2"]
    path = folder / "ppo_control/CartPole-v1/seed2/config.json"
    path.write_text(path.read_text().replace('"clip": 0.2', '"clip": 0.3'))
    with pytest.raises(SystemExit, match=r"had another agent\.clip"):
        suite.score(*again)
