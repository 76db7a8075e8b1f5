"""The one place where files leave a user's folder, and the ledger of those that jaxrl wrote.

Nothing here removes a tree. A file goes only if a record lists it: a checkpoint's checksums, the
names that `contents` reserves in a run folder, or the ledger of an output folder.
"""

import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from jaxrl.runs.durable import checksum

LEDGER = ".written"


def delete(paths: Iterable[Path], within: Path) -> None:
    """Removes these files, and then any folder under `within` that they leave empty."""
    folders = set[Path]()
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            folders.add(path)
        else:
            path.unlink(missing_ok=True)
        folders.add(path.parent)
    depth, above = len(within.parts), set[Path]()
    for folder in (x for x in folders if x.parts[:depth] == within.parts):
        while len(folder.parts) > depth and folder not in above:
            above.add(folder)
            folder = folder.parent
    for folder in sorted(above, key=lambda x: -len(x.parts)):
        with suppress(OSError):  # it holds something else
            folder.rmdir()


def walk(folder: Path) -> list[Path]:
    """All files and folders under `folder`, without what a link leads to."""
    tree = os.walk(folder)
    return [Path(place, name) for place, folders, files in tree for name in (*files, *folders)]


def move_into(source: Path, target: Path, staying: Collection[Path] = ()) -> None:
    """Moves what `source` holds into `target`, beside what is there. Some files may stay."""
    target.mkdir(exist_ok=True)
    for path in sorted(source.iterdir(), key=Path.is_dir):
        is_shared = (target / path.name).is_dir() or any(path in x.parents for x in staying)
        if path.is_dir() and is_shared:
            move_into(path, target / path.name, staying)
        elif path not in staying:
            shutil.move(path, target / path.name)
    delete([source], source.parent)


def unused(path: Path) -> Path:
    """`path`, or if that is taken, the same with a number."""
    number, free = 0, path
    while os.path.lexists(free):
        number += 1
        free = path.with_name(f"{path.stem}-{number}{path.suffix}")
    return free


def note_written(folder: Path, *files: Path) -> None:
    """Adds files under an output folder to its ledger."""
    with (folder / LEDGER).open("a") as ledger:
        ledger.writelines(f"{checksum(x):08x} {x.relative_to(folder)}\n" for x in files)


def written(folder: Path) -> list[Path]:
    """The files that an output folder's ledger lists, less those that were changed since."""
    lines = set((folder / LEDGER).read_text(errors="replace").splitlines())
    names = {line[9:] for line in lines}
    listed = (x for x in walk(folder) if str(x.relative_to(folder)) in names and x.is_file())
    return [x for x in listed if f"{checksum(x):08x} {x.relative_to(folder)}" in lines]
