"""Saves and loads one tree of arrays as an Orbax folder."""

import errno
import logging
import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

import jax

from jaxrl.core import PyTree
from jaxrl.ops.packing import pack_like, unpack
from jaxrl.runs.durable import write_checksums
from jaxrl.runs.files import damaged
from jaxrl.runs.migrations import split_optimiser_vectors
from jaxrl.runs.trees import by_path, flatten, unflatten


def save_item(path: Path, tree: PyTree) -> None:
    """Saves a tree as an Orbax folder of flat host arrays, with checksums."""
    arrays = flatten(unpack(jax.device_get(tree)))
    try:
        _checkpointer().save(path, arrays)
    except ValueError as error:  # how TensorStore reports a failed write, at great length
        if code := re.search(r"os_error_code='(\w+)'", str(error)):
            number = int(code[1]) if code[1].isdecimal() else getattr(errno, code[1], errno.EIO)
            raise OSError(number, os.strerror(number)) from error
        raise
    # Orbax reports success even where it leaves the writing to another process.
    if missing := [name for name in arrays if not any((path / name).glob("[0-9]*"))]:
        raise ValueError(f"Orbax did not write {missing[0]}")
    # Orbax's marker would name this machine's path, in a folder that gets shared.
    (path / "commit_success.txt").write_text("")
    write_checksums(path)


def load_item(path: Path, template: PyTree) -> PyTree:
    """Loads a tree onto the device, with the structure and the shapes of `template`.

    Raises if a stored array is missing or has another shape.
    """
    expected = by_path(by_leaf := jax.eval_shape(unpack, template))
    stored = split_optimiser_vectors(_checkpointer().restore(path), expected)
    if missing := expected.keys() - stored.keys():
        raise damaged(path, f"{min(missing)} is missing, which the config needs")
    tree = unflatten(stored, by_leaf)
    for name, leaf in by_path(tree).items():
        if leaf.shape != (needed := expected[name].shape):
            raise damaged(path, f"{name} is {leaf.shape}, where the config needs {needed}")
    return jax.device_put(pack_like(template, tree))


@cache
def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # takes a second, which --help should not

    # OCDBT finds its parts by a glob, and silently loses them under a path such as "runs/[old]".
    # Without it, Orbax warns at every save that there are no parts to merge.
    # It also logs the traceback of each error that it goes on to raise.
    noise = re.compile("merge of OCDBT|raised an exception")
    logging.getLogger("absl").addFilter(lambda log: not noise.search(str(log.msg)))
    # Of several writes that fail, it collects only the first.
    logging.getLogger("asyncio").addFilter(lambda log: "orbax/checkpoint" not in str(log.msg))
    # After a failed write, TensorStore's other writes report to an event loop that has ended.
    report = sys.unraisablehook
    sys.unraisablehook = lambda x: None if str(x.exc_value) == "Event loop is closed" else report(x)
    # One host saves, and each loads by itself, so Orbax must not wait for the others.
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.StandardCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
