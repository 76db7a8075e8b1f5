"""Which files in a run folder are jaxrl's. Any other is the user's, wherever it lies."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path

import msgspec

from jaxrl.runs import deleter
from jaxrl.runs.durable import CHECKSUMS
from jaxrl.runs.folder import CONFIG_FILE

RECORD, REMOVED = "record.json", ".removed"  # the second marks a checkpoint's folder as void
EXPORTED_PROGRAM = "policy.jaxexport"
ITEM = re.compile(r"(policy|learner|(replay|bookmark)\d*)(\.orbax-checkpoint-tmp[-\d]*)?")

# The names that the format reserves, by folder.
_NAMES = {
    ".": r"episodes\.csv|(metrics|evaluations|events)\.jsonl|wandb-id\.txt",
    "actions": r"\d+\.bin",
    "replay": r"(\d+-\d+-[0-9a-f]{8}|partial\d+)\.npz",
    "tensorboard": r"events\.out\.tfevents\.\d+.*",
    "videos": r"step-\d+\.(mp4|json)",
    "profile": r"plugins/profile/[\d_]+/.*(\.xplane\.pb|trace\.json\.gz)",
}
_CHECKPOINT = re.compile(r"(\d+|partial|damaged-\d+)(-\d+)?")
# In an item whose checksums a kill or damage has cost it.
_IN_AN_ITEM = re.compile(
    r"(\w*_METADATA|_sharding|\.zarray|[\d.]+|process_\d+|commit_success\.txt"
    r"|(checksums|segments)\.json|(arrays|other)\.npz)(\.__lock)?"
)
# In an evaluation's folder that has no ledger.
_IN_AN_EVALUATION = re.compile(
    r"\d{3,}/(step-\d+/)?(result\.json|curve\.(csv|png)"
    r"|(episode-\d{3,}|grid)(\.(npz|csv|png|mp4|gif|json)|/\d{5,}\.png))"
)


def named_files(run_dir: Path, part: str) -> list[Path]:
    """The files with the names that one of the run's folders, such as "replay", reserves."""
    folder = run_dir / part
    found = run_dir.glob("*") if part == "." else deleter.walk(folder)
    return [x for x in found if re.fullmatch(_NAMES[part], str(x.relative_to(folder)))]


def checkpoint_files(folder: Path, keep_policy: bool = False) -> list[Path]:
    """What jaxrl wrote in a checkpoint's folder, which may be incomplete."""
    if folder.is_symlink():
        return [] if keep_policy else [folder]
    files = [] if keep_policy else [*folder.glob(RECORD), *folder.glob(f".{RECORD}.partial")]
    for item in folder.glob("*"):
        if ITEM.fullmatch(item.name) and not (keep_policy and item.name == "policy"):
            files += [item] if item.is_symlink() else _item_files(item) if item.is_dir() else []
    return files


def _item_files(item: Path) -> list[Path]:
    found = deleter.walk(item)
    with suppress(OSError, msgspec.DecodeError):
        names = msgspec.json.decode((item / CHECKSUMS).read_bytes(), type=dict[str, int])
        listed = {item / name for name in names}
        return [*(x for x in found if x in listed or x.is_dir()), item / CHECKSUMS]
    return [item, *(x for x in found if _IN_AN_ITEM.fullmatch(x.name) or x.is_dir())]


def run_files(run_dir: Path) -> dict[str, list[Path]]:
    """All that jaxrl wrote in a run folder but its lock and exports, by subfolder."""
    evaluations, checkpoints = list[Path](), list[Path]()
    for folder in sorted(run_dir.glob("evaluation/*")):
        if folder.is_symlink():
            continue
        if (folder / deleter.LEDGER).is_file():
            evaluations += [*deleter.written(folder), folder / deleter.LEDGER]
        else:
            found = {str(x.relative_to(folder.parent)): x for x in deleter.walk(folder)}
            evaluations += [x for name, x in found.items() if _IN_AN_EVALUATION.fullmatch(name)]
    for folder in run_dir.glob("checkpoints/*"):
        checkpoints += checkpoint_files(folder) if _CHECKPOINT.fullmatch(folder.name) else []
    named = {part: named_files(run_dir, part) for part in reversed(_NAMES)}
    named["."] += run_dir.glob(CONFIG_FILE)
    return {"evaluation": evaluations, "checkpoints": checkpoints} | named


def exports(run_dir: Path) -> list[Path]:
    """The exported policies in a run folder that have the default name, which gives their step."""
    found = []
    for path in run_dir.glob("policy-*.zip"):
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            is_export = path.stem[7:].isdecimal() and EXPORTED_PROGRAM in archive.namelist()
            found += [path] if is_export else []
    return found
