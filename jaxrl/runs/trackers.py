"""Copies of the metrics for TensorBoard and Weights & Biases."""

import uuid
from pathlib import Path
from typing import Any, Protocol

from jaxrl.config import WandbConfig
from jaxrl.errors import InputError


class Tracker(Protocol):
    def write_metrics(self, step: int, metrics: dict[str, float]) -> None: ...

    def write_video(self, step: int, mp4: Path, preview_gif: Path) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, run_dir: Path, step: int) -> None:
        from tensorboardX import SummaryWriter

        # purge_step hides what an earlier process logged after the resumed checkpoint.
        folder = str(run_dir.resolve() / "tensorboard")
        self._writer = SummaryWriter(folder, purge_step=step + 1, flush_secs=30)

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def write_video(self, step: int, mp4: Path, preview_gif: Path) -> None:
        from tensorboardX.proto.summary_pb2 import Summary

        # A GIF as an image is what `add_video` writes too, but that needs moviepy.
        image = Summary.Image(encoded_image_string=preview_gif.read_bytes())
        summary = Summary(value=[Summary.Value(tag="video", image=image)])
        self._writer.file_writer.add_summary(summary, step)

    def close(self) -> None:
        self._writer.close()


class Wandb:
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
        self._run.log({"step": step} | metrics)

    def write_video(self, step: int, mp4: Path, preview_gif: Path) -> None:
        import wandb

        self._run.log({"step": step, "video": wandb.Video(str(mp4), format="mp4")})

    def close(self) -> None:
        self._run.finish()
