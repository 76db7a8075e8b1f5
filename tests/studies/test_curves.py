import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxrl import AtariProtocol, InputError, load_study
from jaxrl.agents.uniform import RandomConfig
from jaxrl.compare.curves import moving_average
from jaxrl.runs.logs import EPISODES_HEADER


@pytest.fixture
def figures(monkeypatch):
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (drawn.append(f), save(f, *a, **k)))
    return drawn


@pytest.fixture
def study(write_run):
    """Method a scores 10 and 30, and the other 0 and 20."""
    for method, scores in ("a", [10, 30]), ("b,rate=$1^$", [0, 20]):
        for seed, score in enumerate(scores):
            run_dir = write_run(method, seed=seed, score=score)
            logs = {
                "metrics": [{"step": x, "seconds": 3 * x, "kl": score / x} for x in (50, 100)],
                "evaluations": [{"step": x, "mean_return": score + x} for x in (0, 100)],
            }
            for name, rows in logs.items():
                lines = "".join(json.dumps(row) + "\n" for row in rows)
                (run_dir / f"{name}.jsonl").write_text(lines + '{"step": 1')  # in progress


def test_seeds_share_a_line_in_the_order_colours_and_names_asked_for(jaxrl, study, figures):
    other = "b,rate=$1^$"
    style = "--order", other, "--label", f"{other}==_x", "--colour", "a=black", "--size", "4", "3"
    assert jaxrl("plot runs --metric evaluation", *style)[:2] == (0, "curves.png\n")
    [figure] = figures
    [axes] = figure.axes
    assert [x.get_ydata().tolist() for x in axes.lines] == [[10, 110], [20, 120]]
    assert [x.get_color() for x in axes.lines] == ["C0", "black"]
    assert [x.get_text() for x in figure.legends[0].texts] == ["=_x", "a"]
    assert figure.get_size_inches().tolist() == [4, 3]
    assert [*map(axes.xaxis.get_major_formatter(), [10_000, 1_500_000])] == ["10k", "1.5M"]
    header, first, *_ = csv.reader(Path("curves.png.csv").read_text().splitlines())
    assert header == ["method", "env", "steps", "evaluation return", "low", "high"]
    assert first[:4] == ["'=_x", "CartPole-v1", "0.0", "10.0"]  # a name is no formula


def test_a_program_gets_the_scores_and_any_metric(study):
    found = load_study("runs", metric="kl", x="time")
    assert found.scores["a"] == {"CartPole-v1": {"0": 10, "1": 30}}
    np.testing.assert_allclose(found.curves["a"]["CartPole-v1"][1], [[2.5, 5], [0.6, 0.3]])
    np.testing.assert_allclose(found.mean_curves["a"]["CartPole-v1"].y, [0.4, 0.2])


def test_a_mean_that_hides_something_is_warned_of(write_run, capsys):
    write_run(seed=1)
    short, empty = write_run(seed=2), write_run(seed=3, agent=RandomConfig(rollout_length=3))
    (short / "episodes.csv").write_text(f"{EPISODES_HEADER}10,0,1,10,1\n")
    (empty / "episodes.csv").write_text(EPISODES_HEADER)
    load_study("runs")
    said = capsys.readouterr().err
    for words in "differ in --agent.rollout-length", "1 of 3 runs", "ends with its shortest run":
        assert words in said


def test_one_experiment_in_two_folders_is_two_methods(write_run):
    shutil.copytree(write_run().parent, "runs/ablation")
    found = load_study("runs")
    assert sorted(found.curves) == sorted(found.scores) == ["a/CartPole-v1", "ablation"]
    assert [*load_study("one=runs/a").curves] == ["one"]
    with pytest.raises(InputError, match="a second seed"):
        load_study("one=runs")


def test_a_method_that_is_named_by_its_folder_spans_environments(write_run):
    for env in "CartPole-v1", "Acrobot-v1":
        seeds = write_run(env=env).parent
        shutil.copytree(seeds, f"runs/b/{seeds.name}")
    found = load_study("runs").curves
    assert {method: len(envs) for method, envs in found.items()} == {"a": 2, "b": 2}


def test_a_game_and_its_ram_are_two_environments_of_one_method(write_run):
    write_run(env="Pong-v5", atari=AtariProtocol(ram=True)).parent.rename("runs/a/Pong-v5-ram")
    write_run(env="Pong-v5", score=2)
    assert load_study("runs").scores == {"a": {"Pong-v5": {"1": 2}, "Pong-v5-ram": {"1": 1}}}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--metric kll", "Did you mean kl?"),
        ("--metric evaluation/success_rate", "Train with --evaluate-every"),
        ("--order c", "there is no method 'c'"),
        ("--colour a=blurple", "is no colour"),
        ("--label a", "METHOD=VALUE"),
        ("--label a=b,rate=$1^$", "two methods one name"),
        ("--size 0 3", "between 1 and 100"),
        ("--out a.csv", ".png or a .pdf"),
        ("absent", "There is no absent"),
    ],
)
def test_bad_input_is_named_and_nothing_is_drawn(jaxrl, study, flags, cause):
    status, _, err = jaxrl(f"plot runs {flags}")
    assert (status, cause in err, [*Path().glob("*.*")]) == (2, True, [])


def test_a_log_that_lost_rows_is_warned_of_and_a_damaged_one_refused(jaxrl, write_run, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    run_dir = write_run()
    (run_dir / "checkpoints/100/record.json").write_text('{"step": 100, "episodes": 3}')
    assert "episodes.csv has 2 of the run's 3 episodes" in jaxrl("plot runs")[2]
    (run_dir / "episodes.csv").write_text("step;env\n1;2\n")
    assert "its first line is not" in jaxrl("plot runs")[2]


def test_the_moving_average_by_hand():
    assert moving_average(np.array([2, 4, 9, 2]), 3).tolist() == [2, 3, 5, 5]
