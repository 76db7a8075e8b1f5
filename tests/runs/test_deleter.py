"""jaxrl deletes only what it wrote, and a trained run only when it is asked to."""

import ast
import os
import random
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import pytest

import jaxrl
from jaxrl import InputError, RunError, WandbConfig
from jaxrl.agents.uniform import RandomConfig
from jaxrl.cli import export
from jaxrl.runs.checkpoints import Checkpoints, latest_record
from jaxrl.runs.events import read_events
from jaxrl.testing.trial import logged_episodes
from tests.candidates import DQN
from tests.conftest import TINY_PPO
from tests.research import python, snapshot
from tests.user_envs import Doors

TUNE = "jaxrl tune fork.py --env walk:Walk --episodes 1 --seeds 1 --fresh-seeds 1"
COMPARE = "jaxrl compare --resamples 100 --format png --score training"
NOTES = "notes.txt", "mine.npz", "mine.bin", "step-by-step.mp4", "policy-32.zip", "curve.pdf"


def scatter(root, rng=None, count=None):
    """Puts files of the user's into folders under `root`, and returns them."""
    folders = [Path(root), *sorted(x for x in Path(root).rglob("*") if x.is_dir())]
    folders = rng.sample(folders, min(count, len(folders))) if rng else folders
    files = [x / name for x in folders for name in ([rng.choice(NOTES)] if rng else NOTES)]
    files = [x for x in files if not x.exists()]
    for file in files:
        file.write_text(str(file))
    return files


def assert_kept(files):
    assert [x for x in files if not (x.is_file() and x.read_text() == str(x))] == []


def test_no_other_code_removes_a_file():
    """The others remove their own temporary files, in their own functions."""
    removals = {"unlink", "rmtree", "rmdir", "removedirs"}
    found = {
        path.name
        for path in Path(jaxrl.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in removals
    }
    assert found == {"deleter.py", "files.py", "video.py", "mujoco_models.py", "runtime.py"}


def test_fresh_deletes_the_old_run_says_so_and_leaves_every_file_of_the_user_s(
    run, tmp_path, capsys
):
    settings = {"agent": DQN, "total_steps": 256, "checkpoint_every": 64, "tensorboard": True}
    folder = run(**settings, keep_checkpoints="all")
    jaxrl.evaluate(folder, episodes=1, checkpoint="all", trajectories=True)
    jaxrl.evaluate(folder, episodes=9, out=folder / "evaluation/mine")
    export.run([str(folder)])
    (folder / "evaluation/001/step-0/episode-000.csv").write_text("edited")
    exported, notes = (folder / "policy-256.zip").read_bytes(), scatter(folder)
    capsys.readouterr()

    run(**settings, seed=2, fresh=True)
    said = capsys.readouterr().err
    assert "the checkpoints of steps 0, 64, 128, 192, 256, 2 evaluations" in said
    assert "policy-256.zip is now replaced-policy-256.zip" in said
    assert (folder / "replaced-policy-256.zip").read_bytes() == exported
    assert_kept(notes)
    new = run(**settings, seed=2, run_dir=tmp_path / "new")
    assert logged_episodes(folder) == logged_episodes(new)
    assert Checkpoints(folder).steps() == Checkpoints(new).steps()
    files = [
        {str(x.relative_to(own)) for x in own.rglob("[!.]*") if x.is_file() and x not in notes}
        for own in (folder, new)
    ]
    assert {x for x in files[0] - files[1] if "tfevents" not in x} == {
        "replaced-policy-256.zip",
        "evaluation/001/step-0/episode-000.csv",
    }
    assert len([*folder.glob("tensorboard/events*")]) == 1
    run(**settings | {"total_steps": 512}, seed=2)
    assert read_events(folder)[-2].kind == "resumed exactly"
    assert_kept(notes)


def test_a_refused_fresh_changes_nothing(run, tmp_path):
    config = jaxrl.Config(env="CartPole", agent=TINY_PPO, num_envs=4, total_steps=64, fresh=True)
    base = run(run_dir=tmp_path / "d/seed1")
    (tmp_path / "d/seed3").mkdir()
    (tmp_path / "d/seed3/note.txt").touch()
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="holds files but no config"):
        jaxrl.train_seeds(jaxrl.Config(**vars(config) | {"run_dir": base.parent}), [1, 2, 3])
    for settings, cause in [
        ({"wandb": WandbConfig(project="a/b")}, "--wandb.entity"),
        ({"init_from": base / "../seed1"}, "which --init-from names"),
        ({"agent": RandomConfig(rollout_length=16)}, "the agent: ppo in the folder, random now"),
        ({"env": "Acrobot"}, "--env: CartPole-v1 in the folder"),
    ]:
        with pytest.raises(InputError, match=cause):
            run(**settings, run_dir=base, fresh=True)
    assert snapshot(tmp_path) == before


