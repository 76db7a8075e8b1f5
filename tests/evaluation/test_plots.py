import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxrl import InputError
from jaxrl.agents.uniform import RandomConfig
from jaxrl.evaluation.plots import moving_average, plot_runs
from jaxrl.runs.folder import Manifest, write_manifest
from jaxrl.runs.logs import EPISODES_HEADER
from jaxrl.testing.trial import logged_episodes


def test_the_moving_average_by_hand():
    assert moving_average(np.array([2, 4, 9, 2]), 3).tolist() == [2, 3, 5, 5]


def test_curves_of_many_runs(run, tmp_path, monkeypatch):
    first = run(agent=RandomConfig(100), run_dir=tmp_path / "runs/_a $x^$")
    shutil.copytree(first, tmp_path / "runs/b/seed1")
    with (tmp_path / "runs/b/seed1/episodes.csv").open("a") as log:
        log.write("999,0,1")  # a run in progress
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (figures.append(f), save(f, *a, **k)))
    for x, name, magic in ("steps", "a.png", b"\x89PNG"), ("episodes", "a.pdf", b"%PDF"):
        plot_runs([tmp_path / "runs", first], tmp_path / name, x, 1)
        assert (tmp_path / name).read_bytes().startswith(magic)
    [by_steps], [by_episodes] = (figure.axes for figure in figures)
    expected = [[row["step"], row["return"]] for row in logged_episodes(first)]
    assert [line.get_xydata().tolist() for line in by_steps.lines] == [expected] * 2
    assert by_episodes.lines[0].get_xdata()[-1] == len(expected)
    assert [text.get_text() for text in by_steps.get_legend().texts] == ["_a $x^$", "b/seed1"]

    with pytest.raises(InputError, match=r"png or a \.pdf"):
        plot_runs([first], tmp_path / "a.csv", "time", 1)
    with pytest.raises(InputError, match="not a run folder"):
        plot_runs([tmp_path / "nothing"], tmp_path / "a.png", "time", 1)
    (first / "episodes.csv").write_text("step;env\n1;2\n")
    with pytest.raises(InputError, match="its first line is not"):
        plot_runs([first], tmp_path / "a.png", "time", 1)


def test_half_a_log_is_plotted_with_a_warning(tmp_path, monkeypatch, capsys):
    manifest = Manifest(agent="", config={}, spec={}, device="", versions={}, git_commit=None)
    write_manifest(tmp_path, manifest)
    (tmp_path / "metrics.jsonl").write_text('{"step": 30, "episodes": 3}\n')
    (tmp_path / "episodes.csv").write_text(f"{EPISODES_HEADER}10,0,1,10,1\n20,0,")
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    plot_runs([tmp_path], tmp_path / "a.png", "steps", 1)
    assert "episodes.csv has 1 of the run's 3 episodes" in capsys.readouterr().err
