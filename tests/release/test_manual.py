"""Programs that follow the manual of 0e10938 keep working. manual/ has what that manual shows."""

import inspect
import pkgutil
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import tyro

import jaxrl
from jaxrl.testing.trial import logged_metrics
from tests.research import edit, execute

MANUAL = Path(__file__).with_name("manual")
COMMANDS = (MANUAL / "commands.txt").read_text().splitlines()[1:]
BRIEF = "--total-steps 160 --num-envs 4 --agent.rollout-length 20 --run-dir runs/brief"
REPLAY = "--agent.replay.warm-up-steps 64 --agent.replay.capacity 256 --agent.replay.batch-size 8"

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def listed(file):
    """Reads entries of the form `heading: words`, which go on in indented lines."""
    entries = re.sub(r"\n +", " ", (MANUAL / file).read_text()).splitlines()[1:]
    return {heading: words.split() for heading, words in (x.split(": ") for x in entries)}


def status_of(line):
    program, *words = shlex.split(line)
    return execute(["-m", "jaxrl", *words] if program == "jaxrl" else words)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder has the manual's files, which hide today's examples of the same names."""
    for path in MANUAL.rglob("*.py"):
        shutil.copy(path, tmp_path)
    shutil.copy(tmp_path / "reward_ppo.py", tmp_path / "my_idea.py")
    modules = [path.stem for path in tmp_path.glob("*.py")]
    for name in modules:
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in modules:
        sys.modules.pop(name, None)


class Parsed(BaseException):
    """Ends a command as soon as all its flags have been read."""


@pytest.fixture
def only_parsing(monkeypatch):
    parse = tyro.cli

    def stop_after(*args, **options):
        parsed = parse(*args, **options)
        if options.get("return_unknown_args") and parsed[1]:
            return parsed
        raise Parsed

    monkeypatch.setattr(tyro, "cli", stop_after)


@pytest.mark.parametrize("module", listed("names.txt"))
def test_its_names_exist_with_their_parameters(module):
    for entry in listed("names.txt")[module]:
        name, *shown = re.findall(r"[\w.]+", entry)
        thing = pkgutil.resolve_name(f"{module}.{name}")
        if shown:
            assert [x for x in inspect.signature(thing).parameters if x in shown] == shown, name


@pytest.mark.parametrize("command", listed("flags.txt"))
def test_its_flags_exist(command, capsys):
    assert not status_of(f"{command} --help" + "-all" * command.startswith("python"))
    found = re.findall(r"(?:^[│ ]{1,3}|, )(--[\w.-]+)", capsys.readouterr().out, re.MULTILINE)
    assert not set(listed("flags.txt")[command]) - set(found)


@pytest.mark.parametrize("experiment", listed("presets.txt"))
def test_its_presets_exist(experiment, only_parsing):
    for preset in listed("presets.txt")[experiment]:
        with pytest.raises(Parsed):
            status_of(f"python -m experiments.{experiment} --preset {preset}")


@pytest.mark.parametrize("line", COMMANDS)
def test_its_command_lines_parse(line, folder, only_parsing):
    with pytest.raises(Parsed):
        status_of(line)


@pytest.mark.parametrize("steps", [2000, slow(50_000)])
def test_its_python_api_runs(steps, folder):
    edit("api.py", "50_000", str(steps))
    names = runpy.run_path("api.py")
    assert names["run"].steps >= steps and names["over"]
    assert names["episodes"].returns.shape == (5,) and names["baseline"].rewards.ndim == 1
    assert len(names["steps"]) == len(names["mean"]) > 0


def test_its_exported_policy_plays(folder):
    assert not status_of(f"python -m experiments.ppo_control --env Pendulum {BRIEF}")
    assert not status_of("jaxrl export runs/brief --out policy.zip")
    assert runpy.run_path("export.py")["action"].shape == (5, 1)


@pytest.mark.parametrize(
    ("script", "metric"),
    [
        ("reward_ppo.py", "reward_loss"),
        ("rnd.py", "novelty"),
        (f"qr_dqn.py {REPLAY}", "q"),
        (f"droq.py --env Pendulum --agent.network.hidden-sizes 8 {REPLAY}", "q"),
        ("own_network.py", "entropy"),
    ],
    ids=lambda text: text.split()[0],
)
def test_its_examples_train(script, metric, folder):
    assert not status_of(f"python {script} {BRIEF}")
    last = logged_metrics(folder / "runs/brief")[-1]
    assert last["step"] == 160 and metric in last


@pytest.mark.parametrize(
    "flags",
    [
        "--backend jax --env walk:Walk",
        "--env corridor:Corridor --max-episode-steps 100 --log-info retreats",
        slow("--env CartPole-v1 --wrapper shaping:step_cost"),
        slow("--env dial:Dial --max-episode-steps 50 --agent.network.torso waves:Waves"),
    ],
)
def test_its_own_environments_and_networks_train_and_score(flags, folder):
    assert not status_of(f"python -m experiments.ppo_control {flags} {BRIEF}")
    result = jaxrl.evaluate("runs/brief", episodes=2, trust=True)
    assert result.step == 160 and len(result.returns) == 2


@pytest.mark.parametrize("chosen", ["bootstrap", slow("")], ids=["bootstrap", "all"])
def test_its_contract_test_passes(chosen, folder):
    names = runpy.run_path("contract.py")
    checks = [x for x in names["checks_for"](names["CANDIDATE"]) if chosen in x.__name__]
    assert checks
    for check in checks:
        (own := folder / check.__name__).mkdir()
        names["test_contract"](check, own)
