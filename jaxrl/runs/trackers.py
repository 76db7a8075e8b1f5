"""Copies of the metrics for TensorBoard and Weights & Biases."""

import uuid
from pathlib import Path
from typing import Any, Protocol

from jaxrl.config import WandbConfig
from jaxrl.errors import InputError

_GROUPS = {
    "episodes": ("mean_return", "episode_length", "success_rate", "episodes"),
    "speed": ("steps_per_second", "seconds", "collect_share", "updates", "replay_size"),
}


class Tracker(Protocol):
    """An experiment tracker that receives a run's metrics and videos."""

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Logs scalar metrics at a step."""

    def write_video(self, step: int, mp4: Path, preview_gif: Path) -> None:
        """Logs a video at a step, from whichever of the two files suits the tracker."""

    def close(self) -> None:
        """Flushes what is pending, and stops logging."""


class TensorBoard:
    """A tracker that writes TensorBoard event files in the run's `tensorboard/`."""

    def __init__(self, run_dir: Path, step: int) -> None:
        from tensorboardX import SummaryWriter

        # purge_step hides what an earlier process logged after the resumed checkpoint.
        folder = str(run_dir.resolve() / "tensorboard")
        self._writer = SummaryWriter(folder, purge_step=step + 1, flush_secs=30)

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Logs each metric as a scalar."""
        for name, value in metrics.items():
            self._writer.add_scalar(_grouped(name), value, step)

    def write_video(self, step: int, mp4: Path, preview_gif: Path) -> None:
        """Logs the GIF as an image."""
        from tensorboardX.proto.summary_pb2 import Summary

        # A GIF as an image is what `add_video` writes too, but that needs moviepy.
        image = Summary.Image(encoded_image_string=preview_gif.read_bytes())
        summary = Summary(value=[Summary.Value(tag="video", image=image)])
        self._writer.file_writer.add_summary(summary, step)

    def close(self) -> None:
        """Closes the event file."""
        self._writer.close()


def _grouped(name: str) -> str:
    """TensorBoard shows the tags that share a part before a slash as one section."""
    if "/" in name:
        return name
    group = "losses" if name.endswith("loss") else "agent"
    return f"{next((x for x, names in _GROUPS.items() if name in names), group)}/{name}"


class Wandb:
    """A tracker that logs to Weights & Biases. A resumed run continues the same W&B run."""

    def __init__(self, run_dir: Path, options: WandbConfig, config: dict[str, Any]) -> None:
        import wandb

        id_file = run_dir / "wandb-id.txt"  # so that a resumed run continues the same chart
        if not id_file.exists():
            id_file.write_text(uuid.uuid4().hex)
        try:
            self._run = wandb.init(
                project=options.project,
                entity=options.entity,
                tags=options.tags,
                notes=options.notes,
                name="/".join(run_dir.parts[-3:]),
                id=id_file.read_text().strip(),
                resume="allow",
                reinit="create_new",  # seeds that train together each have their own
                dir=run_dir,
                config=config,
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
