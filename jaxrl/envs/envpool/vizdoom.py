"""Runs VizDoom's engines in a scratch folder, since each writes files wherever it starts."""

import os
import shlex
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# In a session of its own an engine outlasts Ctrl-C, so the run can finish its rollout and save.
# The loop ends an engine whose run was killed. Of two -config flags, the first counts.
_LAUNCHER = """#!/bin/sh
while kill -0 $$; do kill -0 $PPID || {{ kill -9 $$; break; }}; sleep 2; done >/dev/null 2>&1 &
cd {} && exec setsid {} -config /dev/null "$@"
"""


def in_folder(config: Mapping[str, Any], scratch: Path) -> dict[str, str]:
    """Writes a launcher that starts the engines in `scratch`, and returns EnvPool's arguments."""
    # Engines that start together race to make this folder, and the pool waits forever for a loser.
    (scratch / "_vizdoom").mkdir()
    engine = Path(config["base_path"], config["vzd_path"])
    launcher = scratch / "vizdoom"
    launcher.write_text(_LAUNCHER.format(*(shlex.quote(str(path)) for path in (scratch, engine))))
    launcher.chmod(0o700)
    _stop_blas_threads()
    return {"vzd_path": str(launcher)}


def _stop_blas_threads() -> None:
    """Forks once, since a fork makes OpenBLAS join its threads.

    EnvPool forks its engines from several threads at once, and two such joins can deadlock.
    """
    with warnings.catch_warnings(action="ignore"):  # JAX's, about a child that goes on to use it
        child = os.fork()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
