"""--fresh: a run starts in a hidden folder, and takes the old one's place once it has trained."""

from itertools import chain
from pathlib import Path

from jaxrl.process.console import counted
from jaxrl.runs import contents, deleter
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.runs.folder import CONFIG_FILE, STAGE
from jaxrl.runs.locks import is_training


def newest(run_dir: Path) -> Path:
    """The folder of the run that is under way in `run_dir`, or else `run_dir`."""
    is_staged = (run_dir / STAGE / CONFIG_FILE).exists() and is_training(run_dir)
    return run_dir / STAGE if is_staged else run_dir


def discard(folder: Path) -> None:
    """Deletes what a start that trained nothing wrote in `folder`."""
    if folder.is_dir():
        deleter.delete([*chain(*contents.run_files(folder).values()), folder], folder.parent)


def take_over(run_dir: Path) -> str:
    """Puts the staged run in the old one's place, and returns a message on what went."""
    old, steps = contents.run_files(run_dir), Checkpoints(run_dir).steps()
    scored = {x.relative_to(run_dir).parts[1] for x in old["evaluation"]}
    parts = [f"the checkpoints of steps {', '.join(map(str, steps))}"] if steps else []
    parts += [counted(len(scored), "evaluation")] if scored else []
    parts += [
        f"its files in {x}/" for x in old if old[x] and x not in ("evaluation", "checkpoints", ".")
    ]
    message = (
        f"Deleted the old run in {run_dir}: {', '.join([*parts, *(x.name for x in old['.'])])}."
    )
    for export in contents.exports(run_dir):
        kept = export.rename(deleter.unused(export.with_name(f"replaced-{export.name}")))
        message += f" Its export {export.name} is now {kept.name}."
    for step in reversed(steps):
        Checkpoints(run_dir).remove(step)
    # The config is replaced and not deleted, so that a kill leaves a folder that --fresh takes.
    deleter.delete((x for x in chain(*old.values()) if x.name != CONFIG_FILE), run_dir)
    stage = run_dir / STAGE  # one that a kill left may since have got files of the user's
    users = {x for x in deleter.walk(stage) if not x.is_dir()}.difference(
        *contents.run_files(stage).values()
    )
    (stage / CONFIG_FILE).replace(run_dir / CONFIG_FILE)
    deleter.move_into(stage, run_dir, users)
    deleter.delete([run_dir / "checkpoints/0" / contents.REMOVED], run_dir)
    return message