def test_the_old_run_stays_until_the_new_one_has_trained_an_iteration(run, monkeypatch):
    def fail(*_):
        raise RunError("The simulator is down.")

    def look(progress):
        seen.append(
            (progress.step, latest_record(folder).step, jaxrl.load(folder, trust=True).step)
        )

    before, seen = snapshot(folder := run(env=Doors)), []
    with monkeypatch.context() as patch, pytest.raises(RunError, match="is down"):
        patch.setattr(Doors, "step", fail)
        run(env=Doors, fresh=True)
    run(lambda _: True, env=Doors, fresh=True)
    assert snapshot(folder) == before
    run(look, env=Doors, fresh=True)
    assert seen == [(0, 128, 0), (64, 0, 0), (128, 128, 128)]


def test_a_score_of_a_replaced_checkpoint_is_not_the_new_one_s(run, tmp_path):
    jaxrl.evaluate(folder := run(), episodes=1)
    copy = shutil.copytree(folder / "evaluation/001", tmp_path / "copy")
    run(seed=2, fresh=True)
    shutil.copytree(copy, folder / "evaluation/kept")
    assert not jaxrl.load_study(folder).scores


def test_fresh_leaves_a_user_s_files_in_the_stage_that_a_kill_left(run):
    ((folder := run()) / ".fresh/checkpoints/0").mkdir(parents=True)
    notes = scatter(folder)
    assert jaxrl.load(run(fresh=True, total_steps=64)).step == 64
    assert_kept(notes)
    assert not (folder / ".fresh/episodes.csv").exists()


def test_a_search_that_failed_deletes_nothing_of_the_user_s(project):
    Path("trials").mkdir()
    notes = scatter("trials")
    for counts in "99998 99999", "99998 99999", "99997 99999":
        status, said = python(f"{TUNE} --dir . --trials 2 --search num-envs {counts}")
        assert status == 1 and "Every trial failed" in said
    assert_kept(notes)


@pytest.mark.parametrize("trials", [1, 2])
def test_a_trial_that_an_outage_failed_keeps_its_run_and_is_retried(project, monkeypatch, trials):
    def restore(group, *others, real=jaxrl.training.train.restore):
        if down and group.step:
            raise OSError("The licence server is down.")
        return real(group, *others)

    monkeypatch.setattr(jaxrl.training.train, "restore", restore)
    down, line = True, f"{TUNE} --trials {trials} --rungs 2 --search agent.rate 0.1..1"
    assert python(line).status != 0
    steps = [latest_record(x).step for x in Path("tuning/trials").glob("*/*/seed1")]
    assert steps == [16] * trials
    assert python(line.replace("0.1..1", "0.2..1")).status == 2
    down = False
    status, said = python(line)
    assert status == 0 and "(complete)" in said
    assert any("resumed exactly" in x.read_text() for x in Path().rglob("events.jsonl"))


