"""The runs that train in one program, one for each seed, and all their counts."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from jaxrl.config import ReplayPlace
from jaxrl.parallel.seed_axis import SeedAxis
from jaxrl.runs.checkpoints import Record
from jaxrl.training.logger import Logger
from jaxrl.training.metrics import EpisodeTally, Result, crossed, is_finished
from jaxrl.training.run import Run
from jaxrl.training.setup import Setup

RECENT_EPISODES = 100
SLOW_SECONDS = 20  # a signal may not get to wait for such a rollout and update, so each is saved


@dataclass
class Member:
    """One run of a group, as it stands now. `run.record` is where its latest checkpoint stands."""

    run: Run
    record: Record
    evaluation: float | None  # the latest periodic score, of whichever step
    metrics: dict[str, float] = field(default_factory=dict)  # of the latest update
    logger: Logger = field(init=False)

    def add_evaluation(self, scores: dict[str, float]) -> None:
        """Notes a periodic evaluation. A checkpoint is then due, as this policy may be the best."""
        self.evaluation = scores["mean_return"]
        self.record = replace(self.record, evaluation=self.evaluation)
        self.logger.write_evaluation(self.record.step, scores)


class Group:
    """Runs at one step that share their pools, their updates and their schedule."""

    def __init__(self, setup: Setup, runs: Sequence[Run], replay_on: ReplayPlace) -> None:
        """The runs must agree in their step, their schedule and whether they started trained."""
        self.setup, self.runs, self.replay_on = setup, runs, replay_on
        self.members = [Member(run, run.record, run.record.evaluation) for run in runs]
        self.seeds, self.axis = [run.config.seed for run in runs], SeedAxis(len(runs))
        self.config, self.started_trained = runs[0].config, runs[0].started_trained
        self.first_step, self.horizon = self.step, self.config.schedule_horizon
        self.episodes = EpisodeTally(
            setup.spec.num_envs,
            setup.plan.restarts,
            len(runs),
            setup.spec.info_keys,
            setup.spec.agents,
        )
        self._interval = self.config.checkpoint_every or max(self.config.last_step // 10, 1)
        self._clock, self._is_slow = 0.0, False  # up to which time their seconds are counted

    @property
    def record(self) -> Record:
        """The counts that measure the budget. Several runs have it in steps, which they share."""
        return self.members[0].record

    @property
    def step(self) -> int:
        """The steps that each run has taken."""
        return self.record.step

    @property
    def is_finished(self) -> bool:
        """Whether the budget is used up."""
        return is_finished(self.config, self.record)

    @property
    def score(self) -> float | None:
        """The mean of the runs' latest periodic evaluations, or else of their recent episodes."""
        scores = [x.record.score if x.evaluation is None else x.evaluation for x in self.members]
        known = [x for x in scores if x is not None]
        return sum(known) / len(known) if known else None

    def begin(self, stack: ExitStack) -> None:
        """Opens the logs, which close with `stack`, and starts the clock."""
        actions = self.setup.interface.actions
        for member, run in zip(self.members, self.runs, strict=True):
            member.logger = Logger(run.log_folder, run.config, actions, run.record, stack)
        self._clock = time.monotonic()

    def add(self, results: Sequence[Sequence[Result]]) -> None:
        """Counts and logs each run's results of one or more iterations."""
        if not results[0]:
            return
        is_first = self.step == self.first_step
        for seed, (member, own) in enumerate(zip(self.members, results, strict=True)):
            if is_first:
                member.run.settle()
                member.logger.follow_to(member.run.home)
            origin = self._clock - member.record.seconds
            for result in own:
                record = member.record
                episodes = self.episodes.add(result.info, record.step, seed)
                recent = *record.recent_returns, *episodes.score[-RECENT_EPISODES:].tolist()
                member.record = Record(
                    step=record.step + result.steps,
                    episodes=record.episodes + len(episodes.score),
                    seconds=result.ended - origin,
                    recent_returns=recent[-RECENT_EPISODES:],
                )
                member.metrics = result.metrics[-1] if result.metrics else member.metrics
                if result.info:
                    member.run.log_actions(result.info.action)
                member.logger.add(member.record, result, episodes)
        ended = results[-1][-1].ended
        self._is_slow = not is_first and ended - self._clock > SLOW_SECONDS  # the first compiles
        self._clock = ended

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Leaves the time within it out of the training time."""
        began = time.monotonic()
        try:
            yield
        finally:
            self._clock += time.monotonic() - began

    def checkpoint_is_due(self) -> bool:
        """Whether a new score, or the steps or seconds since the last checkpoint, call for one."""

        def is_due(saved: Record, now: Record) -> bool:
            is_old = self._is_slow or now.seconds - saved.seconds >= self.config.checkpoint_seconds
            is_new = (now.step, now.evaluation) != (saved.step, saved.evaluation)
            return (
                (is_new and now.evaluation is not None)
                or crossed(saved.step, now.step, self._interval)
                or (is_old and now.step > saved.step)
            )

        return any(is_due(x.run.record, x.record) for x in self.members)

    def rollouts_to_next_stop(self) -> int:
        """How many rollouts can pass before a checkpoint, a score, a video or the end is due."""
        config, step = self.config, self.step
        intervals = filter(None, (self._interval, config.evaluate_every, config.video_every))
        steps = min(config.last_step - step, *(x - step % x for x in intervals))
        return max(-(-steps // self.setup.rollout_steps), 1)  # episodes run past total-steps
