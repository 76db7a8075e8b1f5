"""One seed's run folder, from the moment it is claimed."""

from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxrl.config import Config, ReplayPlace
from jaxrl.console import say
from jaxrl.core import State
from jaxrl.envs import ids
from jaxrl.errors import require
from jaxrl.ops import switch
from jaxrl.runs import stored
from jaxrl.runs.action_log import ActionLog, Mark, is_intact
from jaxrl.runs.checkpoints import Checkpoints, Record
from jaxrl.runs.events import Event, EventKind, add_event
from jaxrl.runs.folder import Defaults, Manifest, claim, clear, package_versions, read_manifest
from jaxrl.runs.logs import has_rows
from jaxrl.runs.replay_files import SavedReplay
from jaxrl.runs.trees import StateDict
from jaxrl.training.metrics import is_finished
from jaxrl.training.setup import Setup


@dataclass(frozen=True)
class TrainingResult:
    """Where a run stands when `jaxrl.train` returns."""

    run_dir: str
    steps: int
    episodes: int
    mean_return: float | None  # of a periodic evaluation at this step, else of the latest episodes
    stopped_by: int | None  # the signal that ended the run before its budget


def folder_for(config: Config[Any]) -> Path:
    """The run folder of a resolved config."""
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
    """One seed's run folder, locked and checked against the config.

    Every host reads it. Beside their parts of a checkpoint, only the chief writes.
    """

    def __init__(
        self, setup: Setup, config: Config[Any], defaults: Defaults | None, stack: ExitStack
    ) -> None:
        self._defaults = defaults
        self._setup, self._inputs, hosts = setup, setup.inputs, setup.hosts
        self._actions: ActionLog | None = None
        self.folder = folder_for(config)
        self.checkpoints = Checkpoints(self.folder, hosts)
        self.record = Record()  # of the latest checkpoint
        self.caveats = ""  # why an exact resume may still part from an unbroken run
        self.had_replay_on: ReplayPlace = "auto"
        self.log_folder = self.folder if hosts.is_chief else None
        if hosts.is_chief:
            stack.enter_context(claim(self.folder))
            if config.fresh:
                clear(self.folder)
        hosts.wait()
        require(
            self.folder.is_dir(),
            f"Host {hosts.rank} cannot see {self.folder}. Choose a --run-dir that all hosts share.",
        )
        self._resuming = has_progress(self.folder)
        if self._resuming:
            self.config = stored.continued(self.folder, config, setup.spec, setup.inputs)
            manifest = read_manifest(self.folder)
            self._inputs, self._defaults = manifest.inputs, manifest.defaults
            self.had_replay_on = manifest.replay_on
            self.caveats = _rounding_warning(manifest, str(setup.mesh))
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
        """Whether the latest checkpoint has used the budget, and has any score that is due."""
        unscored = self.config.evaluate_every and self.record.evaluation is None  # by a signal
        return is_finished(self.config, self.record) and not unscored

    @property
    def started_trained(self) -> bool:
        """Whether the run began with --init-from, which a resume may leave out."""
        return "init-from" in self._inputs

    @cached_property
    def actions_are_intact(self) -> bool:
        """Whether the action log matches the latest checkpoint's checksum."""
        return self.record.actions is not None and is_intact(self.folder, self.record.actions)

    def load_state(self) -> State:
        """The agent's state at the latest checkpoint, or a new one."""
        if self._resuming:
            return self.checkpoints.load_state(self.record.step, self._setup.template)
        return self._setup.initial_state(self.config)

    def begin(self, state: State, replay_on: ReplayPlace) -> None:
        """Writes the config of this start, and for a new run the checkpoint of step 0."""
        setup = self._setup
        self.say(f"Run folder: {self.folder}")
        if self.had_replay_on not in ("auto", replay_on):
            self.caveats += (
                f" Replay moves from the {self.had_replay_on} to the {replay_on}, so from here it "
                "draws other batches than an unbroken run."
            )
        if switch.on_gpu() and not switch.on_repeatable_gpu():
            self.caveats += (
                " That is its saved state: without --repeatable, no two runs on a GPU go on bit "
                "for bit alike."
            )
        if setup.hosts.is_chief:
            stored.write_config(
                self.folder,
                self.config,
                setup.spec,
                str(setup.mesh),
                self._inputs,
                self._defaults,
                replay_on,
            )
        if not self._resuming:
            self.checkpoints.save(self.record, state, self.config.keep_checkpoints)

    def open_action_log(self, mark: Mark | None, stack: ExitStack) -> None:
        """Logs actions from `mark` on, until `stack` closes."""
        if mark and self._setup.hosts.is_chief:
            self._actions = stack.enter_context(closing(ActionLog(self.folder, mark)))

    def log_actions(self, actions: Any) -> None:
        """Appends a rollout's actions to the log, if one is open."""
        if self._actions:
            self._actions.add(actions)

    def save(
        self, record: Record, state: State, replay: SavedReplay | None, state_dict: StateDict | None
    ) -> None:
        """Writes a checkpoint."""
        if record.step != self.record.step:
            record = replace(record, actions=self._actions.mark() if self._actions else None)
            self.checkpoints.save(record, state, self.config.keep_checkpoints, replay, state_dict)
        elif self._setup.hosts.is_chief:  # only its evaluation is new
            self.checkpoints.add_evaluation(record.step, record.evaluation)
        self.record = record

    def say(self, message: str) -> None:
        """Prints a line, on the chief only."""
        if self._setup.hosts.is_chief:
            say(message)

    def note(self, kind: EventKind, message: str = "") -> None:
        """Notes an event on screen and in the folder."""
        if message:
            self.say(message)
        if self._setup.hosts.is_chief:
            add_event(
                self.folder, Event(kind, self.record.step, message.replace(str(self.folder), "."))
            )

    def note_failure(self, error: Exception) -> None:
        """Notes in the folder why the run failed."""
        if self._setup.hosts.is_chief:
            with suppress(OSError):  # a full disk must not hide the error itself
                add_event(self.folder, Event("failed", self.record.step, str(error) or repr(error)))

    def result(self, signal: int) -> TrainingResult:
        """The run at its latest checkpoint, and the signal that stopped it, if one did."""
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
