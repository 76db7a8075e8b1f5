"""The one training loop."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from jaxrl.core import Agent, State
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec
from jaxrl.envs.seeds import Stream, derive_key
from jaxrl.errors import RunError
from jaxrl.runs.checkpoints import Checkpoints, Record
from jaxrl.runs.folder import claim, read_manifest
from jaxrl.runs.logs import has_rows
from jaxrl.training import stored
from jaxrl.training.actor import Actor
from jaxrl.training.config import Config, config_type
from jaxrl.training.crew import Crew, require_crew_suits
from jaxrl.training.devices import describe_device, find_device, use_compilation_cache
from jaxrl.training.display import say
from jaxrl.training.hooks import Callback, Progress
from jaxrl.training.journal import Journal, is_finished
from jaxrl.training.memory import require_rollout_fits
from jaxrl.training.recorded import Recordings
from jaxrl.training.signals import stop_requests
from jaxrl.training.sources import Source, make_ring, make_source
from jaxrl.training.updater import NotFiniteError
from jaxrl.training.warm_start import initial_policy


@dataclass(frozen=True)
class TrainingResult:
    run_dir: str
    steps: int
    episodes: int
    mean_return: (
        float | None
    )  # of a periodic evaluation at this step, or else of the last 100 games
    stopped_by: int | None  # the signal that ended the run before its budget


def train(
    config: Config[Any], make_callbacks: Callable[[Config[Any], Agent], Sequence[Callback]]
) -> TrainingResult:
    config = stored.checked(config, config_type(type(config.agent)))
    config.wandb.check()
    device = find_device(config.device, config.xla_threads)
    config = ids.resolve(config)
    default_dir = Path("runs", config.experiment, ids.folder_name(config), f"seed{config.seed}")
    run_dir = Path(config.run_dir or default_dir).expanduser()
    use_compilation_cache()
    with jax.default_device(device), ExitStack() as stack:
        # Whatever can be refused is refused before the folder is touched.
        spec = find_spec(config, config.num_envs)
        agent = config.agent.build(spec)
        require_crew_suits(config, agent.plan, spec)
        require_rollout_fits(spec, agent.plan, config.lag)
        init = jax.jit(agent.init)
        init_key = derive_key(config.seed, Stream.PARAMETERS)
        template = init.eval_shape(init_key)
        ring = make_ring(config, agent, template.policy, spec)
        inputs, recordings, given_policy = {}, None, None
        if agent.plan.cloning or config.demonstrations:
            recordings = Recordings(config, agent, template.policy, spec)
            inputs["demonstrations"] = recordings.fingerprint
        if config.init_from:
            given_policy, inputs["init-from"] = initial_policy(
                config, agent.plan, spec, template.policy
            )
        callbacks = make_callbacks(config, agent)

        stack.enter_context(claim(run_dir))
        checkpoints = Checkpoints(run_dir)
        # A start that failed before it logged anything has nothing to lose.
        resuming = any(checkpoints.steps()) or has_rows(run_dir)
        if resuming:
            config = stored.continued(run_dir, config, spec, inputs)
            inputs = read_manifest(run_dir).inputs
            record = checkpoints.record(checkpoints.choose("latest"))
            if is_finished(config, record):
                say(f"{run_dir} is complete at step {record.step:,}. A larger budget extends it.")
                return _result(run_dir, record, None)
            state = checkpoints.load_state(record.step, template)
        else:
            config = replace(config, schedule_steps=config.schedule_steps or config.total_steps)
            record, state = Record(), init(init_key)
            state = state._replace(policy=given_policy or state.policy)
        source = make_source(config, agent, ring, recordings, checkpoints, record.step)
        _announce(config, describe_device(device), run_dir, record)
        signals = stack.enter_context(stop_requests())
        stored.write_config(run_dir, config, spec, describe_device(device), inputs)
        if not resuming:
            checkpoints.save(record, state, config.keep_checkpoints)

        record = _learn(config, agent, source, state, checkpoints, record, signals, callbacks)

    if source.totals.get("updates") == 0:
        say("Warning: nothing is learned yet. Train for longer than --agent.replay.warm-up-steps.")
    if is_finished(config, record):
        say(f"Done at step {record.step:,}. Score it with: jaxrl evaluate {run_dir}")
        return _result(run_dir, record, None)
    say(f"Stopped and saved at step {record.step:,}. The same command goes on from there.")
    return _result(run_dir, record, signals[0] if signals else None)


def _learn(
    config: Config[Any],
    agent: Agent,
    source: Source,
    state: State,
    checkpoints: Checkpoints,
    record: Record,
    signals: list[int],
    callbacks: Sequence[Callback],
) -> Record:
    run_dir = checkpoints.run_dir
    with ExitStack() as stack:
        crew = Crew(config, agent, state.policy, record.step, stack)
        _describe_crew(config, crew.actors[0])
        journal = Journal(run_dir, config, agent.plan, crew.actors[0].pool.actions, record, stack)
        metrics: list[dict[str, float]] = []

        def save() -> None:
            if journal.record.step == record.step:  # only its evaluation is new
                checkpoints.rewrite(journal.record)
            else:
                replay = source.replay_state()
                checkpoints.save(journal.record, state, config.keep_checkpoints, replay)

        while True:
            try:
                stop = _call_back(callbacks, run_dir, journal, metrics, state)
            except Exception:  # the training itself is sound
                save()
                raise
            ending = stop or bool(signals) or is_finished(config, journal.record)
            if ending:
                journal.log()
            if journal.take_due_checkpoint() or ending:
                save()
            if ending:
                return journal.record

            step = journal.record.step
            rollout, report = crew.collect(state.policy)
            progress = min(step / (config.schedule_steps or 1), 1.0)
            try:
                state, metrics = source.learn(state, rollout, report, progress)
            except NotFiniteError as cause:
                raise RunError(
                    f"NaN or infinity in {cause}, between steps {step:,} and "
                    f"{step + report.score.size:,}. The last good checkpoint, at step "
                    f"{checkpoints.choose('latest'):,}, is kept in {run_dir}."
                ) from None
            journal.add(report, metrics, source.totals)


def _call_back(
    callbacks: Sequence[Callback],
    run_dir: Path,
    journal: Journal,
    metrics: list[dict[str, float]],
    state: State,
) -> bool:
    """Whether any of them stops the run. Each sees what those before it found."""
    stop = False
    for callback in callbacks:
        record, latest = journal.record, metrics[-1] if metrics else {}
        counts = record.step, record.episodes, record.score
        stop |= bool(
            callback(Progress(run_dir, *counts, latest, record.evaluation, state.policy, journal))
        )
    return stop


def _announce(config: Config[Any], device: str, run_dir: Path, record: Record) -> None:
    say(f"Device: {device}")
    say(f"Environment: {config.num_envs} x {ids.describe(config)}")
    say(f"Run folder: {run_dir}")
    if record.step:
        say(f"Resuming from step {record.step:,}, with fresh episodes on new seeds.")
    if config.total_episodes or config.total_steps > (config.schedule_steps or 0):
        say(
            f"Schedules end at step {config.schedule_steps:,} and then hold their last value. "
            "A learning rate that falls to 0 learns nothing after that."
        )


def _describe_crew(config: Config[Any], actor: Actor) -> None:
    way = "one compiled call" if actor.compiled else "stepped from Python"
    threads = config.actors > 1 or config.lag
    say(f"Rollout: {way}" + (f"; actors {config.actors}, lag {config.lag}" if threads else ""))
    if not actor.pool.actions.bounded:
        say(
            "Warning: an action has no bounds, so it is not scaled, and most agents reach only "
            "-1 to 1. Set bounds with --transform.action-low and --transform.action-high."
        )


def _result(run_dir: Path, record: Record, signal: int | None) -> TrainingResult:
    score = record.score if record.evaluation is None else record.evaluation
    return TrainingResult(str(run_dir), record.step, record.episodes, score, signal)
