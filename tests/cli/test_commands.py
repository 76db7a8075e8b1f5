import json
import os
import pty
import re
import runpy
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from experiments import ddpg_pixels, dqn_atari, ppo_atari, ppo_control, random_agent
from jaxrl import run_experiment
from jaxrl.cli.main import main
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.testing.trial import logged_metrics


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def call(capsys, monkeypatch):
    """Runs an experiment, or with None the jaxrl command. Gives status, stdout and stderr."""

    def call(experiment, line):
        with pytest.raises(SystemExit) as exit_:
            if experiment is None:
                main(line.split())
            else:
                monkeypatch.setattr(sys, "argv", ["", *line.split()])
                runpy.run_path(experiment.__file__, run_name="__main__")
        return exit_.value.code, *capsys.readouterr()

    return call


def test_pong_from_the_command_line_to_a_video(call):
    status, out, err = call(
        ppo_atari, "--env pong --num-envs 2 --agent.rollout-length 8 --total-steps 32 --json"
    )
    assert (status, json.loads(out)["run_dir"]) == (0, "runs/ppo_atari/Pong/seed1")
    for words in "Device: ", "Pong-v5 on EnvPool", "frame skip 4", "one compiled call", "steps/s":
        assert words in err
    status, out, _ = call(
        None,
        "evaluate runs/ppo_atari/Pong/seed1 --episodes 2 --max-episode-steps 20 --video --json",
    )
    result = json.loads(out)
    assert (status, result["lengths"], result["mean_return"]) == (0, [20, 20], 0)
    assert [Path(video).is_file() for video in result["videos"]] == [True, True]


@pytest.mark.parametrize(
    ("experiment", "flags", "folder"),
    [
        (dqn_atari, "--env SpaceInvaders", "dqn_atari/SpaceInvaders"),
        (dqn_atari, "--env SpaceInvaders-ram-v0", "dqn_atari/SpaceInvaders-ram"),
        (ddpg_pixels, "--algorithm sac", "ddpg_pixels_sac/CarRacing-v3"),
    ],
)
def test_replay_experiments_train_resume_and_evaluate(call, experiment, flags, folder):
    flags += (
        " --num-envs 2 --agent.rollout-length 8 --agent.network.hidden-sizes 16"
        " --agent.replay.warm-up-steps 16 --agent.replay.batch-size 4 --agent.replay.capacity 99"
    )
    assert [call(experiment, f"{flags} --total-steps {steps}")[0] for steps in (32, 64)] == [0, 0]
    first, second = logged_metrics(Path("runs", folder, "seed1"))
    assert second["updates"] == 3 * first["updates"] > 0
    assert second["replay_size"] == first["replay_size"] + 32
    line = f"evaluate runs/{folder}/seed1 --episodes 1 --max-episode-steps 9 --video --json"
    assert json.loads(call(None, line)[1])["lengths"] == [9]


def test_flags_override_a_preset_and_options_add_up(call):
    status, out, _ = call(
        ppo_control,
        "--preset paper --env jaxrl.testing.probes:ConstProbe-v0 --agent.rollout-length 64 "
        "--env-option box=True --total-steps 1e2 --env-option length=3 --run-dir here",
    )
    config = json.loads(Path("here/config.json").read_text())["config"]
    assert (status, out, config["total_steps"], config["num_envs"]) == (0, "", 100, 1)
    assert (config["agent"]["rollout_length"], config["agent"]["num_minibatches"]) == (64, 32)
    assert "mean return 3.00 over 100 episodes" in call(None, "evaluate here --trust")[1]


ABSENT_DEVICE = "tpu" if jax.default_backend() == "gpu" else "gpu"


