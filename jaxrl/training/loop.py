"""The one training loop."""

import errno
import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core import Agent, PyTree, State
from jaxrl.envs import ids
from jaxrl.errors import RunError, require
from jaxrl.hosts import joined
from jaxrl.runs.folder import CONFIG_FILE
from jaxrl.runs.trees import Bookmark, flatten
from jaxrl.training import stored
from jaxrl.training.command import Command
from jaxrl.training.config import Config, config_type
from jaxrl.training.devices import arithmetic, use_compilation_cache
from jaxrl.training.diagnosis import Profile, debugging
from jaxrl.training.display import Display, say
from jaxrl.training.hooks import Callback, Progress
from jaxrl.training.job import Job
from jaxrl.training.journal import Journal, is_finished, spent
from jaxrl.training.layout import choose_devices
from jaxrl.training.resume import Footing, obstacle_for, take_up
from jaxrl.training.run import Run, TrainingResult, folder_for, has_progress
from jaxrl.training.seed_axis import SeedAxis
from jaxrl.training.signals import StopRequest, stop_requests
from jaxrl.training.sources import Source, make_source
from jaxrl.training.updater import NotFiniteError


def train(
    config: Config[Any],
    seeds: Sequence[int],
    make_callbacks: Callable[[Config[Any], Agent], Sequence[Callback]],
    *,
    command: Command | None = None,
) -> list[TrainingResult]:
    require(len(set(seeds)) == len(seeds) > 0, f"Give each seed once, not {list(seeds)}.")
    config = stored.checked(config, config_type(type(config.agent)))
    config.wandb.check()
    with ExitStack() as stack:
        hosts = stack.enter_context(joined(config.hosts))
        device, learners = choose_devices(config, len(seeds), hosts)
        command = command and _as_it_began(command, seeds)
        config = ids.resolve(command.config if command else config)
        configs = [_for_seed(config, seed, len(seeds) > 1) for seed in seeds]
        use_compilation_cache()
        stack.enter_context(arithmetic(device, config.cpu_kernel, hosts))
        # Whatever can be refused is refused before a folder is touched.
        with jax.default_device(device):
            job = Job(config, len(seeds), device, hosts, learners)
        stack.enter_context(jax.default_device(job.layout.home))
        callbacks = {
            x.seed: make_callbacks(x, job.agent) if hosts.is_chief else [] for x in configs
        }
        runs = [Run(job, config, command.record if command else None, stack) for config in configs]
        stop = stack.enter_context(stop_requests())
        if config.debug:
            stack.enter_context(debugging())
        for group in _in_step(job, runs):
            if not stop.signal:
                _train_together(job, group, callbacks, stop)
        return [run.result(stop.signal) for run in runs]


def _as_it_began(command: Command, seeds: Sequence[int]) -> Command:
    """The command, on the defaults of the first of its runs that has begun."""
    config = ids.resolve(command.config)
    folders = (folder_for(_for_seed(config, seed, len(seeds) > 1)) for seed in seeds)
    if not (begun := next(filter(has_progress, folders), None)):
        return command
    earlier = command.as_it_began(begun)
    if kept := stored.learning_changes(ids.resolve(earlier.config), config):
        say(f"{begun} keeps the values with which it began:{''.join(kept.values())}")
    return earlier


def _for_seed(config: Config[Any], seed: int, one_of_many: bool) -> Config[Any]:
    if config.run_dir:
        folder = Path(config.run_dir).expanduser()
        own = folder / f"seed{seed}"
        require(
            not (one_of_many and (folder / CONFIG_FILE).exists()),
            f"{folder} is one run's folder. Give a --run-dir that holds each seed's.",
        )
        require(
            one_of_many or (folder / CONFIG_FILE).exists() or not (own / CONFIG_FILE).exists(),
            f"{folder} holds the folders of several seeds. For one alone, use --run-dir {own}.",
        )
        config = replace(config, run_dir=str(own)) if one_of_many else config
    return stored.checked(replace(config, seed=seed), config_type(type(config.agent)))


def _in_step(job: Job, runs: Sequence[Run]) -> list[list[Run]]:
    """The unfinished runs, in groups that can share a pool and its updates."""
    groups: dict[object, list[Run]] = {}
    for run in runs:
        record = run.record
        if run.is_finished:
            run.say(
                f"{run.folder} is complete at step {record.step:,}. A larger budget extends it."
            )
        else:
            origin = record.actions and record.actions.origin
            afresh = len(runs) > 1 and bool(obstacle_for(job, run))
            place = record.step, origin, afresh, run.config.schedule_steps
            groups.setdefault(place, []).append(run)
    return list(groups.values())


