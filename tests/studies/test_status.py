import json
import shutil

from jaxrl.runs.events import Event, add_event
from jaxrl.runs.folder import claim
from jaxrl.sweeps.job_status import JobStatus, log_of, write_job_status
from jaxrl.sweeps.progress import evaluation_at


def test_every_state(jaxrl, write_run, tmp_path):
    write_run("done", score=7)
    shared = write_run("shared without checkpoints")
    shutil.rmtree(shared / "checkpoints")
    (shared / "metrics.jsonl").write_text('{"step": 50}\n{"step": 100, "loss": 1}\n')
    add_event(write_run("extended", total_steps=200), Event("done", 100))
    add_event(write_run("killed", step=50), Event("started", 0))
    add_event(write_run("stopped", step=50), Event("stopped", 50))
    add_event(diverged := write_run("diverged", step=50), Event("failed", 50, "NaN."))
    log_of(diverged).touch()
    write_job_status(write_run("unscored", scored=False), JobStatus(failure="Scoring failed."))
    (write_run("damaged") / "config.json").write_text("{")
    write_job_status(tmp_path / "runs/planned/Pong/seed1", JobStatus())
    with claim(write_run("live", step=50)):
        runs = json.loads(jaxrl("status runs --json")[1])["runs"]
        lines = jaxrl("status")[1].splitlines()
    assert {run["run_dir"].split("/")[1]: run["state"] for run in runs} == {
        **dict.fromkeys(["done", "shared without checkpoints"], "done"),
        **dict.fromkeys(["extended", "killed", "stopped"], "stale"),
        **dict.fromkeys(["diverged", "unscored", "damaged"], "failed"),
        **{"planned": "waiting", "live": "running"},
    }
    assert lines[1].endswith("NaN. See runs/diverged/CartPole-v1/seed1.log")
    assert lines[2].endswith("100/100 steps  score 7.00")
    assert lines[-1] == "3 failed, 2 done, 3 stale, 1 running, 1 waiting"


def test_a_folder_without_runs_is_refused(jaxrl):
    status, _, err = jaxrl("status nowhere")
    assert status == 2 and "no run in or under nowhere" in err


def test_the_score_is_the_fullest_plain_evaluation_of_the_last_step(write_run, write_evaluation):
    run_dir = write_run(score=1)
    write_evaluation(run_dir, 2)
    write_evaluation(run_dir, 3, episodes=1)
    write_evaluation(run_dir, 4, episodes=9, step=50)
    write_evaluation(run_dir, 5, episodes=9, rows=[{"parameters": {"gravity": 1}}])
    assert evaluation_at(run_dir, 100).mean_return == 2
