"""What leaves the process holds no path, address or secret that nobody asked to share."""

import socket
from dataclasses import replace
from pathlib import Path

import pytest

from jaxrl import HostsConfig, RunError, WandbConfig
from jaxrl.agents.uniform import RandomConfig
from jaxrl.cli import export
from jaxrl.runs import trackers
from jaxrl.runs.sharing import shareable
from tests.research import edit, python
from tests.user_envs import Doors


class Noted(Doors):
    def __init__(self, note=None):
        super().__init__()


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("kept in /data/ann/runs/a/checkpoints/3.", "kept in ./checkpoints/3."),
        ("note=/home/a/maps?token=X", "note=…/maps?token=…"),
        ("No such file: '/mnt/My Data/ann/level.txt'", "No such file: '…/level.txt'"),
        ("at https://ann:pw@host.example/x and 10.1.2.3:80", "at https://… and …"),
        ("api_key=abc auth=Bearer abc --password abc", "api_key=… auth=Bearer … --password …"),
        ("host=gpu07.lab.example:1234 map=../../home/ann/x", "host=… map=…/x"),
        ("max_tokens=512 in walk.py:1200", None),
        ("gymnax/CartPole-v1 has 3/4 of jax 0.10.2, and/or replay/", None),
    ],
)
def test_the_rule(text, shared):
    assert shareable(text, Path("/data/ann/runs/a")) == (shared or text)


def holding(root, *words):
    files = (x for x in Path(root).rglob("*") if x.is_file())
    return [x for x in files if any(str(word).encode() in x.read_bytes() for word in words)]


@pytest.mark.parametrize("error", ["nan", "file"])
def test_a_failure_leaves_no_path_in_the_run_folder(run, tmp_path, monkeypatch, error):
    def step(self, action, real=Doors.step):
        obs, _, *others = real(self, action)
        return obs, float("nan") if error == "nan" else (tmp_path / "maps/a").read_text(), *others

    monkeypatch.setattr(Doors, "step", step)
    with pytest.raises((RunError, FileNotFoundError)):
        run(env=Doors, tensorboard=True)
    assert "failed" in (tmp_path / "run/events.jsonl").read_text()
    assert not holding(tmp_path, tmp_path.name)
    assert not [x for x in tmp_path.rglob("*") if socket.gethostname() in x.name]


def test_a_study_s_records_and_tables_hold_no_path(project, tmp_path):
    edit("physics.py", "-1.0", "float('nan')")
    flags = f"fork.py --env walk:Walk --seeds 1 --dir {tmp_path}/out"
    assert python(f"jaxrl tune {flags} --trials 1 --search agent.rate 0.1..1").status == 1
    Path("logs/CartPole-v1/1").mkdir(parents=True)
    Path("logs/CartPole-v1/1/monitor.csv").write_text('#{"t_start": 0}\nr,l,t\n1,1,1\n')
    sources = f"{tmp_path}/out {tmp_path}/logs --out out/tables"
    assert python(f"jaxrl compare {sources} --force --resamples 100 --score training").status == 0
    assert [x.suffix for x in holding("out", tmp_path.name)] == [".log"]  # the commands' output


def test_wandb_gets_no_path_address_or_secret(run, monkeypatch, tmp_path):
    for name in "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")

    def on_a_cluster(run_dir, config):
        return trackers.Wandb(
            run_dir, replace(config, hosts=HostsConfig(count=2, rank=0, coordinator="node17:4567"))
        )

    monkeypatch.setattr("jaxrl.training.logger.Wandb", on_a_cluster)
    options = {"note": "/home/ann/maps?token=SECRET"}
    folder = run(
        env=Noted,
        env_option=options,
        wandb=WandbConfig(project="mine"),
        agent=RandomConfig(rollout_length=16),
    )
    [log] = folder.glob("wandb/offline-run-*/*.wandb")
    sent = log.read_bytes()
    assert b"rollout_length" in sent and b"maps" in sent
    assert not [
        x for x in (tmp_path.name, "node17", "/home/ann", "SECRET", "pytest") if x.encode() in sent
    ]


@pytest.mark.parametrize("note", ["/home/a/maps?token=X", "https://a.example/maps", "plain"])
def test_an_export_names_the_options_that_it_holds(run, capsys, note):
    folder = run(env=Noted, env_option=f"note={note}", agent=RandomConfig(rollout_length=16))
    capsys.readouterr()
    export.run([str(folder), "--trust"])
    said = capsys.readouterr().err
    assert f"holds the option note={note}" in said and ("private" in said) == (note != "plain")
