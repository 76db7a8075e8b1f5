"""The kept results, and the manual's tables of them."""

import json

import numpy as np
import pytest

import jaxrl
from benchmarks import learning, plots, records, tables
from benchmarks.scores import SCORES, Score


@pytest.mark.parametrize("path", tables.PAGES, ids=lambda path: path.name)
def test_a_page_agrees_with_the_results(path):
    page = path.read_text("utf-8")
    assert page == tables.filled(page), "Run python -m benchmarks.tables"


def test_each_table_stands_once():
    text = "".join(path.read_text("utf-8") for path in tables.PAGES)
    assert sorted(found[2] for found in tables.MARKED.finditer(text)) == sorted(tables.blocks())


def test_each_score_was_recorded_with_the_command_that_reruns_it():
    kept = records.read("scores")
    assert kept.keys() == records.read("curves").keys() == records.read("configs").keys()
    for score in SCORES.values():
        for seed in score.seeds:
            assert kept[score.run(seed)]["command"].split()[2:] == score.command(
                seed, learning.RUNS
            )


def test_a_table_has_the_mean_and_the_seeds_and_asks_for_a_missing_run():
    scores = [Score("a", "Env", 2_500_000, published="7 (Z)"), Score("b", "Env", 1000, (4,))]
    returns = {"a/Env/seed1": 1000, "a/Env/seed2": 2000, "a/Env/seed3": 6000, "b/Env/seed4": -0.5}
    runs = {run: {"mean_return": x, "success_rate": None} for run, x in returns.items()}
    assert tables.score_list(scores, runs).splitlines() == [
        "| Task | Experiment | Steps | Score | Compare |",
        "|---|---|---|---|---|",
        "| Env | `a` | 2.5M | 3,000 (1000/2000/6000) | 7 (Z) |",
        "|  | `b` | 1k | -0.50† |  |",
    ]
    del runs["a/Env/seed2"]
    with pytest.raises(SystemExit, match="--only a/Env/seed2"):
        tables.score_list(scores, runs)


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_a_curve_is_thinned_to_points_of_the_moving_average(count, tmp_path):
    rows = "".join(f"{10 * x},0,{x},10,{x / 2}\n" for x in range(1, count + 1))
    (tmp_path / "episodes.csv").write_text(f"step,env,return,length,seconds\n{rows}")
    curve = records.thinned_curve(tmp_path)
    episodes = np.array(curve["steps"]) / 10
    assert len(episodes) <= 2 * records.POINTS
    assert (episodes[:1].sum(), episodes[-1:].sum()) == (min(count, 1), count)
    first = np.maximum(episodes - records.WINDOW + 1, 1)
    assert curve["returns"] == pytest.approx((first + episodes) / 2)


def test_a_rerun_replaces_its_own_lines_and_keeps_a_policy_that_opens(tmp_path):
    (results := tmp_path / "results").mkdir()
    score = Score("random_agent", "CartPole-v1", 1000, (3,), keep_policy=True, episodes=2)
    run = score.run(3)
    stale = (json.dumps({"run": name, "mean_return": -1}) + "\n" for name in ("other", run))
    (results / "scores.jsonl").write_text("".join(stale))
    mean = learning.rerun(score, 3, tmp_path / "runs", results)
    kept = records.read("scores", results)
    assert {name: x["mean_return"] for name, x in kept.items()} == {"other": -1, run: mean}
    assert (kept[run]["seed"], kept[run]["episodes"]) == (3, 2) and kept[run]["versions"]["jax"]
    assert "--seed 3 --total-steps 1000 --run-dir runs/learning/" in kept[run]["command"]
    assert records.read("curves", results)[run]["returns"]
    assert jaxrl.evaluate(results / run, episodes=2).mean_return == mean


@pytest.mark.thorough
def test_the_curves_are_drawn_from_the_kept_results(tmp_path):
    assert plots.draw_scores(tmp_path / "scores.png").stat().st_size > 100_000
