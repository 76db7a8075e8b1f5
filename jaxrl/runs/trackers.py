"""Copies of the metrics for TensorBoard and Weights & Biases."""

import struct
import time
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from jaxrl.config import Config
from jaxrl.errors import InputError
from jaxrl.runs import stored
from jaxrl.runs.folder import STAGE
from jaxrl.runs.sharing import all_shareable

_GROUPS = {
    "episodes": ("mean_return", "episode_length", "success_rate", "episodes"),
    "speed": ("steps_per_second", "seconds", "collect_share", "updates", "replay_size"),
}
# Left to itself, W&B sends the host, the command line, the git remote and all that is printed.
_NO_MACHINE: dict[str, Any] = {
    **dict.fromkeys(
        ["x_disable_meta", "disable_git", "disable_code", "disable_job_creation"], True
    ),
    "console": "off",
    "host": "jaxrl",
}


class Tracker(Protocol):
    """An experiment tracker that receives a run's metrics and videos."""

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Logs scalar metrics at a step."""

    def write_video(self, step: int, mp4: Path, preview_gif: Path) -> None:
        """Logs a video at a step, from whichever of the two files suits the tracker."""


class TensorBoard:
    """A tracker that writes TensorBoard event files in the run's `tensorboard/`.

    tensorboardX's own writer keeps a thread and several files open for each run, and puts the
    host's name in the file's.
    """

    def __init__(self, run_dir: Path, step: int) -> None:
        self.run_dir, self._name = run_dir, f"tensorboard/events.out.tfevents.{time.time():.6f}"
        (run_dir / "tensorboard").mkdir(exist_ok=True)
        self._write(0, file_version="brain.Event:2")
        # This hides what an earlier process logged after the resumed checkpoint.
        self._write(step + 1, session_log={"status": "START"})

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Logs each metric as a scalar."""
        values = [{"tag": _grouped(name), "simple_value": x} for name, x in metrics.items()]
        self._write(step, summary={"value": values})

    def write_video(self, step: int, mp4: Path, preview_gif: Path) -> None:
        """Logs the GIF as an image."""
        image = {"encoded_image_string": preview_gif.read_bytes()}
        self._write(step, summary={"value": [{"tag": "video", "image": image}]})

    def _write(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        event = Event(wall_time=time.time(), step=step, **content).SerializeToString()
        with (self.run_dir / self._name).open("ab") as file:
            for part in struct.pack("<Q", len(event)), event:
                file.write(part + struct.pack("<I", masked_crc32c(part)))


def _grouped(name: str) -> str:
    """TensorBoard shows the tags that share a part before a slash as one section."""
    if "/" in name:
        return name
    group = "losses" if name.endswith("loss") else "agent"
    return f"{next((x for x, names in _GROUPS.items() if name in names), group)}/{name}"


class Wandb:
    """A tracker that logs to Weights & Biases. A resumed run continues the same W&B run."""

    def __init__(self, run_dir: Path, config: Config[Any]) -> None:
        import wandb

        options, env = config.wandb, config.env.rpartition("/")[2]
        id_file = run_dir / "wandb-id.txt"  # so that a resumed run continues the same chart
        if not id_file.exists():
            id_file.write_text(uuid.uuid4().hex)
        try:
            self._run = wandb.init(
                project=options.project,
                entity=options.entity,
                tags=options.tags,
                notes=options.notes,
                name=f"{config.experiment}/{env}/seed{config.seed}",
                id=id_file.read_text().strip(),
                resume="allow",
                reinit="create_new",  # seeds that train together each have their own
                dir=run_dir.parent if run_dir.name == STAGE else run_dir,
                config=all_shareable(asdict(stored.portable(config))),
                settings=wandb.Settings(**_NO_MACHINE),
            )
        except (wandb.errors.Error, ValueError) as error:
            raise InputError(
                f"Weights & Biases did not start: {error} WANDB_MODE=offline needs no account."
            ) from error
        # W&B's own step cannot go back to a checkpoint, so the charts use ours.
        self._run.define_metric("*", step_metric="step")

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Logs the metrics, with jaxrl's step as their x axis."""
        self._run.log({"step": step} | metrics)

    def write_video(self, step: int, mp4: Path, preview_gif: Path) -> None:
        """Logs the mp4."""
        import wandb

        self._run.log({"step": step, "video": wandb.Video(str(mp4), format="mp4")})

    def close(self) -> None:
        """Finishes the W&B run."""
        self._run.finish()
