"""The learning suite's tasks, its scale and its command."""

import json

import gymnasium
import pytest

from benchmarks import suite
from benchmarks.suite_tasks import TASKS, Task
from jaxrl import Task as Named
from jaxrl.envs import ids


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


def test_scores_are_scaled_from_random_play_to_the_mark():
    rows = {
        "Up": {"random": 10, "mark": 110, "scores": {"1": 60, "2": 210}},  # 0.5 and 2
        "Down": {"random": -300, "mark": -100, "scores": {"1": -320, "2": -160}},  # -0.1 and 0.7
    }
    assert suite.summary(rows) == "interquartile mean 0.60, worst 0.30 on Down"


@pytest.mark.thorough
def test_the_command_trains_compares_and_resumes(tmp_path, monkeypatch, capfd):
    tasks = {"tuning": [Task("CartPole-v1", 10_000, 500, "Z")]}
    monkeypatch.setattr(suite, "TASKS", {"ppo_control": tasks})
    for _ in range(2):
        capfd.readouterr()
        suite.main(("ppo_control",), ("tuning",), "--agent.epochs 9", "1-2", tmp_path)
    assert "Of 2 runs: 2 done" in capfd.readouterr().err
    row = json.loads((tmp_path / "results.json").read_text())["ppo_control"]["tuning"]
    assert 15 < row["CartPole-v1"]["random"] < 30 < min(row["CartPole-v1"]["scores"].values())
    assert (tmp_path / "ppo_control/tuning/comparison/aggregates.csv").exists()