@pytest.mark.parametrize(
    ("experiment", "line", "message"),
    [
        (ppo_atari, "--env Pnog", "Did you mean Pong"),
        (ppo_atari, "--env CartPole", "torso needs images"),
        (ppo_atari, "--agent.num-minibatches 7", "equal minibatches"),
        (ppo_atari, "--num-envs 60000 --agent.rollout-length 4096", "GB"),
        (ppo_atari, "--atari.sticky-actions 2", "between 0 and 1"),
        (ppo_atari, "--preset papre", "This experiment has: paper"),
        (ppo_control, "--num-envs 0", "num-envs must be"),
        (ppo_control, "--preset None", "There is no preset 'None'"),
        (ppo_control, "--seed -1", "seed must be"),
        (ppo_control, "--seed --json", "one number or several"),
        (ppo_control, "--seed 1 x", "'x' is not a whole number"),
        (ppo_control, "--env-option --json", "at least one value"),
        (ppo_control, "--agent.discount nan", "discount must be"),
        (ppo_control, "--total-steps 1.5", "whole number"),
        (ppo_control, "--total-steps 5 --total-episodes 5", "not both"),
        (ppo_control, "--keep-checkpoints 0", "keep-checkpoints must be"),
        (ppo_control, "--agent.learning-rat 1", "learning-rate"),
        (ppo_control, "--wandb.tags a", "need a --wandb.project"),
        (ppo_control, "--atari.sticky-actions 0.25", "not an Atari game"),
        (ppo_control, f"--device {ABSENT_DEVICE}", f"no {ABSENT_DEVICE} device"),
        (random_agent, "--env CartPole --actor-keys state", "not a Dict"),
        (None, "", "Name a command"),
        (None, "evalute x", "Did you mean evaluate"),
        (None, "evaluate nowhere", "nowhere is not a run folder"),
        (None, "evaluate nowhere --episodes 0", "episodes must be"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(call, experiment, line, message):
    status, out, err = call(experiment, line)
    assert (status, out) == (2, "")
    assert message in err and "Traceback" not in err
    assert not Path("runs").exists()


def test_nan_is_status_1(call):
    line = "--env jaxrl.testing.probes:ConstProbe-v0 --env-option nan_from=3"
    status, _, err = call(random_agent, line)
    assert status == 1 and "error: NaN" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_the_same_command_goes_on(call, number):
    line = "--run-dir run --log-every 1 --total-steps"
    command = [sys.executable, "-m", "experiments.random_agent", *line.split(), "1e12"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = Path("run/metrics.jsonl")
        while not (log.exists() and log.stat().st_size):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(number)
        assert "Stopped and saved" in process.stderr.read()
    assert process.returncode == 128 + number
    step = Checkpoints(Path("run")).choose("latest")
    assert step == logged_metrics(Path("run"))[-1]["step"] > 0
    status, _, err = call(random_agent, f"{line} {step + 1000}")
    assert status == 0 and f"Resuming from step {step:,} exactly" in err


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "experiments.random_agent", "--total-steps", "5000"]
    terminal = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    subprocess.run(command, stderr=theirs, env=terminal, check=True)
    os.close(theirs)
    screen = b""
    with os.fdopen(ours, "rb", buffering=0) as output:
        while b"Done at" not in screen:
            screen += output.read(65536)
    assert re.search(r"━.*5,000/5,000 steps +score \d+.*steps/s.*left", screen.decode())


FORK = """
from dataclasses import dataclass
from jaxrl import Config, run_experiment
from jaxrl.agents.uniform import RandomConfig


@dataclass(frozen=True)
class Mine(RandomConfig):
    note: str = "hello"


if __name__ == "__main__":
    run_experiment(Config(env="CartPole", agent=Mine(), total_steps=1, run_dir="run"))
"""


def test_an_agent_in_a_script_is_stored_by_its_importable_name(call):
    Path("my_fork.py").write_text(FORK)
    subprocess.run([sys.executable, "my_fork.py"], check=True)
    assert json.loads(Path("run/config.json").read_text())["agent"] == "my_fork:Mine"
    assert call(None, "evaluate run --episodes 1")[0] == 2
    assert call(None, "evaluate run --episodes 1 --trust")[0] == 0


@pytest.mark.parametrize(
    "line",
    [
        "jaxrl evaluate . --episodes 1",
        "jaxrl watch .",
        "-m jaxrl export .",
        pytest.param("jaxrl plot .", marks=pytest.mark.thorough),
        pytest.param("-m jaxrl compare . --score training", marks=pytest.mark.thorough),
        pytest.param(
            "jaxrl sweep random_agent --env CartPole --seeds 1 --dir new -- --total-steps 1",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_no_file_of_a_stranger_s_run_folder_is_run(run, line):
    folder = run(agent=random_agent.DEFAULTS.agent)
    for name in "libtpu", "jax_plugins", "numpy", "tensorflow", "cv2", "IPython", "torch":
        (folder / f"{name}.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    first, *rest = line.split()
    start = [sys.executable, first] if first == "-m" else [Path(sys.executable).with_name(first)]
    env = {name: x for name, x in os.environ.items() if name not in ("PYTHONPATH", "DISPLAY")}
    done = subprocess.run([*start, *rest], cwd=folder, env=env, capture_output=True, text=True)
    assert not (folder / "ran").exists()
    assert done.returncode == 0 or "display" in done.stderr, done.stderr


def test_a_run_keeps_its_defaults_but_not_a_flag_that_is_left_out(capsys):
    def train(defaults, line):
        with pytest.raises(SystemExit) as exit_:
            run_experiment(defaults, {"two": replace(defaults, num_envs=2)}, line.split())
        return exit_.value.code, capsys.readouterr().err

    before = replace(
        random_agent.DEFAULTS, num_envs=np.int64(3), total_steps=1, run_dir=Path("run")
    )
    after, line = replace(before, num_envs=5), "--agent.rollout-length 4"
    assert train(before, line)[0] == 0
    status, err = train(after, f"{line} --total-steps 24")
    assert status == 0 and "--num-envs: 3 in the folder, 5 now" in err and "Done at step 24" in err
    for other in "", f"{line} --num-envs 5", f"{line} --preset two":
        status, err = train(after, other)
        assert status == 2 and "learns something else" in err


def test_procgen_gets_its_preset_but_a_run_that_began_without_it_goes_on(capsys):
    def train(presets, line):
        with pytest.raises(SystemExit) as exit_:
            run_experiment(defaults, presets, f"--env starpilot-easy {line}".split())
        assert exit_.value.code == 0
        return re.search(r"Environment: (\d+) x", capsys.readouterr().err)[1]

    defaults = replace(random_agent.DEFAULTS, num_envs=3, total_steps=1)
    presets = {"procgen": replace(defaults, num_envs=2)}
    assert train({}, "--run-dir old") == train(presets, "--run-dir old --total-steps 999") == "3"
    assert train(presets, "--run-dir new") == "2"
    assert train(presets, "--run-dir plain --preset none") == "3"
    assert train(presets, "--run-dir other --env CartPole") == "3"


def test_help_imports_neither_envpool_nor_orbax():
    command = [sys.executable, "-X", "importtime", "-m", "experiments.ppo_atari", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    packages = set(re.findall(r"\| +(\w+)", done.stderr))
    flags = re.findall(r"^  (--\S+)", done.stdout, re.MULTILINE)
    assert flags[0] == "--agent.learning-rate" and "--total-steps" in flags and len(flags) < 15
    assert "learning rate at" in done.stdout and packages & {"jax", "envpool", "orbax"} == {"jax"}
