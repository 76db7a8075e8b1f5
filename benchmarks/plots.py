"""Draws the figures of the docs from the kept results: python -m benchmarks.plots"""

import json
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.learning import RESULTS, SCORES
from jaxrl.cli import plot
from jaxrl.evaluation.plots import drawing

LIBRARIES = {"jaxrl": "jaxrl", "sb3": "Stable-Baselines3", "sbx": "SBX"}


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
    scores = [x for x in SCORES if not x.variant and x.experiment not in ("bc", "random_agent")]
    scores = [x for x in scores if len(x.seeds) > 1 and (RESULTS / x.folder).exists()]
    count = Counter(score.env for score in scores)
    folders = [str(RESULTS / score.folder) for score in scores if count[score.env] > 1]
    plot.run([*folders, "--window", "50", "--band", "range", "--log-x", "--out", str(out)])
    Path(f"{out}.csv").unlink()  # the runs' logs are kept instead
    return out


if __name__ == "__main__":
    print(
        draw_throughput(RESULTS / "throughput.json"), draw_scores(RESULTS / "scores.png"), sep="\n"
    )
