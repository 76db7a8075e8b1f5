"""A comparison's folder, in which new tables and figures replace the earlier ones and no others."""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from jaxrl.errors import InputError, require
from jaxrl.process.console import say
from jaxrl.runs import deleter

_OUTPUTS = re.compile(
    r"runs\.csv|warnings\.txt|profiles\.(pdf|png)|curves-(steps|time|iqm)\.(csv|pdf|png)"
    r"|scores\.(md|tex|csv)|(aggregates|improvement)\.(md|tex|csv|pdf|png)"
)


@contextmanager
def replacing_output(out: Path, inputs: Collection[Path]) -> Iterator[Path]:
    """Yields a folder to write in. If all goes well, its files then take the old ones' place."""
    with TemporaryDirectory() as scratch:
        yield Path(scratch)
        new, old = {out / x.name: x for x in Path(scratch).iterdir()}, _earlier_output(out)
        for path in sorted(new):
            require(
                path.resolve() not in inputs,
                f"The results would replace {path}, which is read. Choose another --out.",
            )
            require(
                path in old or not path.exists(),
                f"The results would replace {path}, which is not as jaxrl wrote it. Move it, or "
                "choose another --out.",
            )
        stale = sorted(x for x in old if x not in new and x.resolve() not in inputs)
        try:
            out.mkdir(parents=True, exist_ok=True)
            deleter.delete([*stale, *(x for x in old if x in new)], out)
            for path, written in new.items():
                shutil.copyfile(written, path)
                deleter.note_written(out, path)
        except OSError as error:
            raise InputError(f"Cannot write in {out} ({error}). Choose another --out.") from error
    if stale:
        say(f"Deleted from the earlier comparison: {', '.join(x.name for x in stale)}.")


def _earlier_output(out: Path) -> list[Path]:
    if (out / deleter.LEDGER).is_file():
        return deleter.written(out)
    with suppress(OSError):  # a release without ledgers left these two files in every comparison
        is_ours = (out / "runs.csv").read_bytes().startswith(b"method,env,seed,score,steps\n")
        if is_ours and (out / "warnings.txt").is_file():
            return [x for x in out.iterdir() if _OUTPUTS.fullmatch(x.name)]
    return []
