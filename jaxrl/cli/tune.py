"""jaxrl tune: searches an experiment's flags, and scores the best setting on fresh seeds."""

import json
import re
import shlex
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated

import tyro

from jaxrl.cli.running import Repeated
from jaxrl.cli.workers import WorkerFlags, parse_own
from jaxrl.compare.scales import fixed_scale
from jaxrl.envs import ids
from jaxrl.errors import RunError, require, require_extra, require_range
from jaxrl.process.console import as_score, counted, say
from jaxrl.runs.admission import describe_edits
from jaxrl.runs.code import edited_files
from jaxrl.runs.identity import Identity, differences
from jaxrl.runs.locks import sole_use
from jaxrl.sweeps.grid import make_methods, read_seeds
from jaxrl.sweeps.job_status import in_slurm_queue, read_job_status
from jaxrl.sweeps.jobs import Job, code_of_scores, idle_jobs
from jaxrl.sweeps.planning import describe, env_flags

POLL_SECONDS = 10  # while SLURM or another process has runs


@dataclass(frozen=True, kw_only=True)
class TuneFlags(WorkerFlags):
    """Search an experiment's flags, then score the best setting on fresh seeds. Flags after --
    go to every run. The same command again goes on where it stopped."""

    experiment: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="NAME")]
    """A built-in name such as ppo_control, a module, or a .py file."""
    search: Annotated[Repeated, tyro.conf.arg(metavar="FLAG VALUE...")] = ()
    """As in --search agent.learning-rate 1e-5..1e-2 log, or a list of choices."""
    budgets: Annotated[Repeated, tyro.conf.arg(metavar="STEPS...")] = ()
    """The steps for each --env, in their order. Without any, each has those of an ordinary run."""
    normalise: str = "min-max"
    """How the environments' scores are weighed: min-max, human, none or a CSV of env,low,high."""
    trials: int = 32
    """Settings to try. A larger number extends a search."""
    round: int = 16
    """Trials that train side by side, before the sampler sees their scores."""
    rungs: int = 3
    """Scores of a trial, at budgets that double. At each but the last, the worse half is pruned."""
    seeds: Annotated[Repeated, tyro.conf.arg(metavar="N...")] = ()
    """Those of each trial, as numbers and ranges. Without any, 1-2."""
    fresh_seeds: int = 5
    """How many further seeds score the best setting."""
    dir: str = "tuning"
    """For tune.json, the trials' runs and the best setting's."""
    json: bool = False
    """Print the result as one JSON object."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.search, "Name a flag to search: --search agent.learning-rate 1e-5..1e-2 log")
        require_range(self, "trials round fresh_seeds", 1, 10_000)
        require_range(self, "rungs", 1, 10)

    def budget_flags(self, shared: Sequence[str]) -> list[tuple[str, ...]]:
        """For each environment, the flags that --budgets adds to the `shared` ones."""
        if not (words := [*chain(*self.budgets)]):
            return [()] * len(self.envs)
        require(
            len(words) == len(self.envs),
            f"--budgets has {counted(len(words), 'number')} for "
            f"{counted(len(self.envs), 'environment')}. Give one for each --env.",
        )
        require(not _has_budget(shared), "Give --budgets, or one budget after --, but not both.")
        return [("--total-steps", word) for word in words]


def run(args: Sequence[str]) -> None:
    """Runs the search that `args` describe, and prints the best setting's score and command."""
    flags, shared = parse_own(TuneFlags, args, "tune")
    require_extra("tune", "optuna", "jaxrl tune")
    from jaxrl.tuning import choices, search, space, trials

    root, envs, budgets = Path(flags.dir).expanduser(), flags.envs, flags.budget_flags(shared)
    seeds = read_seeds([*chain(*flags.seeds)] if flags.seeds else ["1-2"])
    [base] = make_methods([flags.experiment], [], shared)
    kept = trials.kept_flags(root, base, envs[0])
    for preset in filter(kept.get, kept):
        say(f"{root} keeps the defaults with which it began: {' '.join([*preset, *kept[preset]])}")
    base = replace(base, flags=(*base.flags, *kept.pop((), ())))
    described, ladders = {}, dict[str, search.Ladder]()  # the latter by resolved name
    for env, own in zip(envs, budgets, strict=True):
        described[env] = describe(replace(base, flags=(*base.flags, *own)), env)
        config = described[env].config
        ladder = search.Ladder.up_to(config, env, own, flags.rungs)
        first = ladders.setdefault(ids.full_name(config.env, config.atari.ram), ladder)
        require(first.steps == ladder.steps, f"--budgets has two numbers for {env}. Name it once.")
    config = described[envs[0]].config
    ranges = space.read_space(flags.search, space.defaults_of(config))
    make_methods([flags.experiment], [(flag, "") for flag in ranges], shared)  # refuses a clash
    require(config.backend != "none", "A search needs scores. Name a simulator with --env.")
    require(
        not config.total_episodes, "A search needs a budget in steps. Give --total-steps after --."
    )
    require(
        "preset" not in ranges or flags.budgets or _has_budget(shared),
        "Presets have budgets of their own. Give all one --total-steps after --.",
    )
    scale = fixed_scale(flags.normalise, ladders)
    bounds = [scale.bounds[name] for name in ladders] if scale else []
    steps = [x.steps for x in ladders.values()]
    definition = {
        "the experiment": flags.experiment,
        trials.SHARED_FLAGS: shared,
        "--env": envs,
        "--search": {words[0].replace("_", "-"): words[1:] for words in flags.search},
        "--seeds": seeds,
        "--episodes": flags.episodes,
        "--normalise": bounds or None,
        "the steps at each rung": steps[0] if all(x == steps[0] for x in steps) else steps,
    }
    asked = trials.Search(definition, identities={k: x.identity for k, x in described.items()})
    watched = [] if flags.allow_edits else described.values()
    files = {path: digest for own in watched for path, digest in own.files.items()}

    def check(jobs: list[Job]) -> None:
        first = Identity({}, code=tuple(x for own in record.identities.values() for x in own.code))
        for run_dir, identity in code_of_scores(jobs):
            if edits := [x.name for x in differences(first, identity)]:
                what = f"{describe_edits(edits)}: {run_dir} has other code than its search"
                return trials.refuse_edits(what, flags.allow_edits)
        return None

    finish = partial(_finish, flags, root, files)
    tuner = search.Tuner(
        base, [*ladders.values()], root, flags.episodes, bounds, finish, check, kept
    )
    with sole_use(root, "--dir"):
        record = trials.open_search(root, asked, flags.allow_edits)
        tuner.search(record, ranges, seeds, flags.trials, flags.round)
        merits = choices.merits(record.trials, flags.rungs - 1, bounds)
        require(merits, f"No trial reached the full budget. See: jaxrl status {root}")
        number = max(merits, key=merits.__getitem__)
        best, fresh = record.trials[number], [max(seeds) + 1 + x for x in range(flags.fresh_seeds)]
        say(f"Trial {number} is the best. It now trains on fresh seeds.")
        scores = tuner.rerun(number, best, fresh)

    program, best_flags = ["python", *base.experiment.target], tuner.method("", best.values).flags
    commands = [
        shlex.join([*program, *env_flags(x.env), *best_flags, *x.flags]) for x in tuner.ladders
    ]
    if flags.json:
        result = {"trial": number, "values": best.values, "seeds": fresh, "scores": scores}
        print(json.dumps(result | {"commands": commands}))
        return
    for env, own in scores.items():
        mean, each = as_score(statistics.fmean(own)), ", ".join(map(as_score, own))
        print(f"{env}: {mean} on {counted(len(own), 'fresh seed')} ({each})")
    print(*commands, sep="\n")


def _has_budget(shared: Sequence[str]) -> bool:
    return any(re.match("--total.(steps|updates)", word) for word in shared)


def _finish(flags: TuneFlags, root: Path, files: dict[Path, str], jobs: list[Job]) -> None:
    """Returns once each job is done, or has failed twice: the first time may be an accident."""
    failures, jobs = Counter[Path](), [replace(job, files=files) for job in jobs]
    while left := [job for job in jobs if job.remaining() and failures[job.run_dir] < 2]:
        if not (idle := idle_jobs(left)):
            time.sleep(POLL_SECONDS)
            continue
        flags.start(idle, root)
        while flags.slurm and in_slurm_queue([job.run_dir for job in idle]):
            time.sleep(POLL_SECONDS)
        if (edited := edited_files(files)) and any(job.remaining() for job in idle):
            raise RunError(
                f"{describe_edits([str(x) for x in edited])}, so the search stops here. Undo the "
                "edit, and the same command goes on. If it changes no result, add --allow-edits."
            )
        failures.update(failed := [x.run_dir for x in idle if read_job_status(x.run_dir).failure])
        if not failed and all(job.remaining() for job in idle):
            raise RunError("The runs were cancelled. The same command goes on from here.")
