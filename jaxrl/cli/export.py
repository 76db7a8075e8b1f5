"""jaxrl export: writes a policy as one file."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import jax
import tyro

from jaxrl.cli.running import parse
from jaxrl.errors import require
from jaxrl.evaluation.exported import write_export
from jaxrl.evaluation.inference import ActionChoice
from jaxrl.evaluation.saved import open_inference_policy
from jaxrl.ops.switch import without_kernel
from jaxrl.parallel.runtime import find_device
from jaxrl.runs.checkpoints import CheckpointName


@dataclass(frozen=True, kw_only=True)
class ExportFlags:
    """Write a policy as one file that runs on a CPU with only JAX and flatbuffers."""

    run_dir: tyro.conf.Positional[str]
    """The run folder."""
    out: str | None = None
    """A new file. None is RUN_DIR/policy-<step>.zip."""
    checkpoint: CheckpointName = "latest"
    """The latest, the best, or a kept step."""
    actions: ActionChoice = "auto"
    """As for jaxrl evaluate."""
    trust: bool = False
    """Import the agent, wrapper or environment module that the run folder names."""


def run(args: Sequence[str]) -> None:
    """Exports the policy of the run that `args` name, and prints the file's path."""
    flags = parse(ExportFlags, args, prog="jaxrl export")
    run_dir = Path(flags.run_dir).expanduser()
    require(not run_dir.is_file(), f"{run_dir} is a file. Name a run folder.")
    with (
        jax.default_device(find_device("cpu")),
        without_kernel("of an export"),
        redirect_stdout(sys.stderr),
    ):
        inference = open_inference_policy(run_dir, flags.checkpoint, flags.actions, flags.trust)
        out = Path(flags.out or run_dir / f"policy-{inference.step}.zip").expanduser()
        write_export(inference, out)
    print(out)
