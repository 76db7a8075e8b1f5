"""`save` writes all of a run into a checkpoint, and `restore` brings all of it back.

A checkpoint has three layers. The agent's state and any replay come back at every resume. The
state dicts of the `Parts` make it exact. A JAX environment's state is among them; any other
simulator is led back to its state by the same seeds and the logged actions.
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from enum import IntEnum, auto
from typing import NamedTuple

import jax
import numpy as np

from jaxrl.core import PyTree
from jaxrl.envs.seeds import Stream, derive_key
from jaxrl.parallel.seed_axis import SeedAxis
from jaxrl.process.console import Display
from jaxrl.process.signals import StopRequest
from jaxrl.runs import action_log
from jaxrl.runs.action_log import Mark
from jaxrl.runs.admission import describe_edits
from jaxrl.runs.folder import Start, git_commit, package_versions
from jaxrl.runs.source_files import digest_of
from jaxrl.runs.trees import StateDict, flatten
from jaxrl.training.actors import ActorGroup, NotRestoredError
from jaxrl.training.metrics import EpisodeTally, Logger
from jaxrl.training.run import Run
from jaxrl.training.setup import Setup
from jaxrl.training.sources import Source, make_source
from jaxrl.training.update import TrainState

ESTIMATE_SECONDS = 3  # of replaying actions, after which the time that is left is judged


class Parts(NamedTuple):
    """All of a run that lives on the host. Each has `state_dict` and `load_state_dict`."""

    actors: ActorGroup
    source: Source
    episodes: EpisodeTally


class Obstacle(IntEnum):
    """Why a resume is not exact. They are numbers, so that hosts can agree on the highest."""

    NONE = 0
    NOT_KEPT = auto()
    OTHER_HOSTS = auto()
    DAMAGED = auto()
    TOO_SLOW = auto()
    DIVERGED = auto()
    CHANGED = auto()


_REASONS = {
    Obstacle.NOT_KEPT: "the checkpoint holds no state of its episodes, as when its actions pass "
    f"{action_log.MAX_BYTES / 1e9:g} GB",
    Obstacle.OTHER_HOSTS: "the run had another number of hosts",
    Obstacle.DAMAGED: "the log in actions/ is missing or damaged",
    Obstacle.TOO_SLOW: "replaying its actions would take longer than --exact-resume-seconds",
    Obstacle.DIVERGED: "the environment did not repeat itself when its actions were replayed",
    Obstacle.CHANGED: "the environment's state has other fields or shapes than the saved one",
}


def save(
    setup: Setup,
    runs: Sequence[Run],
    loggers: Sequence[Logger],
    state: TrainState,
    parts: Parts,
    hurry: bool,
) -> None:
    """Saves a checkpoint of each run. In a `hurry`, a stuck actor costs it its exactness."""
    at_rest = parts.actors.come_to_rest(hurry)
    # Fetched whole, since picking on the device takes a call for each array of each seed.
    local = jax.device_get(setup.mesh.local((state.agent, state.key)))
    for seed, (run, logger) in enumerate(zip(runs, loggers, strict=True)):
        agent, key = SeedAxis(len(runs)).pick(local, seed)
        state_dict = None
        if at_rest:
            trees = {name: x for part in parts for name, x in part.state_dict(seed).items()}
            state_dict = StateDict(flatten({"learning_key": key} | trees))
        replay = parts.source.saved_replay(state, seed)
        agent = agent._replace(policy=setup.as_stored(agent.policy))
        run.save(logger.take_checkpoint(), agent, replay, state_dict)
    for run in runs:  # only now, so that a kill leaves them a step in common
        run.prune()


def restore(
    setup: Setup, runs: Sequence[Run], stop: StopRequest, stack: ExitStack
) -> tuple[TrainState, Parts] | None:
    """Starts runs, or restores runs that stopped at the same step. None if a signal comes first.

    If the environments of one cannot be restored, all start new episodes.
    """
    step, axis = runs[0].record.step, SeedAxis(len(runs))
    agents = [run.load_state() for run in runs]
    source, replay = make_source(setup, runs)
    start = _start_of(setup, runs)
    for seed, (run, own) in enumerate(zip(runs, agents, strict=True)):
        run.begin(own, "device" if replay else "host", start)
        agents[seed] = own._replace(policy=setup.as_trained(run.config, own.policy))
    agent = setup.mesh.replicate(axis.stack(agents))
    episodes = EpisodeTally(
        setup.config.num_envs, setup.plan.restarts, len(runs), setup.spec.info_keys
    )
    keys = [jax.random.key_data(derive_key(x.config.seed, Stream.LEARNING, step)) for x in runs]

    actors, saved, obstacle = _restore_actors(setup, runs, agent.policy, stop, stack)
    if actors:
        source.load_state_dict(saved)
        episodes.load_state_dict(saved)
        keys = [jax.numpy.array(x["learning_key"]) for x in saved]
    elif obstacle:
        actors = ActorGroup(setup, runs, agent.policy, step, stack)
    else:
        return None
    for run in runs:
        _note_start(run, obstacle)
        if not setup.has_pure_env:
            run.open_action_log(Mark(step) if obstacle else run.record.actions)
    state = TrainState(agent, setup.mesh.replicate(axis.stack(keys)), replay)
    return state, Parts(actors, source, episodes)


def _start_of(setup: Setup, runs: Sequence[Run]) -> Start:
    step, members = runs[0].record.step, [(run.config.seed, run.config.agent) for run in runs]
    return Start(
        step=step,
        total_steps=setup.config.total_steps,
        device=str(setup.mesh),
        versions=package_versions(),
        git_commit=git_commit(),
        code=setup.code,
        together=len(runs),
        group=digest_of((step, members)) if len(runs) > 1 else None,
    )


def obstacle_for(setup: Setup, run: Run) -> Obstacle:
    """What is known to rule out an exact resume before it is tried."""
    needs_actions = not setup.has_pure_env
    if run.record.hosts != setup.hosts.count:
        return Obstacle.OTHER_HOSTS
    if not run.checkpoints.has_state_dict(run.record.step) or (
        needs_actions and not run.record.actions
    ):
        return Obstacle.NOT_KEPT
    if needs_actions and not run.actions_are_intact:
        return Obstacle.DAMAGED
    never_replays = needs_actions and not setup.config.exact_resume_seconds
    return Obstacle.TOO_SLOW if never_replays else Obstacle.NONE


def _restore_actors(
    setup: Setup, runs: Sequence[Run], policy: PyTree, stop: StopRequest, stack: ExitStack
) -> tuple[ActorGroup | None, list[StateDict], Obstacle]:
    """The actors as they were, with each run's state dict. Or none, by an obstacle or a signal."""
    record = runs[0].record
    [obstacle] = setup.hosts.highest(max(obstacle_for(setup, run) for run in runs))
    if obstacle:
        return None, [], Obstacle(obstacle)
    saved = [run.checkpoints.load_state_dict(record.step) for run in runs]
    with ExitStack() as attempt:
        origin = record.actions.origin if record.actions else record.step
        actors = ActorGroup(setup, runs, policy, origin, attempt)
        try:
            obstacle = _replay_action_logs(setup, runs, actors, stop) if record.actions else 0
            if not (obstacle or stop.signal):
                actors.load_state_dict(saved, record.step)
        except NotRestoredError:
            obstacle = Obstacle.DIVERGED if record.actions else Obstacle.CHANGED
        obstacle, signal = setup.hosts.highest(obstacle, stop.signal)
        stop.signal = stop.signal or signal
        if signal or obstacle:
            return None, [], Obstacle.NONE if signal else Obstacle(obstacle)
        stack.push(attempt.pop_all())
    return actors, saved, Obstacle.NONE


