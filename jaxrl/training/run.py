"""One seed's run folder, from the moment it is claimed."""

from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxrl.core import State
from jaxrl.envs import ids
from jaxrl.errors import require
from jaxrl.ops import switch
from jaxrl.runs.action_log import ActionLog, Mark, is_intact
from jaxrl.runs.checkpoints import Checkpoints, Record
from jaxrl.runs.events import Event, EventKind, add_event
from jaxrl.runs.folder import Defaults, Manifest, claim, package_versions, read_manifest
from jaxrl.runs.logs import has_rows
from jaxrl.runs.replay_files import ReplayState
from jaxrl.runs.trees import Bookmark
from jaxrl.training import stored
from jaxrl.training.config import Config
from jaxrl.training.display import say
from jaxrl.training.job import Job
from jaxrl.training.journal import is_finished


@dataclass(frozen=True)
class TrainingResult:
    run_dir: str
    steps: int
    episodes: int
    mean_return: float | None  # of a periodic evaluation at this step, else of the last 100 games
    stopped_by: int | None  # the signal that ended the run before its budget


def folder_for(config: Config[Any]) -> Path:
    default = Path("runs", config.experiment, ids.folder_name(config), f"seed{config.seed}")
    return Path(config.run_dir or default).expanduser()


def has_progress(folder: Path) -> bool:
    """Whether there is a run to resume. A start that failed before it logged anything is none."""
    return any(Checkpoints(folder).steps()) or has_rows(folder)


def _rounding_warning(last_start: Manifest, device: str) -> str:
    def machine(device: str, cpu_kernel: bool) -> dict[str, str]:
        return {"the device": device, "the CPU kernel": "on" if cpu_kernel else "off"}

    before = last_start.versions | machine(last_start.device, last_start.cpu_kernel)
    changes = [
        f"{name} was {before[name]} and is {now}"
        for name, now in (package_versions() | machine(device, switch.uses_kernel())).items()
        if before.get(name, now) != now
    ]
    return f" From here the rounding may differ: {'; '.join(changes)}." if changes else ""


class Run:
    """Every host reads the folder. Beside their parts of a checkpoint, only the chief writes."""

    def __init__(
        self, job: Job, config: Config[Any], defaults: Defaults | None, stack: ExitStack
    ) -> None:
        self._defaults = defaults
        self._job, self._inputs, hosts = job, job.inputs, job.hosts
        self._actions: ActionLog | None = None
        self.folder = folder_for(config)
        self.checkpoints = Checkpoints(self.folder, hosts)
        self.record = Record()  # of the latest checkpoint
        self.rounding_warning = ""
        if hosts.is_chief:
            stack.enter_context(claim(self.folder))
        hosts.wait()
        require(
            self.folder.is_dir(),
            f"Host {hosts.rank} cannot see {self.folder}. Choose a --run-dir that all hosts share.",
        )
        self._resuming = has_progress(self.folder)
        if self._resuming:
            self.config = stored.continued(self.folder, config, job.spec, job.inputs)
            manifest = read_manifest(self.folder)
            self._inputs, self._defaults = manifest.inputs, manifest.defaults
            self.rounding_warning = _rounding_warning(manifest, str(job.layout))
        else:
            self.config = replace(
                config, schedule_steps=config.schedule_steps or config.total_steps
            )
        hosts.require_agreement(
            (self._resuming, stored.shared_flags(self.config)),
            "The hosts' flags or run folders differ. Give each the same command, on one shared "
            "--run-dir.",
        )
        if self._resuming:
            [step] = hosts.highest(self._step_to_resume() if hosts.is_chief else 0)
            self.record = self.checkpoints.record(step)

    @property
    def is_finished(self) -> bool:
        unscored = self.config.evaluate_every and self.record.evaluation is None  # by a signal
        return is_finished(self.config, self.record) and not unscored

    @cached_property
    def actions_are_intact(self) -> bool:
        return self.record.actions is not None and is_intact(self.folder, self.record.actions)

    def load_state(self) -> State:
        if self._resuming:
            return self.checkpoints.load_state(self.record.step, self._job.template)
        return self._job.initial_state(self.config.seed)

    def begin(self, state: State) -> None:
        job = self._job
        self.say(f"Run folder: {self.folder}")
        if job.hosts.is_chief:
            stored.write_config(
                self.folder, self.config, job.spec, str(job.layout), self._inputs, self._defaults
            )
        if not self._resuming:
            self.checkpoints.save(self.record, state, self.config.keep_checkpoints)

    def open_action_log(self, mark: Mark, stack: ExitStack) -> ActionLog | None:
        if self._job.hosts.is_chief:
            self._actions = stack.enter_context(closing(ActionLog(self.folder, mark)))
        return self._actions

    def save(
        self, record: Record, state: State, replay: ReplayState | None, bookmark: Bookmark | None
    ) -> None:
        if record.step != self.record.step:
            record = replace(record, actions=self._actions.mark() if self._actions else None)
            self.checkpoints.save(record, state, self.config.keep_checkpoints, replay, bookmark)
        elif self._job.hosts.is_chief:  # only its evaluation is new
            self.checkpoints.add_evaluation(record.step, record.evaluation)
        self.record = record

    def say(self, message: str) -> None:
        if self._job.hosts.is_chief:
            say(message)

    def note(self, kind: EventKind, message: str = "") -> None:
        """On screen and in the folder."""
        if message:
            self.say(message)
        if self._job.hosts.is_chief:
            add_event(
                self.folder, Event(kind, self.record.step, message.replace(str(self.folder), "."))
            )

    def note_failure(self, error: Exception) -> None:
        if self._job.hosts.is_chief:
            with suppress(OSError):  # a full disk must not hide the error itself
                add_event(self.folder, Event("failed", self.record.step, str(error) or repr(error)))

    def result(self, signal: int) -> TrainingResult:
        record = self.record
        score = record.score if record.evaluation is None else record.evaluation
        stopped_by = None if self.is_finished else signal or None
        return TrainingResult(str(self.folder), record.step, record.episodes, score, stopped_by)

    def _step_to_resume(self) -> int:
        step, _ = self.checkpoints.latest_sound()
        if is_finished(self.config, self.checkpoints.record(step)):
            return step
        step, damage = self.checkpoints.latest_sound(to_resume=True)
        if damage:
            self.checkpoints.set_aside_after(step)
            self.record = self.checkpoints.record(step)
            self.note("fell back", f"Warning: {damage} Falling back on step {step:,}.")
        return step