def test_a_comparison_replaces_only_the_one_before(project):
    for name in "ab":
        python(f"fork.py --env walk:Walk --experiment {name}")
    assert python(f"{COMPARE} runs").status == 0
    notes = scatter("comparison")
    Path("comparison/improvement.tex").write_text("edited")
    status, said = python(f"{COMPARE} runs/a --format pdf")
    assert status == 0 and "Deleted from the earlier comparison: aggregates.png" in said
    assert [x.name for x in Path("comparison").glob("improvement.*")] == ["improvement.tex"]
    assert not [*Path("comparison").glob("*.png")]
    assert_kept(notes)

    Path("comparison/.written").unlink()  # as an earlier release left it
    assert python(f"{COMPARE} runs/a").status == 0
    for name, line in ("scores.md", f"{COMPARE} runs --out ."), ("curves.png", "jaxrl plot runs"):
        Path(name).write_text("mine")
        before = snapshot()
        status, said = python(line)
        assert status == 2 and name in said and snapshot() == before


class Killed(BaseException):
    pass


COMMANDS = [
    "{train} --run-dir d --seed 1 2 --total-steps {steps}",
    "{train} --run-dir d --seed 1 2 --fresh",
    "{train} --run-dir d --seed 1 2 3 --fresh --wandb.project a/b",
    "{train} --run-dir d/seed1 --fresh --agent.rate 0.7",
    "{train} --run-dir d/seed1 --fresh --init-from d/seed1",
    "-m experiments.random_agent --env gymnax/CartPole-v1 --run-dir d/seed2 --fresh",
    "jaxrl sweep fork.py --env walk:Walk --episodes 1 --seeds 1-2 --dir . -- --total-steps {steps}",
    f"{TUNE} --dir . --trials 2 --rungs 2 --search agent.rate 0.1..1",
    f"{TUNE} --dir . --trials 1 --search num-envs 99999",
    "jaxrl evaluate d/seed1 --trust --episodes 1 --trajectories",
    "jaxrl evaluate d/seed2 --trust --episodes 1 --out comparison",
    "jaxrl export d/seed1 --trust",
    f"{COMPARE} d --force",
    f"{COMPARE} fork --force --out d/seed1",
]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(x, marks=pytest.mark.thorough) for x in range(2, 20))]
)
def test_no_sequence_of_commands_loses_a_user_s_file_or_a_run(
    project, monkeypatch, tmp_path, tmp_path_factory, seed
):
    """A kill comes at a change to the folder, which is then put back as it was at that moment."""
    rng, notes, countdown = random.Random(seed), [], [0]
    at_the_kill = tmp_path_factory.mktemp("kill") / "copy"

    def killing(function):
        def call(*arguments, **options):
            if threading.current_thread() is threading.main_thread():
                countdown[0] -= 1
                if countdown[0] == 0:
                    with suppress(shutil.Error):  # another thread is at work
                        shutil.copytree(tmp_path, at_the_kill)
                    raise Killed
            return function(*arguments, **options)

        return call

    for name in "unlink", "rename", "replace", "rmdir":
        monkeypatch.setattr(os, name, killing(getattr(os, name)))

    def progress():
        runs = (x.parent for x in Path().rglob("config.json") if x.parent.name != ".fresh")
        return {run: max(Checkpoints(run).steps(), default=0) for run in runs}

    statuses = set()
    for number, line in enumerate([COMMANDS[0], *rng.sample(COMMANDS * 2, 15)]):
        line = line.format(train="fork.py --env walk:Walk", steps=32 + 16 * number)
        before, files = progress(), snapshot()
        countdown[0] = rng.randint(1, 60) if number and rng.random() < 0.5 else 0
        status = None
        with suppress(Killed):
            status = python(line).status
        countdown[0] = 0
        if at_the_kill.exists():
            status = "killed"
            for path in tmp_path.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            shutil.copytree(at_the_kill, tmp_path, dirs_exist_ok=True)
            shutil.rmtree(at_the_kill)
        statuses.add(status)
        assert_kept(notes)
        assert status != 2 or snapshot() == files or "tune" in line, line
        after = progress()
        for run, step in before.items():
            asked = "--fresh" in line and status != 2 and run.parts[0] == "d"
            # A seed that a kill left a checkpoint ahead of its partner trains that one again.
            assert asked or after[run] >= step - 16 * (status == "killed"), (line, run)
        notes += scatter(".", rng, 12)
    assert {0, 2} <= statuses
