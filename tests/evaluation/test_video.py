import imageio_ffmpeg
import numpy as np
import pytest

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
    assert header["codec"] == "h264" and header["pix_fmt"].startswith("yuv420p")
    return header["fps"], frames.reshape(-1, height, width, 3).astype(int)


@pytest.mark.parametrize(
    ("env", "backend", "episodes", "steps", "fps"),
    [
        ("Pong", "envpool", 1, 60, 15),
        ("Pong", "gymnasium", 1, 60, 15),
        ("CartPole", "envpool", 2, 60, 50),
        ("HalfCheetah", "envpool", 3, 4, 20),
    ],
)
def test_videos_move_in_colour_and_in_real_time(run, capsys, env, backend, episodes, steps, fps):
    run_dir = run(env=env, backend=backend, agent=RandomConfig(1), num_envs=1, total_steps=1)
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
        run(env=f"{module}:{module}-v0", agent=RandomConfig(1)), video=True, trust=True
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
