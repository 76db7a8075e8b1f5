"""Jobs run here and on a pretended SLURM, with a script in the place of an experiment."""

import fcntl
import json
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from jaxrl import RunError
from jaxrl.runs.checkpoints import latest_record
from jaxrl.runs.folder import claim
from jaxrl.sweeps.job_status import log_of
from jaxrl.sweeps.jobs import Job
from jaxrl.sweeps.local import share_machine, visible_gpus
from jaxrl.sweeps.progress import Budget
from jaxrl.sweeps.slurm import run_task

SCRIPT = """
import json, os, pathlib, signal, sys, time
folder, act = pathlib.Path(sys.argv[1]), sys.argv[2]

def write(name, **content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(content))

def save_and_exit(*_):
    write("checkpoints/50/record.json", step=50)
    sys.exit(143)

print(act, json.dumps(dict(os.environ)))
if act == "score":
    write("evaluation/1/result.json", step=100, mean_return=1, returns=[1], max_episode_steps=9,
          actions="sampled")
elif act == "crash":
    os.kill(os.getpid(), signal.SIGKILL)
elif act == "refuse":
    print("error: No GPU.")
    sys.exit(2)
elif act == "train":
    write("checkpoints/100/record.json", step=100)
else:
    signal.signal(signal.SIGTERM, save_and_exit)
    os.kill(os.getppid(), signal.Signals[act])
    time.sleep(60)
"""
SWEEP = "sweep ppo_control --env CartPole"


@pytest.fixture
def plan(monkeypatch):
    """Makes the next sweep's jobs, which each do one of the script's acts."""
    Path("script.py").write_text(SCRIPT)

    def plan(*acts):
        jobs = []
        for seed, act in enumerate(acts):
            command = [sys.executable, "-S", "script.py", f"runs/seed{seed}"]
            jobs.append(Job(Path(command[-1]), Budget(100), [*command, act], [*command, "score"]))
        monkeypatch.setattr("jaxrl.cli.sweep.plan", lambda *_: jobs)
        return jobs

    return plan


