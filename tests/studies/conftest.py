import json
import sys
from dataclasses import asdict

import pytest

from jaxrl import Config
from jaxrl.agents.uniform import RandomConfig
from jaxrl.cli.main import main
from jaxrl.runs.folder import Manifest, write_manifest


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def jaxrl(capsys):
    """Runs the command. Gives status, stdout and stderr."""

    def call(line, *words):
        with pytest.raises(SystemExit) as exit_:
            main([*line.split(), *words])
        return exit_.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def write_evaluation():
    def write(run_dir, score, step=100, episodes=2, **others):
        folder = run_dir / f"evaluation/{len(list(run_dir.glob('evaluation/*'))) + 1:03}"
        folder.mkdir(parents=True)
        result = {"step": step, "mean_return": score, "returns": [score] * episodes}
        result |= {"max_episode_steps": 27_000, "actions": "deterministic"} | others
        (folder / "result.json").write_text(json.dumps(result))

    return write


@pytest.fixture
def write_run(tmp_path, write_evaluation):
    """A run folder of 100 steps, whose two training games scored 0 and twice `score`."""

    def write(method="a", env="CartPole-v1", seed=1, score=1.0, step=100, scored=True, **settings):
        run_dir = tmp_path / f"runs/{method}/{env}/seed{seed}"
        (run_dir / f"checkpoints/{step}").mkdir(parents=True)
        (run_dir / f"checkpoints/{step}/record.json").write_text(json.dumps({"step": step}))
        settings = {"total_steps": 100, "agent": RandomConfig()} | settings
        config = asdict(Config(experiment=method, env=env, seed=seed, **settings))
        manifest = Manifest(
            agent="absent:Config", config=config, spec={}, device="", versions={}, git_commit=None
        )
        write_manifest(run_dir, manifest)
        (run_dir / "episodes.csv").write_text(
            f"step,env,return,length,seconds\n50,0,0,50,60\n100,0,{2 * score},50,120\n"
        )
        if scored:
            write_evaluation(run_dir, score, step)
        return run_dir

    return write
