"""One seed's run folder, from the moment it is claimed."""

from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from jaxrl import auto
from jaxrl.config import Config, ReplayPlace
from jaxrl.envs import ids
from jaxrl.errors import InputError, require
from jaxrl.ops import switch
from jaxrl.process.console import say
from jaxrl.runs import admission, agent_names, contents, deleter, folder, replacement, stored
from jaxrl.runs.action_log import ActionLog, Mark, is_intact
from jaxrl.runs.checkpoints import Checkpoints, Record
from jaxrl.runs.events import Event, EventKind, add_event
from jaxrl.runs.folder import CONFIG_FILE, STAGE, Defaults, Manifest, Start
from jaxrl.runs.identity import SOURCE, Identity, inputs_of
from jaxrl.runs.locks import LOCK_FILE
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


def _rounding_warning(last: Manifest, now: Manifest) -> str:
    def machine(manifest: Manifest) -> dict[str, object]:
        kernel, start = "on" if manifest.cpu_kernel else "off", manifest.starts[-1]
        company = {"the number of runs in its program": start.together} if start.code else {}
        return {
            **manifest.versions,
            "the device": manifest.device,
            "the CPU kernel": kernel,
            **company,
        }

    before = machine(last)
    changes = [
        f"{name} was {before[name]} and is {value}"
        for name, value in machine(now).items()
        if before.get(name, value) != value
    ]
    return f" From here the rounding may differ: {'; '.join(changes)}." if changes else ""


