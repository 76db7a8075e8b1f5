"""Searches over real plans, with a formula in the place of training."""

import fcntl
import json
import math
import shlex
from pathlib import Path

import pytest

from experiments import cem_control, sac_control
from jaxrl.sweeps.job_status import JobStatus, log_of, write_job_status
from jaxrl.sweeps.jobs import Job, idle_jobs
from jaxrl.sweeps.local import SweepResult
from jaxrl.tuning.choices import below_the_median, merits, suggest
from jaxrl.tuning.space import defaults_of, read_space
from jaxrl.tuning.trials import Trial

TUNE = "tune ppo_control --env CartPole --search agent.learning-rate 1e-6..1 log"


@pytest.fixture
def trained(monkeypatch, write_evaluation):
    """Scores 100 x seed, less the decades from a rate of 1e-3. Rates over 0.1 fail."""
    calls = []

    def run_here(jobs, *_):
        for job in jobs:
            if len(calls) == 6 and not Path("stopped").exists():
                Path("stopped").touch()
                return SweepResult([], 2)
            rate = float(job.train[job.train.index("--agent.learning-rate") + 1])
            seed, step = int(job.run_dir.name.removeprefix("seed")), job.budget.size
            calls.append((rate, seed, step, "--schedule-steps=400" in job.train))
            if rate > 0.1:
                write_job_status(job.run_dir, JobStatus(failure="NaN."))
                continue
            (job.run_dir / f"checkpoints/{step}").mkdir(parents=True)
            (job.run_dir / f"checkpoints/{step}/record.json").write_text(f'{{"step": {step}}}')
            write_evaluation(job.run_dir, 100 * seed - abs(math.log10(rate) + 3), step)
        return SweepResult([], 0)

    monkeypatch.setattr("jaxrl.cli.workers.run_here", run_here)
    return calls


def test_a_search_prunes_survives_a_stop_and_reports_fresh_seeds(jaxrl, trained):
    line = f"{TUNE} --trials 6 --round 4 --rungs 2 --seeds 1 --fresh-seeds 2 --json"
    line += " -- --total-steps 400"
    Path("stopped").unlink(missing_ok=True)
    assert jaxrl(line)[0] == 130
    status, out, _ = jaxrl(line)
    result, trials = json.loads(out), json.loads(Path("tuning/tune.json").read_text())["trials"]
    rates = [x["values"]["agent.learning-rate"] for x in trials]
    best = min(rates, key=lambda rate: abs(math.log10(rate) + 3))
    assert (status, len(trials), result["values"]) == (0, 6, {"agent.learning-rate": best})
    assert [round(x, -2) for x in result["scores"]["CartPole-v1"]] == [200, 300]
    assert shlex.split(result["commands"][0])[2:] == [
        *("experiments.ppo_control", "--env", "CartPole", "--total-steps", "400"),
        *("--agent.learning-rate", str(best)),
    ]
    assert all(trained.count(x) == 1 + (x[0] > 0.1) for x in trained)  # only a failure twice
    assert all(keeps_schedule == (seed == 1) for _, seed, _, keeps_schedule in trained)
    states = [x["state"] for x in trials]
    assert [x == "failed" for x in states] == [rate > 0.1 for rate in rates]
    assert [x == "complete" for x in states] == [(x, 1, 400, True) in trained for x in rates]
    counts = json.loads(jaxrl("status tuning/trials --json")[1])["counts"]
    assert counts["pruned"] == states.count("pruned") > 0
    assert "holds another search:\n  --seeds" in jaxrl(line.replace("--seeds 1", "--seeds 7"))[2]


def test_a_search_that_only_failed_makes_way_for_a_corrected_one(jaxrl, trained):
    Path("stopped").touch()
    line = f"{TUNE} --trials 2 --rungs 1 --seeds 1 --fresh-seeds 1"
    status, _, err = jaxrl(line.replace("1e-6..1", "1..9"))
    assert status == 1 and "Every trial failed. The first: NaN." in err
    assert jaxrl(line.replace("1e-6..1", "1e-4..1e-2"))[0] == 0


def test_no_environment_outweighs_another_and_ties_are_kept():
    trials = [Trial({}, [x]) for x in ([1000, 0.0], [900, 1.0], [0, 0.5], [0, 0.5])]
    assert merits(trials, 0) == {0: 0.5, 1: 0.95, 2: 0.25, 3: 0.25}
    assert below_the_median(trials, 0) == {2, 3}
    finalists = [Trial({}, [[0, -500], x]) for x in ([500, -500], [499.9, -80])]
    assert merits(finalists, 1) == pytest.approx({0: 0.5, 1: 0.9999})
    assert not below_the_median([Trial({}, [[-500]])] * 4, 0)


def test_bounds_keep_a_task_on_which_all_tie_from_deciding():
    trials = [Trial({}, [x]) for x in ([499, 500, 200], [500, 501, -200])]
    assert below_the_median(trials, 0) == {0}
    bounds = [(0, 500), (0, 500), (-200, 0)]
    assert merits(trials, 0, bounds) == pytest.approx({0: 3.998 / 3, 1: 2.002 / 3})
    assert below_the_median(trials, 0, bounds) == {1}


