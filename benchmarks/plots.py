"""Draws the figures of the docs from the kept results: python -m benchmarks.plots"""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import records
from benchmarks.scores import SCORES
from benchmarks.tables import PEERS
from jaxrl.figures.canvas import drawing
from jaxrl.figures.curves import shorten_counts

LIBRARIES = {"jaxrl": "jaxrl"} | PEERS
COLUMNS = 4  # of learning curves


def draw_throughput(source: Path) -> Path:
    """Each row as a share of its limit, and each sweep. The plot goes beside `source`."""
    results, out = json.loads(source.read_text()), source.with_suffix(".png")
    rows = {name: row for name, row in results["rows"].items() if "limit" in row}
    sweeps = results["sweeps"]
    with drawing(out, 10, 7) as figure:
        top, bottom = figure.subfigures(2, height_ratios=(2, 1))
        axes = top.subplots()
        for place, (library, label) in enumerate(LIBRARIES.items()):
            shares = [
                100 * row[library]["steps_per_second"] / row["limit"]["steps_per_second"]
                if library in row
                else 0
                for row in rows.values()
            ]
            axes.bar(np.arange(len(rows)) + 0.27 * (place - 1), shares, 0.27, label=label)
        axes.set_xticks(range(len(rows)), rows, rotation=20, ha="right")
        axes.set(
            ylabel="% of the row's limit", title=f"{results['device']}, {results['cpus']} CPUs"
        )
        axes.legend()
        for place, (name, points) in enumerate(sweeps.items(), 1):
            axes = bottom.add_subplot(1, len(sweeps), place)
            axes.bar(list(points), [point["steps_per_second"] for point in points.values()])
            axes.set(xlabel=name, title=next(iter(points.values()))["env"], ylabel="steps/s")
    return out


def draw_scores(out: Path) -> Path:
    """The experiments' defaults, on the environments that several of them have a score on."""
    curves, by_env = records.read("curves"), defaultdict(list)
    for score in SCORES.values():
        if len(score.seeds) > 1 and not (score.variant or score.teacher or score.data):
            by_env[score.env].append(score)
    panels = {env: scores for env, scores in sorted(by_env.items()) if len(scores) > 1}
    experiments = sorted({x.experiment for scores in panels.values() for x in scores})
    rows, lines = math.ceil(len(panels) / COLUMNS), {}
    with drawing(out, 3.2 * COLUMNS, 2.5 * rows + 0.6) as figure:
        for place, (env, scores) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, COLUMNS, place, title=env, xscale="log", xlabel="steps")
            axes.set_ylabel("training return" if place % COLUMNS == 1 else "")
            shorten_counts(axes.xaxis)
            for score in scores:
                steps, returns = _on_shared_steps([curves[score.run(x)] for x in score.seeds])
                index = experiments.index(score.experiment)
                colour, dashes = f"C{index % 10}", "-" if index < 10 else "--"
                [lines[score.experiment]] = axes.plot(steps, returns.mean(0), dashes, color=colour)
                band = returns.min(0), returns.max(0)
                axes.fill_between(steps, *band, color=colour, alpha=0.2, linewidth=0)
        figure.legend(map(lines.get, experiments), experiments, loc="outside lower center", ncols=7)
    return out


def _on_shared_steps(curves: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Steps from 1,000 on that all seeds cover, and their returns [seeds, steps] there."""
    first, last = max(x["steps"][0] for x in curves), min(x["steps"][-1] for x in curves)
    steps = np.geomspace(max(first, 1000), last, 200)
    return steps, np.array([np.interp(steps, x["steps"], x["returns"]) for x in curves])


if __name__ == "__main__":
    print(draw_throughput(records.RESULTS / "throughput.json"))
    print(draw_scores(records.RESULTS / "scores.png"))
