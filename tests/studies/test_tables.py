"""A comparison's tables and curves say what is so."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest

from jaxrl import Config, load_study, train, train_seeds
from jaxrl.agents.uniform import RandomConfig
from jaxrl.compare.foreign import canonical_env, read_monitors
from jaxrl.compare.tables import Cell

COMPARE = "compare --resamples 100 --format png"


@pytest.mark.parametrize(
    ("env_id", "steps"), [("None", 100_000), (None, 100_000), ("PongNoFrameskip-v4", 25_000)]
)
def test_only_a_monitor_on_the_game_itself_counts_frames(env_id, steps):
    (folder := Path("PongNoFrameskip-v4/1")).mkdir(parents=True)
    header = json.dumps({"t_start": 0, "env_id": env_id})
    (folder / "monitor.csv").write_text(f"#{header}\nr,l,t\n1,60000,1\n2,40000,2\n")
    [result] = read_monitors(folder.parent, 100)
    assert (result.env, result.budget.size) == ("Pong-v5", steps)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_monitor_reads_alike_with_any_line_end(end):
    lines = ['#{"t_start": 0, "env_id": "CartPole-v1"}', "r,l,t", "10,10,1", "30,30,2", ""]
    (path := Path("monitor.csv")).write_bytes(end.join(lines).encode())
    [result] = read_monitors(path, 100)
    assert (result.env, result.score, result.budget.size) == ("CartPole-v1", 20, 40)


PRINTED = {
    "MontezumaRevenge": ["Montezuma's Revenge", "Montezuma\u2019s Revenge", "montezumas_revenge"],
    "UpNDown": ["Up and Down", "Up'n Down", "Up & Down", "UpAndDown", "up_and_down"],
    "YarsRevenge": ["Yar's Revenge", "Yars' Revenge"],
    "Jamesbond": ["James Bond", "James Bond 007"],
    "MsPacman": ["Ms. Pac-Man"],
    "Qbert": ["Q*bert"],
    "Hero": ["H.E.R.O."],
    "ChopperCommand": ["Chopper Command"],
}


def test_games_are_known_by_the_names_that_papers_print(jaxrl):
    for game, titles in PRINTED.items():
        assert {canonical_env(title) for title in titles} == {f"{game}-v5"}
    assert [canonical_env(x) for x in ("Pong2", "My Pong", "Pongs-v0")] == [
        "Pong2",
        "My Pong",
        "Pongs-v0",
    ]
    rows = [f"{titles[0]},1,100" for titles in PRINTED.values()]
    Path("paper.csv").write_text("\n".join(["env,seed,score", *rows]))
    assert "Human-normalised score" in jaxrl(f"{COMPARE} paper.csv")[1]


def test_small_scores_keep_their_digits_and_one_environment_has_no_median(jaxrl, write_run):
    for method, score in ("a", 0.00011), ("b", 0.00013):
        write_run(method, score=score)
    tables = jaxrl(f"{COMPARE} runs")[1]
    assert "| 0.000110 | 0.000130 |" in tables and "median" not in tables
    assert str(Cell(-0.0456, -0.05, -0.0412)) == "-0.0456 [-0.0500, -0.0412]"
    for method in "ab":
        write_run(method, env="Acrobot-v1")
    assert "median" in jaxrl(f"{COMPARE} runs")[1]


@pytest.mark.parametrize("flags", ["--label b=Ours", "--order b a", "--colour b=red"])
def test_a_method_without_scores_is_no_slip_in_a_flag(jaxrl, write_run, flags):
    write_run("a"), write_run("b", scored=False)
    status, _, said = jaxrl(f"{COMPARE} runs {flags}")
    assert status == 2 and "has no score at its last step" in said
    assert jaxrl(f"{COMPARE} runs --force {flags}")[0] == 0


def test_time_that_runs_shared_is_marked(jaxrl, capsys):
    config = Config(
        env="CartPole", agent=RandomConfig(rollout_length=64), total_steps=512, tensorboard=False
    )
    train_seeds(replace(config, experiment="packed"), [1, 2])
    for seed in 1, 2:
        train(replace(config, experiment="alone", seed=seed))
    assert jaxrl(f"{COMPARE} runs --score training")[0] == jaxrl("plot runs --x time")[0] == 0
    for name in "comparison/curves-time.csv", "curves.png.csv":
        methods = {row["method"] for row in csv.DictReader(Path(name).read_text().splitlines())}
        assert methods == {"alone", "packed (up to 2 runs at once)"}
    assert "at once" not in Path("comparison/curves-steps.csv").read_text()
    load_study("runs", x="time")
    assert "Warning: the time of packed" in capsys.readouterr().err