def _replay_action_logs(
    setup: Setup, runs: Sequence[Run], actors: ActorGroup, stop: StopRequest
) -> Obstacle:
    """Plays every logged action again, unless that turns out to take too long."""
    num_envs, limit = setup.config.num_envs, setup.config.exact_resume_seconds
    action, own = actors.examples()[0][1].action, setup.hosts.share(num_envs)
    rollout = np.dtype((action.dtype, (setup.plan.rollout_length, num_envs, *action.shape[1:])))
    marks = [run.record.actions for run in runs if run.record.actions]
    logs = [
        action_log.read_rollouts(run.folder, mark, rollout)
        for run, mark in zip(runs, marks, strict=True)
    ]
    total, steps = marks[0].size // rollout.itemsize, setup.rollout_steps
    with closing(Display("steps replayed", 0, total * steps, setup.hosts.is_chief)) as display:
        for done, seeds in enumerate(zip(*logs, strict=True)):
            actors.replay_actions(np.concatenate([x[:, own] for x in seeds], 1))
            display.update((done + 1) * steps, None, (done + 1) * steps)
            if done == 0:  # which compiled
                began = time.monotonic()
                continue
            seconds = time.monotonic() - began
            if stop.signal:
                break
            if seconds > min(ESTIMATE_SECONDS, limit) and seconds * (total - done) / done > limit:
                return Obstacle.TOO_SLOW
    return Obstacle.NONE


def _note_start(run: Run, obstacle: Obstacle) -> None:
    step, actions = run.record.step, run.record.actions
    edited = f"Warning: {describe_edits(run.edits)} since this run last trained. " * bool(run.edits)
    if edited and not obstacle:
        run.note("resumed after an edit", f"{edited}Resuming from step {step:,} with the new code.")
    elif not obstacle:
        how = f": the replay of {step - actions.origin:,} steps is verified" if actions else ""
        run.note("resumed exactly", f"Resuming from step {step:,} exactly{how}.{run.caveats}")
    elif step:
        fresh = f"{edited}Resuming from step {step:,}, with fresh episodes on new seeds"
        run.note("resumed afresh", f"{fresh}: {_REASONS[obstacle]}.")
    else:
        run.note("started")