def _train_together(
    job: Job, runs: Sequence[Run], callbacks: dict[int, Sequence[Callback]], stop: StopRequest
) -> None:
    states = [run.load_state() for run in runs]
    source = make_source(job, runs)
    _announce(job, runs[0])
    try:
        for run, state in zip(runs, states, strict=True):
            run.begin(state)
        state = job.layout.replicate(SeedAxis(len(runs)).stack(states))
        del states
        with ExitStack() as stack:
            if footing := take_up(job, runs, state.policy, stop, stack):
                Loop(job, runs, source, footing, state, stack).run(callbacks, stop)
    except Exception as error:
        for run in runs:
            run.note_failure(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(
                f"The disk is full ({error}). Make room, and the run resumes."
            ) from error
        raise
    if source.totals.get("updates") == 0:
        runs[0].say(
            "Warning: nothing is learned yet. Train for longer than --agent.replay.warm-up-steps."
        )
    for run in runs:
        step = run.record.step
        if run.is_finished:
            trust = " --trust" if stored.needs_trust(run.folder) else ""
            run.note("done")
            command = f"jaxrl evaluate {shlex.quote(str(run.folder))}{trust}"
            run.say(f"Done at step {step:,}. Score it with: {command}")
        else:
            run.note(
                "stopped",
                f"Stopped and saved at step {step:,}. The same command goes on from there.",
            )


class Loop:
    """Collect, learn, log, save: for runs that stand at one step."""

    def __init__(
        self,
        job: Job,
        runs: Sequence[Run],
        source: Source,
        footing: Footing,
        state: State,
        stack: ExitStack,
    ) -> None:
        self._job, self._runs, self._source, self._state = job, runs, source, state
        self._crew, self._axis = footing.crew, SeedAxis(len(runs))
        self._latest: list[dict[str, float]] = [{} for _ in runs]
        first, actions = runs[0], self._crew.actors[0].pool.actions
        for line in self._crew.describe():
            first.say(line)
        self._journals = [
            Journal(
                run.folder if job.hosts.is_chief else None,
                run.config,
                job.plan,
                actions,
                run.record,
                stack,
            )
            for run in runs
        ]
        self._action_logs = [
            run.open_action_log(mark, stack) for run, mark in zip(runs, footing.marks, strict=True)
        ]
        if footing.bookmarks:
            source.go_to(footing.bookmarks)
            for journal, bookmark in zip(self._journals, footing.bookmarks, strict=True):
                journal.games.open = bookmark.read("games", journal.games.open)
        self._display = stack.enter_context(
            closing(Display(*spent(first.config, first.record), shown=job.hosts.is_chief))
        )
        self._profile = stack.enter_context(closing(Profile(first.folder / "profile")))

    def run(self, callbacks: dict[int, Sequence[Callback]], stop: StopRequest) -> None:
        config, first = self._runs[0].config, self._journals[0]
        while True:
            try:
                asked = [self._call_back(i, callbacks, stop) for i in range(len(self._runs))]
            except Exception:  # the training itself is sound
                if self._job.hosts.count == 1:
                    self._save(hurry=True)
                raise
            due = [journal.checkpoint_is_due() for journal in self._journals]
            signal, ending, saving = self._job.hosts.highest(
                stop.signal, any(asked) or is_finished(config, first.record), any(due)
            )
            if signal or ending:
                stop.signal = stop.signal or signal
                for journal in self._journals:
                    journal.log()
                self._save(hurry=bool(signal))
                return
            if saving:
                self._save(hurry=False)
            self._iterate(first.record.step)
            if config.profile and self._job.hosts.is_chief:
                self._profile.after_update()

    def _iterate(self, step: int) -> None:
        config, axis = self._runs[0].config, self._axis
        began = time.monotonic()
        with jax.profiler.TraceAnnotation("collect"):
            rollout, report = self._crew.collect(self._state.policy)
        waited = time.monotonic() - began
        progress = min(step / (config.schedule_steps or 1), 1.0)
        try:
            with jax.profiler.TraceAnnotation("learn"):
                self._state, metrics = self._source.learn(self._state, rollout, report, progress)
        except NotFiniteError as cause:
            run = self._runs[cause.seed_index]
            raise RunError(
                f"NaN or infinity in {cause}, between steps {step:,} and "
                f"{step + self._job.rollout_steps:,}. The last good checkpoint, at step "
                f"{run.record.step:,}, is kept in {run.folder}. --debug finds the operation."
            ) from None
        if self._job.hosts.count > 1:
            report = jax.tree.map(lambda *x: np.concatenate(x, 1), *self._job.hosts.gather(report))
        reports = axis.split(report, 1)
        for index, journal in enumerate(self._journals):
            own, updates = axis.pick(reports, index), [update[index] for update in metrics]
            if action_log := self._action_logs[index]:
                action_log.add(own.action)
            journal.add(own, updates, self._source.totals, waited)
            self._latest[index] = updates[-1] if updates else {}
        first, scores = self._journals[0], [x.score for x in self._journals if x.score is not None]
        mean = sum(scores) / len(scores) if scores else None
        self._display.update(spent(config, first.record)[1], mean, first.speed)

    def _call_back(
        self, index: int, callbacks: dict[int, Sequence[Callback]], stop: StopRequest
    ) -> bool:
        """Whether any of the run's callbacks stops it. Each sees what those before it found."""
        run, journal, asked = self._runs[index], self._journals[index], False
        policy = partial(self._own, self._state.policy, index)
        for callback in callbacks[run.config.seed]:
            record = journal.record
            counts = record.step, record.episodes, record.score, self._latest[index]
            progress = Progress(run.folder, *counts, record.evaluation, journal, stop, policy)
            asked |= bool(callback(progress))
        return asked

    def _save(self, hurry: bool) -> None:
        places = self._crew.bookmarks(hurry)
        for index, (run, journal) in enumerate(zip(self._runs, self._journals, strict=True)):
            bookmark = None
            if places:
                trees = places[index] | self._source.bookmark(index) | {"games": journal.games.open}
                bookmark = Bookmark(flatten(trees))
            state, replay = self._own(self._state, index), self._source.replay_state(index)
            run.save(journal.take_checkpoint(), state, replay, bookmark)

    def _own(self, tree: PyTree, index: int) -> PyTree:
        return self._axis.pick(self._job.layout.local(tree), index)


def _announce(job: Job, run: Run) -> None:
    config = run.config
    run.say(f"Device: {job.layout}")
    run.say(f"Environment: {config.num_envs} x {ids.describe(config)}")
    if config.total_episodes or config.total_steps > (config.schedule_steps or 0):
        run.say(
            f"Schedules end at step {config.schedule_steps:,} and then hold their last value. "
            "A learning rate that falls to 0 learns nothing after that."
        )
