import json
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

from jaxrl import InputError, evaluate
from jaxrl.agents.uniform import RandomConfig
from jaxrl.testing import probe

FLICKER = """
import itertools
import gymnasium
import numpy as np

shared = itertools.count()


class Flicker(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None, repeatable=True):
        self.render_mode, self.repeatable, self.action = render_mode, repeatable, 0

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.action = action
        return 0, action if self.repeatable else next(shared), False, False, {}

    def render(self):
        return np.full((33, 41, 3), 255 * self.action, np.uint8)


gymnasium.register(__name__ + "-v0", Flicker, max_episode_steps=30)
"""


def decode(path):
    reader = imageio_ffmpeg.read_frames(path)
    header = next(reader)
    width, height = header["size"]
    frames = np.stack([np.frombuffer(frame, np.uint8) for frame in reader])
    assert header["codec"].strip(",") == ("gif" if str(path).endswith("gif") else "h264")
    assert "gif" in header["codec"] or header["pix_fmt"].startswith("yuv420p")
    return header["fps"], frames.reshape(-1, height, width, 3).astype(int)


@pytest.mark.parametrize(
    ("env", "backend", "episodes", "steps", "fps"),
    [
        ("Pong", "envpool", 1, 60, 15),
        ("Pong", "gymnasium", 1, 60, 15),
        ("CartPole", "envpool", 2, 60, 50),
        ("HalfCheetah", "envpool", 3, 4, 20),
        ("LunarLander", "envpool", 1, 30, 50),
        ("dm.cartpole.swingup", "envpool", 1, 40, 100),
        ("CarRacing", "envpool", 1, 12, 50),
        ("PointMaze_UMaze-v3", "envpool", 1, 25, 100),
        ("AntMaze", "envpool", 1, 20, 10),
    ],
)
def test_videos_move_in_colour_and_in_real_time(run, capsys, env, backend, episodes, steps, fps):
    run_dir = run(
        env=env, backend=backend, agent=RandomConfig(rollout_length=1), num_envs=1, total_steps=1
    )
    result = evaluate(run_dir, episodes=episodes, max_episode_steps=steps, video=True)
    assert len(result.videos) == episodes and "Warning" not in capsys.readouterr().err
    for path, length in zip(result.videos, result.lengths, strict=True):
        rate, frames = decode(path)
        assert (rate, len(frames)) == (fps, length + 1)
        assert frames.mean(axis=(1, 2, 3)).min() > 20
        assert (np.ptp(frames[-1], axis=-1) > 30).sum() > 100
        assert (np.abs(frames[-1] - frames[1]).max(axis=-1) > 40).sum() > 10


def test_the_video_is_of_the_scored_episode_and_odd_sides_are_padded(run, user_module):
    module = user_module(FLICKER)
    result = evaluate(
        run(env=f"{module}:{module}-v0", agent=RandomConfig(rollout_length=1)),
        video=True,
        trust=True,
    )
    for path, score in zip(result.videos, result.returns, strict=True):
        rate, frames = decode(path)
        assert (rate, frames.shape) == (7, (31, 34, 42, 3))
        assert (frames.mean(axis=(1, 2, 3)) > 128).sum() == score


def test_an_environment_that_does_not_replay_is_reported(run, user_module, capsys):
    module = user_module(FLICKER)
    run_dir = run(env=f"{module}:{module}-v0", env_option=("repeatable=False",))
    evaluate(run_dir, episodes=1, video=True, trust=True)
    assert "does not repeat itself" in capsys.readouterr().err


def test_an_environment_that_cannot_draw_is_refused_before_scoring(run):
    run_dir = run(env=probe("Const"))
    with pytest.raises(InputError, match="without --video"):
        evaluate(run_dir, video=True, trust=True)
    assert not (run_dir / "evaluation").exists()


@pytest.fixture
def flicker(run, user_module):
    """Scores a run whose frames are white at each step that pays 1."""
    module = user_module(FLICKER)
    run_dir = run(env=f"{module}:{module}-v0", agent=RandomConfig(rollout_length=1), total_steps=4)
    return lambda **settings: evaluate(run_dir, trust=True, **settings)


def white_frames(frames):
    return int((frames.mean(axis=(1, 2, 3)) > 128).sum())


@pytest.mark.parametrize("which", ["first", "best", "median", "worst"])
def test_the_chosen_episode_is_drawn_and_described(flicker, which):
    result = flicker(episodes=7, video_of=which, seed=3)
    ranked = sorted(result.returns)
    score = {"first": result.returns[0], "worst": ranked[0], "median": ranked[3], "best": ranked[6]}
    [path] = result.videos
    about = json.loads(Path(path).with_suffix(".json").read_text())
    assert white_frames(decode(path)[1]) == about["score"] == score[which]
    assert (about["seed"], about["checkpoint"]) == (3, 4)
    assert result.returns[about["episode"]] == about["score"]


def test_grids_and_pairs_show_each_episode_in_its_own_tile(flicker, tmp_path):
    grid = flicker(episodes=3, grid=True)
    frames = decode(grid.videos[0])[1]
    tiles = frames[:, :33, :41], frames[:, :33, 45:], frames[:, 37:, :41]
    assert frames.shape == (31, 70, 86, 3) and list(map(white_frames, tiles)) == grid.returns
    pair = flicker(episodes=1, beside=tmp_path / "run")
    frames = decode(pair.videos[0])[1]
    assert white_frames(frames[:, :, :41]) == white_frames(frames[:, :, 45:]) == pair.returns[0]


def test_gifs_enlargement_overlay_and_png_frames(flicker):
    result = flicker(episodes=1, video_format="gif", scale=4, overlay=True, frames=True, fps=10)
    rate, frames = decode(result.videos[0])
    assert rate == 10 and frames.shape == (31, 4 * 33 + 16, 4 * 41, 3)
    assert white_frames(frames[:, 16:]) == result.returns[0]
    pngs = np.array([Image.open(x) for x in sorted(Path(result.out).glob("episode-000/*.png"))])
    assert len(pngs) == 31 and set(np.unique(pngs[:, 15:])) == {0, 255}  # no blur
    assert len({png[:15].tobytes() for png in pngs}) == result.returns[0] + 1  # one for each score
    quick = decode(flicker(episodes=1, video_format="gif", fps=100).videos[0])
    assert (quick[0], len(quick[1])) == (50, 16)