class Run:
    """One seed's run folder, locked and checked against the config. Until `begin` it is only read.

    Every host reads it. Beside their parts of a checkpoint, only the chief writes.
    """

    def __init__(
        self, setup: Setup, config: Config[Any], defaults: Defaults | None, stack: ExitStack
    ) -> None:
        self._setup, self._defaults, hosts = setup, defaults, setup.hosts
        self.actions: ActionLog | None = None
        self.resumed: Manifest | None = None  # of the run that is resumed
        self._damage, self._has_trained = "", False
        self.folder = self.home = folder_for(config)  # it writes in `home`
        self.record = Record()  # of the latest checkpoint
        self.so_far = Identity({}, inputs_of(config))
        self.edits: list[str] = []  # the modules that have changed since it last trained
        self.caveats = ""  # why an exact resume may still part from an unbroken run
        self.had_replay_on: ReplayPlace = "auto"
        if hosts.is_chief:
            self._claim(stack)
        hosts.wait()
        require(
            self.folder.is_dir(),
            f"Host {hosts.rank} cannot see {self.folder}. Choose a --run-dir that all hosts share.",
        )
        self.config = replace(config, schedule_steps=config.schedule_horizon)
        has_progress = admission.has_progress(self.folder)
        if config.fresh and (self.folder / CONFIG_FILE).exists():
            if has_progress:
                admission.require_replaceable(self.folder, config)
            self.home = self.folder / STAGE
        elif has_progress:
            found = admission.continued(self.folder, config, setup.spec, setup.code)
            self.config, self.so_far, self.edits = found
            self.resumed = folder.read_manifest(self.folder)
            self._defaults, self.had_replay_on = self.resumed.defaults, self.resumed.replay_on
        self.checkpoints = Checkpoints(self.home, hosts)
        hosts.require_agreement(
            (has_progress, config.fresh, stored.shared_flags(self.config)),
            "The hosts' flags or run folders differ. Give each the same command, on one shared "
            "--run-dir.",
        )
        if self.resumed:
            [step] = hosts.highest(self._step_to_resume() if hosts.is_chief else 0)
            self.record = self.checkpoints.record(step)

    @property
    def log_folder(self) -> Path | None:
        """Where this host writes the logs, if it does."""
        return self.home if self._setup.hosts.is_chief else None

    @cached_property
    def group_id(self) -> str | None:
        """Is the same for the runs that last trained in one program."""
        has_begun = self.home == self.folder and (self.folder / CONFIG_FILE).exists()
        return folder.read_manifest(self.folder).starts[-1].group if has_begun else None

    @property
    def is_finished(self) -> bool:
        """Whether the latest checkpoint has used the budget, and has any score that is due."""
        unscored = self.config.evaluate_every and self.record.evaluation is None  # by a signal
        return is_finished(self.config, self.record) and not unscored

    @property
    def started_trained(self) -> bool:
        """Whether the run began with --init-from, which a resume may leave out."""
        return SOURCE in self.so_far.inputs

    @cached_property
    def actions_are_intact(self) -> bool:
        """Whether the action log matches the latest checkpoint's checksum."""
        return self.record.actions is not None and is_intact(self.folder, self.record.actions)

    def go_back_to(self, step: int) -> None:
        """Resumes from an earlier checkpoint, if it is still whole."""
        with suppress(InputError):
            self.checkpoints.verify(step, to_resume=True)
            self.record = self.checkpoints.record(step)
            self.had_replay_on = self.had_replay_on if step else "auto"

    def begin(self, replay_on: ReplayPlace, start: Start) -> None:
        """Writes the record of this start into config.json."""
        setup, earlier = self._setup, self.resumed
        self._setup.say(f"Run folder: {self.folder}")
        manifest = Manifest(
            agent=agent_names.name_of(type(self.config.agent)),
            config=asdict(stored.portable(self.config)),
            defaults=self._defaults,
            spec=stored.spec_as_json(setup.spec),
            device=start.device,
            cpu_kernel=switch.uses_kernel(),
            replay_on=replay_on,
            versions=start.versions,
            git_commit=start.git_commit,
            chosen=auto.choices(self.config.agent, setup.spec),
            inputs=self.so_far.inputs,
            interface=setup.interface.describe(),
            reference_scores=setup.dataset.recording.reference_scores if setup.dataset else None,
            starts=(*(earlier.starts if earlier else ()), start),
        )
        self.caveats = _rounding_warning(earlier, manifest) if earlier else ""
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
            self._make_way()
            folder.write_manifest(self.home, manifest)

    def settle(self) -> None:
        """Notes that an iteration is trained. With --fresh, the old run now goes."""
        self._has_trained = True
        if self.home != self.folder:
            if self._setup.hosts.is_chief:
                say(replacement.take_over(self.folder))
            self._setup.hosts.wait()
            self.home, self.checkpoints = self.folder, Checkpoints(self.folder, self._setup.hosts)
            if self.actions:
                self.actions.run_dir = self.folder

    def open_action_log(self, mark: Mark | None) -> None:
        """Logs actions from `mark` on."""
        if mark and self._setup.hosts.is_chief:
            self.actions = ActionLog(self.home, mark)

    def log_actions(self, actions: Any) -> None:
        """Appends a rollout's actions to the log, if one is open."""
        if self.actions:
            self.actions.add(actions)

    def note(self, kind: EventKind, message: str = "") -> None:
        """Notes an event on screen and in the folder."""
        if message:
            self._setup.say(message)
        if self._setup.hosts.is_chief:
            add_event(self.home, Event(kind, self.record.step, message))

    def note_failure(self, error: Exception) -> None:
        """Notes in the folder why the run failed."""
        if self._setup.hosts.is_chief:
            with suppress(OSError):  # a full disk must not hide the error itself
                add_event(self.home, Event("failed", self.record.step, str(error) or repr(error)))

    def result(self, signal: int) -> TrainingResult:
        """The run at its latest checkpoint, and the signal that stopped it, if one did."""
        record = self.record
        score = record.score if record.evaluation is None else record.evaluation
        stopped_by = None if self.is_finished else signal or None
        return TrainingResult(str(self.folder), record.step, record.episodes, score, stopped_by)

    def _claim(self, stack: ExitStack) -> None:
        """Locks the folder. A command that is refused before it has trained leaves no trace."""
        root = self.folder.absolute()
        existing = next(x for x in (root, *root.parents) if x.exists())
        was_new, had_lock = not (root / CONFIG_FILE).exists(), (root / LOCK_FILE).exists()
        stack.enter_context(folder.claim(self.folder))

        def leave(failure: type[BaseException] | None, *_: object) -> None:
            if self.home != self.folder:
                replacement.discard(self.home)
            if failure and issubclass(failure, InputError) and not self._has_trained:
                files = chain(*contents.run_files(root).values()) if was_new else ()
                deleter.delete([*files, *([] if had_lock else [root / LOCK_FILE])], existing)

        stack.push(leave)

    def _step_to_resume(self) -> int:
        step, _ = self.checkpoints.latest_sound()
        if not is_finished(self.config, self.checkpoints.record(step)):
            step, self._damage = self.checkpoints.latest_sound(to_resume=True)
        return step

    def _make_way(self) -> None:
        """Clears what a killed --fresh has left, and the checkpoints after the resumed one."""
        replacement.discard(self.folder / STAGE)
        self.home.mkdir(exist_ok=True)
        step = self.record.step
        for later in (x for x in self.checkpoints.steps() if x > step):
            if self._damage:
                self.checkpoints.set_aside(later)
            else:
                self.checkpoints.remove(later)
                why = "which a run that trains with it lacks"
                self.note("fell back", f"Deleted the checkpoint of step {later:,}, {why}.")
        if self._damage:
            self.note("fell back", f"Warning: {self._damage} Falling back on step {step:,}.")