@pytest.fixture
def program(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    def install(name, body=""):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return install


def calls(job):
    """What the script did for this job, and with which environment."""
    lines = [line.split(" ", 1) for line in log_of(job.run_dir).read_text().splitlines()]
    return [(act, json.loads(rest)) for act, rest in lines if act != "$"]


def acts(job):
    return [act for act, _ in calls(job)]


def test_ctrl_c_lets_a_run_save_and_the_same_command_does_the_rest(jaxrl, plan):
    jobs = plan("train", "SIGINT", "train")
    assert jaxrl(f"{SWEEP} --jobs 1")[0] == 130
    assert [latest_record(job.run_dir).step for job in jobs] == [100, 50, 0]
    plan("train", "train", "train")
    assert jaxrl(f"{SWEEP} --jobs 2")[0] == 0
    whole = ["train", "score"]
    assert list(map(acts, jobs)) == [whole, ["SIGINT", *whole], whole]


def test_a_failure_names_its_log_and_the_others_go_on(jaxrl, plan):
    _, other = plan("crash", "train")
    status, _, err = jaxrl(SWEEP)
    assert (status, acts(other)) == (1, ["train", "score"])
    assert err.endswith("runs/seed0: Training failed (Killed). See runs/seed0.log\n")
    assert jaxrl("status")[1].startswith("failed   runs/seed0")


def test_a_pack_that_fails_is_halved_until_the_run_at_fault_is_alone(jaxrl, plan, monkeypatch):
    jobs = [
        replace(job, kind="one", first_flag=3) for job in plan("train", "train", "crash", "train")
    ]
    jobs = [replace(job, evaluate=[*job.evaluate, "evaluate"]) for job in jobs]
    monkeypatch.setattr("jaxrl.cli.sweep.plan", lambda *_: jobs)
    trained = []

    def call(command, *_):
        if "score" in command:
            return 0
        trained.append("".join(word[-1] for word in command if word.startswith("runs/")))
        return int("crash" in command)

    monkeypatch.setattr("jaxrl.sweeps.local._call", call)
    status, _, err = jaxrl(f"{SWEEP} --jobs 1")
    assert trained == ["0123", "02", "0", "2", "13"]
    assert status == 1 and "1 of the runs failed:\n  runs/seed2" in err


def test_a_requeued_pack_scores_the_runs_that_it_had_not_reached(write_run, monkeypatch):
    runs = [write_run(seed=seed, scored=seed == 1) for seed in (1, 2, 3)]
    commands = []
    monkeypatch.setattr("jaxrl.sweeps.local._call", lambda command, *_: commands.append(command))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run_task([Job(x, Budget(100), [], ["evaluate", x.name], kind="one") for x in runs], 1, 3)
    assert commands == [["evaluate", "seed2", "--and", "seed3"]]


def test_a_flag_that_only_a_run_can_refuse_stops_the_sweep(jaxrl, plan):
    _, other = plan("refuse", "train")
    status, _, err = jaxrl(f"{SWEEP} --jobs 1")
    assert (status, err.count("No GPU."), log_of(other.run_dir).exists()) == (1, 1, False)


def test_runs_that_other_processes_have_are_left_alone(jaxrl, plan):
    training, starting, free = plan("train", "train", "train")
    with claim(training.run_dir), log_of(starting.run_dir).open("a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        assert jaxrl(SWEEP)[0] == 0
    assert [bool(job.remaining()) for job in (training, starting, free)] == [True, True, False]


def test_a_run_is_alone_with_its_share(jaxrl, plan, monkeypatch):
    for name in "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "CUDA_VISIBLE_DEVICES":
        monkeypatch.setenv(name, "2")
    job, _ = plan("train", "train")
    jaxrl(f"{SWEEP} --jobs 2")
    [(_, environment), _] = calls(job)
    assert not {"SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"} & set(environment)
    assert environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.375"


@pytest.mark.parametrize(("platforms", "take_turns"), [("", True), ("cpu", False)])
def test_runs_take_turns_on_a_tpu(jaxrl, plan, monkeypatch, tmp_path, platforms, take_turns):
    (tmp_path / "libtpu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    plan("train", "train")
    _, _, err = jaxrl(f"{SWEEP} --jobs 2")
    assert (err.index("seed1: training") > err.index("seed0: scoring")) == take_turns


def test_shares_of_cpus_and_gpus(program, monkeypatch):
    def shares(*machine):
        return [" ".join(share.values()) for share in share_machine(*machine)]

    assert shares(3, 2, []) == ["1"] * 3
    assert shares(2, 16, "abcde") == ["8 a,b", "8 c,d"]
    assert shares(3, 16, "ab") == ["5 a 0.375", "5 b 0.375", "5 a 0.375"]
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.1")
    assert shares(2, 2, "a") == ["1 a"] * 2

    program("nvidia-smi", "echo GPU-a; echo GPU-b")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_gpus() == ["GPU-a", "GPU-b"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert visible_gpus() == []


def test_an_array_is_submitted_once(jaxrl, plan, program, monkeypatch):
    monkeypatch.setenv("SUBMITIT_LOG_LEVEL", "NOCONFIG")  # or it closes pytest's streams
    jobs = plan("train", "train", "train")
    program("srun")
    program("sbatch", 'cp "$1" submitted.sh; echo Submitted batch job 7')
    sweep = f"{SWEEP} --slurm --jobs 2 --sbatch time=30 --sbatch cpus-per-task=4"
    assert jaxrl(sweep)[0] == 0
    for option in "array=0-1%2", "time=30", "cpus-per-task=4", "signal=USR1@60", "requeue":
        assert f"#SBATCH --{option}\n" in Path("submitted.sh").read_text()

    program("squeue", "echo 7_0")
    assert "0 done, 2 running or queued, 1 to do" in jaxrl(f"{sweep} --dry-run")[2]
    assert jaxrl("status")[1].count("SLURM job 7_0") == 2
    pickle.loads(Path("runs/slurm/7_0_submitted.pkl").read_bytes()).result()
    assert [bool(job.remaining()) for job in jobs] == [False, False, True]
    program("squeue", "echo no controller >&2; exit 1")
    assert jaxrl(sweep)[0] == 1


def test_a_task_requeues_at_its_time_limit_while_it_gets_further(plan, program, monkeypatch):
    program("scontrol", 'echo "$@" >> scontrol.txt')
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    Path("runs").mkdir()
    run_task(plan("SIGUSR1"))
    with pytest.raises(RunError, match="Raise --sbatch time"):
        run_task(plan("SIGUSR1"))
    run_task(plan("SIGTERM"))  # scancel
    assert Path("scontrol.txt").read_text() == "requeue 7_3\n"
