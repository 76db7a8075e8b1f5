"""Writes the manual's tables from benchmarks/results: python -m benchmarks.tables

In a page, the text between <!--NAME--> and <!--end--> is `blocks()[NAME]`. To add a score, list it
in scores.py and record it with `benchmarks.learning --keep`. A row of a throughput file appears by
itself. To add a table, name it in scores.py or in `blocks`, and put its two marks in the page.
"""

import json
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks import records, suite
from benchmarks.accelerator import CASES
from benchmarks.scores import GRIDS, LISTS, RANDOM_PLAY, SCORES, Score
from benchmarks.suite_tasks import PEERS as SUITE_PEERS
from benchmarks.suite_tasks import TASKS

Runs: TypeAlias = dict[str, dict[str, Any]]  # the lines of scores.jsonl

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "README.md", ROOT / "docs/benchmarks.md"
MARKED = re.compile(r"(<!--([\w-]+)-->\n).*?(<!--end-->)", re.DOTALL)
PEERS = {"sb3": "Stable-Baselines3", "sbx": "SBX"}
MODULES = {"stable_baselines3": PEERS["sb3"], "sbx": PEERS["sbx"]}
# The README's rows: a score, and the row of throughput.json that times its agent on its task.
HEADLINES = {
    "PPO, Pong": ("ppo_atari/Pong", "ppo-pong"),
    "DQN, Pong": ("dqn_atari/Pong", "dqn-pong"),
    "PPO, HalfCheetah": ("ppo_control/HalfCheetah-v5", "ppo-halfcheetah-64"),
    "SAC, HalfCheetah": ("sac_control/HalfCheetah-v5", "sac-halfcheetah"),
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table, without the columns that are empty."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    first, *others = ("| " + " | ".join(row) + " |" for row in zip(*columns, strict=True))
    return "\n".join([first, "|---" * len(columns) + "|", *others])


def _figure(value: float) -> str:
    decimals = 0 if abs(value) >= 100 else 1 if abs(value) >= 2 else 2
    return f"{value:,.{decimals}f}"


def _count(steps: int) -> str:
    return f"{steps / 1e6:.3g}M" if steps >= 999_500 else f"{steps / 1e3:.3g}k"


def _over_seeds(values: Sequence[float], shown: Callable[[float], str] = _figure) -> str:
    """The mean, and each seed's value if they differ. A dagger marks a single run."""
    mean, each = shown(statistics.fmean(values)), [shown(x).replace(",", "") for x in values]
    if len(values) == 1:
        return f"{mean}†"
    return f"{mean} ({'/'.join(each)})" if len(set(each)) > 1 else mean


def _values(score: Score, runs: Runs, field: str = "mean_return") -> list[Any]:
    if missing := [x for x in map(score.run, score.seeds) if x not in runs]:
        raise SystemExit(f"error: Run python -m benchmarks.learning --keep --only {missing[0]}")
    return [runs[score.run(seed)][field] for seed in score.seeds]


def _success(score: Score, runs: Runs) -> str:
    rates = _values(score, runs, "success_rate")
    return "" if None in rates else _over_seeds(rates, "{:.0%}".format)


def _random_play(env: str, runs: Runs) -> str:
    for score in RANDOM_PLAY:
        if score.env == env:
            [mean], [rate] = _values(score, runs), _values(score, runs, "success_rate")
            return f"random {_figure(mean)}" + ("" if rate is None else f", {rate:.0%}")
    return ""


def score_list(scores: Sequence[Score], runs: Runs) -> str:
    """A row for each score. Rows that follow each other name their environment once."""
    rows, env = [], None
    for score in scores:
        is_first, env = score.env != env, score.env
        beside = score.published, _random_play(env, runs) if is_first else ""
        rows.append(
            [
                env if is_first else "",
                f"`{score.experiment}` {score.label or score.variant}".strip(),
                _count(score.steps),
                _over_seeds(_values(score, runs)),
                _success(score, runs),
                ", ".join(filter(None, beside)),
            ]
        )
    return table(["Task", "Experiment", "Steps", "Score", "Success", "Compare"], rows)


def score_grid(scores: Sequence[Score], runs: Runs) -> str:
    """A row for each environment, and a column for each experiment and budget."""
    cells: dict[str, dict[str, str]] = {}
    columns = [f"`{x.experiment}`, {_count(x.steps)}" for x in scores]
    for score, column in zip(scores, columns, strict=True):
        published = f"<br>*{score.published}*" if score.published else ""
        cells.setdefault(score.env, {})[column] = _over_seeds(_values(score, runs)) + published
    header = list(dict.fromkeys(columns))
    rows = [[env, *(row.get(x, "") for x in header)] for env, row in cells.items()]
    return table(["Task", *header], rows)


def suite_table(experiment: str, results: dict[str, suite.Rows]) -> str:
    """An experiment's scores on the suite's tasks, with a summary of each half that is complete."""
    peer = MODULES.get(SUITE_PEERS.get(experiment, ("",))[0], "")
    names = {"before": "Release 0.1", "today": f"`{experiment}`", "peer": peer}
    versions, rows = [results.get(x, {}) for x in names], []
    for half, tasks in TASKS[experiment].items():
        whole = [all(x.env in own for x in tasks) and suite.summary(tasks, own) for own in versions]
        rows.append([f"**{half.capitalize()}**", "", "", *(x or "" for x in whole)])
        for task in tasks:
            found = (own.get(task.env) for own in versions)
            scores = [_over_seeds([*x["scores"].values()]) if x else "" for x in found]
            rows.append([task.env, _count(task.steps), f"{task.mark:,g} ({task.source})", *scores])
    return table(["Task", "Steps", "Mark", *names.values()], rows)


def _ratio(median: float, spread: Sequence[float]) -> str:
    return f"{median:.2f}x ({min(spread):.2f}-{max(spread):.2f})"


def speeds(results: dict[str, Any], peers: dict[str, str]) -> str:
    """The rows of a file that benchmarks.throughput wrote."""
    rows = [
        [
            f"`{name}`",
            *(f"{row[x]['steps_per_second']:,.0f}" if x in row else "" for x in ("jaxrl", *peers)),
            _ratio(row["ratio"], row["ratio_range"]) if "ratio" in row else "",
        ]
        for name, row in results["rows"].items()
    ]
    return table(["Row", "jaxrl", *peers.values(), "Ratio"], rows)


def accelerator_speeds(results: dict[str, Any]) -> str:
    """The cases of a file that benchmarks.accelerator wrote."""
    rows = [
        [
            f"`{name}`",
            f"`{case.line}`" + ", with a CPU's branches" * case.branches,
            f"{results[name]['steps_per_second']:,.0f}",
            f"{_figure(results[name]['mean_return'])} at {_count(results[name]['steps'])}",
        ]
        for name, case in sorted(CASES.items())
    ]
    return table(["Case", "Experiment", "Steps/s", "Last training return"], rows)


def loading(results: dict[str, Any]) -> str:
    rows = [
        [name, _count(x["steps"]), f"{x['seconds']:.1f} s", f"{x['size']:.2f}x"]
        for name, x in results.items()
    ]
    return table(["Format", "Transitions", "Added time", "Added memory, over their size"], rows)


def times_to_score(results: dict[str, Any]) -> str:
    def cell(runs: list[dict[str, Any]]) -> str:
        if runs and all(run["reached"] for run in runs):
            return _over_seeds([run["seconds"] for run in runs])
        ends = ("reached" if x["reached"] else _figure(x["score"]).replace(",", "") for x in runs)
        return f"Stopped at {'/'.join(ends)}" if runs else "Not run"

    libraries = "jaxrl", *MODULES
    rows = [
        [f"{env}, {task['score']:,}", *(cell(task["runs"].get(x, [])) for x in libraries)]
        for env, task in results.items()
    ]
    return table(["Task, score", "jaxrl", *PEERS.values()], rows)


def replay_sizes(results: dict[str, Any]) -> str:
    rows = [
        [
            _count(int(capacity)),
            *(f"{row[x]:.2f} GB" for x in ("full_gb", "saving_gb")),
            *(f"{row[x]:.2f} ms" for x in ("uniform_ms", "prioritised_ms")),
        ]
        for capacity, row in results.items()
    ]
    return table(["Capacity", "Memory", "While saving", "Uniform", "Prioritised"], rows)


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def interfaces(results: dict[str, Any]) -> str:
    rows = [
        [
            x["interface"],
            x["input"],
            _duration(x["seconds"]),
            f"{x['reference']}: {_duration(x['reference_seconds'])}",
            f"{statistics.median(x['ratios']):.2f}x",
        ]
        for x in results["cases"].values()
    ]
    return table(["Interface", "Input", "Time", "Reference", "Ratio"], rows)


def other_speeds() -> str:
    """One figure or two from each of the small benchmarks."""
    seeds = _load("throughput")["sweeps"]["seeds"]
    one, eight = (round(seeds[count]["steps_per_second"], -3) for count in "18")
    settings, start, halves = _load("settings"), _load("start_up"), _load("half-pools")
    seconds, scoring = settings["seconds"], _load("evaluation")["scoring"]
    rows = {
        "throughput --rows --sweeps seeds": f"Eight seeds of `ppo-cartpole` make {eight:,.0f} "
        f"steps/s together, and one alone {one:,.0f}",
        "settings": f"{len(settings['rates'])} learning rates on gymnax's CartPole take "
        f"{seconds['together']:.0f} s in one command, and {seconds['apart']:.0f} s in one each",
        "start_up": f"Pong takes its first step after {start['first_step_seconds']:.1f} s with "
        f"warm caches, and peaks at {start['peak_memory_gb']['late']:.2f} GB",
        "half_pools": f"Half-pools collect Pong {halves['compiled']['ratio']:.2f}x as fast, under "
        "a policy that sleeps as long as the emulators step",
        "evaluation": f"Scoring 100 games of Pong runs at {scoring['steps_per_second']:,.0f} "
        f"steps/s, {scoring['share']:.0%} of a bare loop's speed",
    }
    return table(["`python -m benchmarks.`", "Result"], [[f"`{x}`", y] for x, y in rows.items()])


def headlines(runs: Runs) -> str:
    timed, rows = _load("throughput")["rows"], []
    for label, (name, row) in HEADLINES.items():
        if name in SCORES:
            values, steps = _values(SCORES[name], runs), SCORES[name].steps
        else:
            experiment, env = name.split("/")
            values = [*_load("suite")[experiment]["today"][env]["scores"].values()]
            [steps] = (x.steps for x in TASKS[experiment]["tuning"] if x.env == env)
        mean, ratio = _figure(statistics.fmean(values)), f"{timed[row]['ratio']:.1f}x"
        rows.append([label, _count(steps), str(len(values)), mean, ratio])
    return table(["Agent and task", "Steps", "Seeds", "Mean score", "Speed"], rows)


def _load(name: str) -> dict[str, Any]:
    return json.loads((records.RESULTS / f"{name}.json").read_text())


def blocks() -> dict[str, str]:
    """All generated text, by the name that a page marks its place with."""
    runs = records.read("scores")
    return {
        **{name: score_list(scores, runs) for name, scores in LISTS.items()},
        **{name: score_grid(scores, runs) for name, scores in GRIDS.items()},
        **{f"suite-{x}": suite_table(x, results) for x, results in _load("suite").items()},
        "headlines": headlines(runs),
        "accelerator": accelerator_speeds(_load("accelerator")["results"]),
        "speed": speeds(_load("throughput"), PEERS),
        "offline-speed": speeds(_load("throughput-offline"), {"d3rlpy": "d3rlpy"}),
        "loading": loading(_load("loading")),
        "jax-speed": speeds(_load("throughput-jax"), {"rejax": "rejax"}),
        "python-speed": speeds(_load("throughput-python"), PEERS | {"rltools": "RLtools"}),
        "interfaces": interfaces(_load("interfaces")),
        "time-to-score": times_to_score(_load("time-to-score")),
        "other-speeds": other_speeds(),
        "workers": f"Two workers collect {_load('workers')['ratio']:.2f}x as fast as one process.",
        "replay": replay_sizes(_load("replay")),
    }


def filled(page: str) -> str:
    """A page's text, with each marked block as the results have it."""
    texts = blocks()
    return MARKED.sub(lambda found: f"{found[1]}{texts[found[2]]}\n{found[3]}", page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text("utf-8")), "utf-8")
        print(path.relative_to(ROOT))
