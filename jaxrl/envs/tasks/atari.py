"""The Atari protocol on Gymnasium, for runs with a user's wrapper."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from jaxrl.envs.envpool.frame_rates import ATARI_RATE
from jaxrl.envs.task import AtariProtocol, Task
from jaxrl.errors import InputError

MAX_STEPS = 27_000  # as in EnvPool: 30 minutes at frame skip 4


class StartGame(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Starts a game with idle frames and then FIRE, just as EnvPool plays them."""

    def __init__(self, env: gymnasium.Env[Any, Any], protocol: AtariProtocol) -> None:
        super().__init__(env)
        self._noop_max = max(protocol.noop_max, 1)
        meanings = env.get_wrapper_attr("get_action_meanings")()
        self._fire = meanings.index("FIRE") if protocol.fire_on_reset and "FIRE" in meanings else 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Resets the game and plays its opening frames."""
        self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(self._noop_max)):
            if self.env.step(0)[2]:
                self.env.reset()
        obs, *_, info = self.env.step(self._fire)
        return obs, info


def make_atari(task: Task, options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """Makes an Atari game on Gymnasium, under the task's protocol."""
    try:
        import ale_py
    except ImportError as error:
        raise InputError(
            'Atari on Gymnasium needs the atari extra. In the checkout: pip install ".[atari]"'
        ) from error
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    protocol = task.atari
    game = gymnasium.make(
        f"ALE/{task.env}",
        frameskip=1,
        repeat_action_probability=protocol.sticky_actions,
        full_action_space=protocol.full_action_space,
        max_num_frames_per_episode=None,
        disable_env_checker=True,
        **options,
    )
    env: gymnasium.Env[Any, Any] = wrappers.AtariPreprocessing(
        StartGame(game, protocol), noop_max=0, frame_skip=protocol.frame_skip
    )
    if protocol.ram:
        ale, memory = game.get_wrapper_attr("ale"), gymnasium.spaces.Box(0, 255, (128,), np.uint8)
        env = wrappers.TransformObservation(env, lambda _: ale.getRAM(), memory)
    else:
        env = wrappers.FrameStackObservation(env, protocol.frame_stack)
    env = wrappers.TimeLimit(env, task.max_episode_steps or MAX_STEPS)
    env.metadata = env.metadata | {"render_fps": ATARI_RATE / protocol.frame_skip}
    return env
