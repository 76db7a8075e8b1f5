import io
import json
import struct

import chex
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

import jaxrl
from jaxrl.agents.dqn import DQNConfig
from jaxrl.core import ReplayConfig
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.testing.trial import logged_episodes, saved_state


def evaluations(run_dir):
    rows = map(json.loads, (run_dir / "evaluations.jsonl").read_text().splitlines())
    return [(row["step"], row["mean_return"]) for row in rows]


def tensorboard_values(run_dir):
    [file] = (run_dir / "tensorboard").iterdir()
    stream = io.BytesIO(file.read_bytes())
    while header := stream.read(12):
        yield from Event.FromString(
            stream.read(struct.unpack("Q", header[:8])[0] + 4)[:-4]
        ).summary.value


def test_scores_and_videos_change_nothing_and_pick_the_best_checkpoint(run, tmp_path):
    agent = DQNConfig(
        rollout_length=16,
        replay=ReplayConfig(capacity=1000, batch_size=8, warm_up_steps=64, steps_per_update=4),
    )
    plain = run(agent=agent, total_steps=384, run_dir=tmp_path / "plain")
    busy = run(agent=agent, total_steps=384, evaluate_every=100, video_every=300, tensorboard=True)
    chex.assert_trees_all_equal(saved_state(plain), saved_state(busy))
    assert logged_episodes(plain) == logged_episodes(busy)

    scores = evaluations(busy)
    assert [step for step, _ in scores] == [0, 128, 256, 320, 384]
    best = jaxrl.evaluate(busy, checkpoint="best", seed=1, episodes=10)
    assert (best.mean_return, best.step) == max((score, step) for step, score in scores)

    videos = sorted(path.name for path in (busy / "videos").iterdir())
    assert videos == ["step-0.json", "step-0.mp4", "step-320.json", "step-320.mp4"]
    values = list(tensorboard_values(busy))
    assert len([x for x in values if x.tag == "evaluation/mean_return"]) == 5
    gifs = [
        Image.open(io.BytesIO(x.image.encoded_image_string)) for x in values if x.tag == "video"
    ]
    assert len(gifs) == 2 and all(gif.n_frames > 5 for gif in gifs)


def test_videos_by_episodes_and_evaluations_across_a_resume(run):
    settings = {"max_episode_steps": 7, "evaluate_every": 64, "video_every_episodes": 20}
    for budget in 128, 256:  # 8 episodes a rollout
        run_dir = run(**settings, total_steps=budget)
    assert [step for step, _ in evaluations(run_dir)] == [0, 64, 128, 192, 256]
    assert {path.stem for path in run_dir.glob("videos/*.mp4")} == {"step-0", "step-192"}


def test_a_callback_sees_each_rollout_and_can_stop_the_run(run):
    seen = []
    run_dir = run(callbacks=[lambda now: now.step >= 128, seen.append], total_steps=10**6)
    assert [progress.step for progress in seen] == [0, 64, 128]
    assert not seen[0].metrics and "kl" in seen[1].metrics and seen[2].mean_return > 5
    assert Checkpoints(run_dir).steps() == [0, 128]


def test_neither_a_failed_video_nor_a_failed_callback_costs_the_training(
    run, tmp_path, monkeypatch
):
    monkeypatch.setattr("imageio_ffmpeg.get_ffmpeg_exe", lambda: "false")
    with pytest.raises(ZeroDivisionError):
        run(callbacks=lambda now: 0 / (now.step - 64), video_every=64)
    assert Checkpoints(tmp_path / "run").steps() == [0, 64]
    assert not list(tmp_path.glob("run/videos/*"))
