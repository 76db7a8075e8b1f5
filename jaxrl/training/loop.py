"""The one training loop: save, call back or stop, iterate, log."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

from jaxrl.core import PyTree
from jaxrl.errors import RunError
from jaxrl.parallel.seed_axis import SeedAxis
from jaxrl.process.console import Display
from jaxrl.process.signals import StopRequest
from jaxrl.training.callbacks import Callback, Profile, call_back
from jaxrl.training.checks import NotFiniteError, warn_of_rounding
from jaxrl.training.iteration import make_iterations
from jaxrl.training.metrics import Logger, is_finished, spent
from jaxrl.training.resume import Parts, save
from jaxrl.training.run import Run
from jaxrl.training.setup import Setup
from jaxrl.training.update import TrainState


def loop(
    setup: Setup,
    runs: Sequence[Run],
    state: TrainState,
    parts: Parts,
    periodic: Callback,
    callbacks: Sequence[Callback],
    stop: StopRequest,
    stack: ExitStack,
) -> None:
    """Trains runs that are at the same step, one for each seed, until they end or are stopped."""
    config, hosts, axis = runs[0].config, setup.hosts, SeedAxis(len(runs))
    horizon, first_step = config.schedule_steps or 1, runs[0].record.step
    iterations = make_iterations(setup, parts.actors, parts.source, axis, horizon)
    for line in f"Rollout: {iterations.describe()}", *parts.actors.remarks():
        runs[0].say(line)
    actions = parts.actors.actors[0].pool.actions
    loggers = [Logger(run.log_folder, run.config, actions, run.record, stack) for run in runs]
    display = stack.enter_context(closing(Display(*spent(config, runs[0].record), hosts.is_chief)))
    profiles = config.profile and hosts.is_chief
    profile = stack.enter_context(closing(Profile(runs[0].folder if profiles else None)))

    def policy_of(seed: int) -> PyTree:
        return setup.as_stored(axis.pick(setup.mesh.local(state.agent.policy), seed))

    def call(callbacks: Sequence[Callback]) -> bool:
        try:
            asked = [
                call_back(callbacks, run.folder, logger, stop, partial(policy_of, seed))
                for seed, (run, logger) in enumerate(zip(runs, loggers, strict=True))
            ]
        except Exception:  # the training itself is sound
            if hosts.count == 1:
                save(setup, runs, loggers, state, parts, hurry=True)
            raise
        return any(asked)

    def save_if_due(asked_to_stop: bool) -> bool:
        """Returns whether the runs end. Hosts decide together, or they would wait forever."""
        signal, ending, saving = hosts.highest(
            stop.signal,
            asked_to_stop or is_finished(config, loggers[0].record),
            any(logger.checkpoint_is_due() for logger in loggers),
        )
        stop.signal = stop.signal or signal
        for logger in loggers if signal or ending else ():
            logger.log()
        if signal or ending or saving:
            save(setup, runs, loggers, state, parts, hurry=bool(signal))
        return bool(signal or ending)

    while True:
        call([periodic] if hosts.is_chief else [])
        ends = save_if_due(False)
        if setup.has_callbacks:  # after the save, so that they can load this step's checkpoint
            asked = call(callbacks if hosts.is_chief else [])
            ends = ends or save_if_due(asked)
        if ends:
            return

        step = loggers[0].record.step
        try:
            state, results = iterations.run(
                state, step, loggers[0].rollouts_to_next_stop(setup.rollout_steps)
            )
        except NotFiniteError as cause:
            run, step = runs[cause.seed], step + cause.iteration * setup.rollout_steps
            raise RunError(
                f"NaN or infinity in {cause}, between steps {step:,} and "
                f"{step + setup.rollout_steps:,}. The last good checkpoint, at step "
                f"{run.record.step:,}, is kept in {run.folder}. --debug finds the operation."
            ) from None

        for seed, (run, logger) in enumerate(zip(runs, loggers, strict=True)):
            if step == first_step:
                run.settle()
                logger.follow_to(run.home)
            for result in results[seed]:
                run.log_actions(result.info.action)
                logger.add(result, parts.episodes.add(result.info, logger.record.step, seed))
        if step == first_step and hosts.is_chief:
            warn_of_rounding(parts.actors.latest_observations())
        scores = [logger.score for logger in loggers if logger.score is not None]
        mean = sum(scores) / len(scores) if scores else None
        display.update(spent(config, loggers[0].record)[1], mean, loggers[0].record.step)
        if any(result.metrics for result in results[0]):  # not while replay only fills
            profile.after_update()
