"""A comparison's tables and curves say what is so."""

import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from jaxrl import Config, load_study, train, train_seeds
from jaxrl.agents.uniform import RandomConfig
from jaxrl.compare.foreign import canonical_env, read_monitors
from jaxrl.compare.statistics import Estimate
from jaxrl.compare.tables import shown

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
    assert shown(Estimate(-0.0456, -0.05, -0.0412)) == "-0.0456 [-0.0500, -0.0412]"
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


def logged(**means):
    return {key: {"mean": x, "interval": None, "sums": [x, x]} for key, x in means.items()}


def squeezed(text):
    return re.sub(" +", " ", text)


def read(name):
    return Path("comparison", name).read_text()


def test_costs_stand_under_the_return_in_each_format(jaxrl, write_run, write_evaluation):
    odd = 'Hit_rate |50%, "$"'
    for seed in 1, 2:
        both = logged(cost=2.0 * seed, **{odd: 7})
        write_evaluation(write_run("a", seed=seed, scored=False), 20, info=both)
        older = {} if seed == 2 else {"info": logged(cost=1)}
        write_evaluation(write_run("b", seed=seed, scored=False), 30, **older)
    status, out, said = jaxrl(f"{COMPARE} runs")
    assert status == 0 and "info/cost of b on CartPole-v1 is left empty" in said
    assert [x for x in squeezed(out).splitlines()[2:7] if "---" not in x] == [
        "| env | metric | a | b |",
        "| CartPole-v1 | return | 20.0 [20.0, 20.0] | 30.0 [30.0, 30.0] |",
        "| CartPole-v1 | info/cost | 3.00 [-9.71, 15.71] | |",
        r'| CartPole-v1 | info/Hit_rate \|50%, "\$" | 7.00 [7.00, 7.00] | |',
    ]
    assert r'info/Hit\_rate \textbar{}50\%, "\$" & $7.00\;[7.00, 7.00]$ & \\' in squeezed(
        read("scores.tex")
    )
    *_, last = csv.reader(read("scores.csv").splitlines())
    assert last == ["CartPole-v1", f"info/{odd}", "7.0", "7.0", "7.0", "", "", ""]
    assert jaxrl(f"{COMPARE} comparison/runs.csv --out again")[1] == out
    info = load_study("runs").info
    assert info["a"]["CartPole-v1"] == {"cost": {"1": 2, "2": 4}, odd: {"1": 7, "2": 7}}
    assert info["b"]["CartPole-v1"] == {"cost": {"1": 1}}


def test_a_training_score_has_the_costs_of_the_same_episodes(jaxrl, write_run):
    write_run("plain")
    (write_run("safe") / "episodes.csv").write_text(
        'step,env,return,length,seconds,"info/a,b",info/broken\n'
        "20,0,0,20,1,90,0\n50,0,10,30,2,3,0\n100,0,30,50,3,5,nan\n"
    )
    out = jaxrl(f"{COMPARE} runs --score training --window 2")[1]
    assert "| CartPole-v1 | info/a,b | | 4.00 |" in squeezed(out) and "broken" not in out
    study = load_study("runs", score="training", window=1)
    assert study.info == {"plain": {"CartPole-v1": {}}, "safe": {"CartPole-v1": {"a,b": {"1": 5}}}}
