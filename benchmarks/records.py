"""What benchmarks/results keeps of each scored run. Each file has one line for a run.

scores.jsonl   its score, steps, seed, command, commit and versions
curves.jsonl   its thinned learning curve, and the returns of its scored episodes
configs.jsonl  every setting that it had, since an experiment's defaults can change

A few runs also keep a folder, with their policy. Pong's seeds 1 to 3 had other settings than
ppo_atari's defaults, so they have no command and are in no table.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.runs.logs import read_episodes

RESULTS = Path(__file__).parent / "results"
WINDOW = 50  # training episodes in each point of a curve
POINTS = 50  # of a curve on a linear axis, and as many again on a logarithmic one


def read(kind: str, results: Path = RESULTS) -> dict[str, dict[str, Any]]:
    """The lines of scores.jsonl, curves.jsonl or configs.jsonl, by their run."""
    path = results / f"{kind}.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["run"]: record for record in map(json.loads, lines)}


def keep(
    run: str, run_dir: Path, command: str | None, result: dict[str, Any], results: Path = RESULTS
) -> None:
    """Adds or replaces a run's lines. `result` is what `jaxrl evaluate --json` printed for it."""
    manifest = json.loads((run_dir / "config.json").read_text())
    records = {
        "scores": {
            **{x: result.get(x) for x in ("mean_return", "interval", "success_rate", "step")},
            "episodes": len(result["returns"]),
            "actions": result["actions"],
            "seed": manifest["config"]["seed"],
            "command": command,
            **{x: manifest[x] for x in ("git_commit", "device", "versions")},
        },
        "curves": thinned_curve(run_dir) | {"scored_returns": _rounded(result["returns"])},
        "configs": {x: manifest[x] for x in ("agent", "config")},
    }
    for kind, record in records.items():
        kept = read(kind, results) | {run: {"run": run} | record}
        lines = (json.dumps(kept[name]) + "\n" for name in sorted(kept))
        (results / f"{kind}.jsonl").write_text("".join(lines))


def thinned_curve(run_dir: Path) -> dict[str, list[Any]]:
    """The moving average of the training returns, at a few episodes from the first to the last."""
    episodes = read_episodes(run_dir)
    steps, chosen = episodes["step"], np.zeros(0, int)
    if len(steps):
        places = [spaced(steps[0], steps[-1], POINTS) for spaced in (np.linspace, np.geomspace)]
        chosen = np.unique(np.searchsorted(steps, np.round(places), "right") - 1)
    means = [episodes["return"][: last + 1][-WINDOW:].mean() for last in chosen]
    return {
        "steps": steps[chosen].astype(int).tolist(),
        "seconds": _rounded(episodes["seconds"][chosen]),
        "returns": _rounded(means),
    }


def keep_policy(run: str, run_dir: Path, step: int, results: Path = RESULTS) -> None:
    """Copies as much of a run folder as it takes to evaluate and watch one checkpoint."""
    target, checkpoint = results / run, f"checkpoints/{step}"
    shutil.rmtree(target, ignore_errors=True)
    ignored = shutil.ignore_patterns("learner")
    shutil.copytree(run_dir / checkpoint, target / checkpoint, ignore=ignored)
    for name in "config.json", "episodes.csv", "metrics.jsonl":
        shutil.copy(run_dir / name, target)


def _rounded(values: Any) -> list[float]:
    return [float(f"{x:.5g}") for x in values]
