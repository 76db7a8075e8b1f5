"""Planning, with real experiments. test_execution.py runs jobs."""

import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from jaxrl.sweeps.grid import make_methods, read_seeds
from jaxrl.sweeps.packs import joined_commands, make_packs
from jaxrl.sweeps.planning import plan

FORK = """
from dataclasses import dataclass
from jaxrl import Config, run_experiment
from jaxrl.agents.uniform import RandomConfig

@dataclass(frozen=True)
class IdeaConfig(RandomConfig):
    weight: float = 0.0

if __name__ == "__main__":
    agent = IdeaConfig(rollout_length=16)
    run_experiment(Config(agent=agent, num_envs=2, total_steps=32, tensorboard=False))
"""


def test_seeds_as_people_type_them():
    assert read_seeds(["0-2", "7,9", "2"]) == [0, 1, 2, 7, 9]


def test_a_dry_run_prints_each_combination_once_and_writes_nothing(jaxrl):
    status, out, _ = jaxrl(
        "sweep ppo_control --env cartpole --env CartPole-v1 --seeds 1-2 --dry-run --dir",
        "my $runs",
        *("--vary", "agent.network.hidden_sizes", "8 8", "4"),
        *["--vary", "agent.normalise.observations", "false", "--", "--total-steps", "1e3"],
    )
    assert (status, len(out.splitlines()), list(Path().iterdir())) == (0, 4, [])
    method = "ppo_control,agent.network.hidden-sizes=8_8,agent.normalise.observations=false"
    folder = f"my $runs/{method}/CartPole-v1/seed1"
    assert shlex.split(out.splitlines()[0]) == [
        *(sys.executable, "-P", "-m", "experiments.ppo_control", "--total-steps", "1e3"),
        *("--agent.network.hidden-sizes", "8", "8", "--agent.normalise.no-observations"),
        *("--env", "CartPole-v1", "--seed=1", f"--experiment={method}", f"--run-dir={folder}"),
        *("&&", sys.executable, "-P", "-m", "jaxrl", "evaluate", "--trust"),
        *("--device", "auto", folder),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ppo_contrl --env CartPole", "Did you mean ppo_control"),
        ("absent.py --env CartPole", "There is no file"),
        ("empty.py --env CartPole", "must call jaxrl.run_experiment"),
        ("ppo_control", "Name the environments"),
        ("ppo_control --env CartPole Cartpol", "Unknown environment"),
        ("dqn_control --env Pendulum", "needs discrete actions"),
        ("ppo_control --env CartPole --total-steps 5", "go last, after --"),
        ("ppo_control --env CartPole -- --agent.lr 1", "Unrecognized options: --agent.lr"),
        ("ppo_control --env CartPole -- --seed 1", "Use its own --seeds"),
        ("ppo_control --env CartPole -- --fresh", "every resume would start again"),
        ("ppo_control --env CartPole --seeds 5-1", "numbers and ranges"),
        ("ppo_control --env CartPole --vary num-envs 2 0", "num-envs must be between"),
        ("ppo_control --env CartPole --vary num-envs=2,4", "a flag and its values"),
        ("ppo_control --env CartPole --vary lag 0 1 -- --lag 1", "varied, and given again"),
        ("ppo_control --env CartPole --vary init-from a/b a_b", "would share the folder"),
        ("ppo_control --env CartPole --sbatch time=5", "is for --slurm"),
        ("ppo_control --env CartPole --slurm --sbatch nodes=2", "sets sbatch's --nodes itself"),
    ],
)
def test_bad_input_is_refused_once_before_any_run(jaxrl, line, cause):
    Path("empty.py").touch()
    status, _, err = jaxrl(f"sweep {line}")
    assert (status, err.count(cause), Path("runs").exists()) == (2, 1, False)


def test_runs_that_differ_only_in_seeds_and_floats_share_a_pack():
    vary = [["agent.learning-rate", "1e-3", "1e-4"], ["agent.epochs", "1", "2"]]
    jobs = plan(make_methods(["ppo_control"], vary, []), ["CartPole"], [1, 2], Path("runs"), None)
    packs = make_packs(jobs, size=32, slots=1)
    assert [{"epochs=1" in str(job.run_dir) for job in x} for x in packs] == [{True}, {False}]
    assert [len(make_packs(jobs, *x)) for x in ((3, 1), (32, 4), (1, 1))] == [4, 4, 8]
    assert [x.count("--and") for x in joined_commands(packs[0]).values()] == [3, 3]
    # The same config from other flags, as an experiment's own flags would give.
    spelled = make_methods(["ppo_control"], [["num-envs", "10", "1e1"]], [])
    assert len(make_packs(plan(spelled, ["CartPole"], [1, 2], Path("runs"), None), 32, 1)) == 2
    lagging = make_methods(["ppo_control"], [], ["--lag", "1"])
    assert len(make_packs(plan(lagging, ["CartPole"], [1, 2], Path("runs"), None), 32, 1)) == 2


def test_a_fork_in_another_folder_is_trained_and_scored_by_its_commands(jaxrl, monkeypatch):
    Path("forks").mkdir()
    Path("forks/swept_idea.py").write_text(FORK)
    sweep = "sweep forks/swept_idea.py --env CartPole --seeds 3 --episodes 2 --dry-run"
    train, evaluate = map(shlex.split, jaxrl(sweep)[1].split(" && "))
    monkeypatch.setattr(sys, "argv", train[1:])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(train[1], run_name="__main__")
    assert shlex.split(jaxrl(sweep)[1]) == evaluate

    monkeypatch.syspath_prepend(evaluate[1].removeprefix("PYTHONPATH=").split(":")[0])
    assert jaxrl(*evaluate[evaluate.index("evaluate") :])[0] == 0
    assert jaxrl(sweep)[1:] == ("", "Of 1 runs: 1 done, 0 running or queued, 0 to do.\n")
    assert jaxrl(f"{sweep} --episodes 3")[1].count("&&") == 0
    assert jaxrl(f"{sweep} -- --total-steps 64")[1].count("&&") == 1
    status, _, err = jaxrl(f"{sweep} -- --agent.weight 1")
    assert status == 2 and "--agent.weight: 0.0 in the folder, 1.0 now" in err

    shutil.rmtree("forks")
    monkeypatch.delitem(sys.modules, "swept_idea")
    monkeypatch.setattr("jaxrl.cli.compare.draw_figures", lambda *_: None)
    assert "| swept_idea |" in jaxrl("compare runs")[1]