def test_each_environment_has_its_own_budget_and_bounds(jaxrl, trained):
    Path("stopped").touch()
    Path("bounds.csv").write_text("env,low,high\nAcrobot-v1,-500,-75\nCartPole-v1,20,500\n")
    line = TUNE.replace("CartPole", "CartPole Acrobot").replace("..1 ", "..0.1 ")
    line += " --budgets 400 2e3 --normalise bounds.csv --trials 1 --rungs 2 --seeds 1"
    status, out, _ = jaxrl(line := f"{line} --fresh-seeds 1 --json")
    assert not status and [x[1:] for x in trained] == [
        *[(1, 200, True), (1, 1000, False), (1, 400, True), (1, 2000, False)],
        *[(2, 400, False), (2, 2000, False)],
    ]
    assert [x.split()[-1] for x in json.loads(out)["commands"]] == ["400", "2e3"]
    assert (
        "--normalise: [[20.0, 500.0], [-500.0, -75.0]] in the folder"
        in jaxrl(line.replace("bounds.csv", "min-max"))[2]
    )
    assert "the steps at each rung" in jaxrl(line.replace("2e3", "3e3"))[2]


def test_the_sampler_follows_the_scores_and_repeats_nothing():
    space = read_space([["x", "0..1"]], {"x": 0.5})
    tried = [Trial({"x": x / 19}, [[-abs(x / 19 - 0.8)]], "complete") for x in range(20)]
    assert all(0.6 < x.values["x"] <= 1 for x in suggest(space, tried, 1, 5))
    space = read_space([["n", "1..2"], ["on", "true", "false"]], {"n": 4, "on": True})
    found = sorted(tuple(x.values.values()) for x in suggest(space, [], 1, 9))
    assert found == [(1, "false"), (1, "true"), (2, "false"), (2, "true")]


def test_a_narrow_logarithmic_range_is_not_rounded_to_its_ends():
    space = read_space([["discount", "0.999..0.9999", "log"]], {"discount": 0.99})
    found = [x.values["discount"] for x in suggest(space, [], 1, 8)]
    assert len(found) == 8 and all(0.999 < x < 0.9999 and x == round(x, 6) for x in found)


@pytest.mark.parametrize(
    ("search", "cause"),
    [
        ("", "Name a flag to search"),
        ("--search agent.learning-rat 0..1", "Did you mean agent.learning-rate"),
        ("--search agent.clip 0.3..0.1", "a low end under its high end"),
        ("--search agent.clip 0..1 log", "a low end above 0"),
        ("--search agent.clip 0,1..0,3", "Cannot read"),
        ("--search agent.epochs 0.5..4", "whole numbers"),
        ("--search agent.network.activation 1..2", "choices in place of a range"),
        ("--search preset paper accelerator", "Give all one --total-steps"),
        ("--search agent.clip 0..1 --budgets 100 200", "2 numbers for 1 environment"),
        ("--search agent.clip 0..1 --budgets 100 -- --total-steps 100", "not both"),
        ("--search agent.clip 0..1 --env cartpole --budgets 100 200", "two numbers for cartpole"),
        ("--search agent.clip 0..1 --normalise human", "no scores for CartPole-v1"),
        ("--search seed 1..9", "Use its own --seeds"),
        ("--search total-steps 1..9", "goes after --"),
        ("--search agent.clip 0..1 -- --agent.clip 0.1", "given again"),
    ],
)
def test_bad_input_is_refused_before_any_run(jaxrl, search, cause):
    status, _, err = jaxrl(f"tune ppo_control --env CartPole {search}")
    assert (status, cause in err, Path("tuning").exists()) == (2, True, False)


def test_a_whole_number_that_is_not_set_is_searched_in_whole_numbers():
    flags = ["agent.rollout-length", "max-episode-steps"]
    space = read_space([[x, "20..200"] for x in flags], defaults_of(cem_control.DEFAULTS))
    assert {type(x) for trial in suggest(space, [], 1, 4) for x in trial.values.values()} == {int}
    space = read_space([["agent.max-gradient-norm", "0..1"]], defaults_of(sac_control.DEFAULTS))
    assert 0 < suggest(space, [], 1, 1)[0].values["agent.max-gradient-norm"] < 1


def test_a_game_and_its_ram_are_scored_apart(jaxrl, trained):
    Path("stopped").touch()
    line = f"{TUNE} --trials 1 --rungs 1 --seeds 1 --fresh-seeds 1 --json".replace("..1 ", "..0.1 ")
    out = jaxrl(line.replace("CartPole", "Pong Pong-ram"))[1]
    assert [*json.loads(out)["scores"]] == ["Pong-v5", "Pong-v5-ram"]


def test_a_run_whose_log_another_process_holds_is_not_idle(tmp_path):
    jobs = [Job(tmp_path / "seed1", None, [], [])]
    with log_of(jobs[0].run_dir).open("a") as log:
        assert idle_jobs(jobs) == jobs
        fcntl.flock(log, fcntl.LOCK_EX)
        assert idle_jobs(jobs) == []
