"""How many steps of an EnvPool environment make one second. EnvPool does not say."""

import re
from pathlib import Path
from typing import Any

from jaxrl.envs.envpool.mujoco_models import gym_model
from jaxrl.envs.envpool.registry import families
from jaxrl.envs.pool import UNKNOWN_RATE

ATARI_RATE = 60.0

# By the start of the id, or else by family. Classic control and Box2D have Gymnasium's rates.
_BY_NAME = {"CartPole": 50, "Pendulum": 30, "MountainCar": 30, "Acrobot-": 15, "PointMaze": 100}
_BY_FAMILY = {
    "box2d": 50,
    "gfootball": 10,
    "minigrid": 10,
    "mujoco.metaworld": 80,
    "mujoco.robotics": 25,
    "procgen": 15,
    "toy_text": 4,
}


def envpool_frame_rate(env_id: str, config: dict[str, Any]) -> float:
    """Returns an EnvPool task's steps per second of real time."""
    family, assets = families()[env_id], Path(config["base_path"], "mujoco")
    match family:
        case "atari":
            return float(ATARI_RATE / config["frame_skip"])
        case "vizdoom":
            return float(35 / config["frame_skip"])
        case "highway":
            return float(config["policy_frequency"])
        case "mujoco.gym":
            return _mujoco_rate(gym_model(config), config["frame_skip"])
        case "mujoco.dmc":
            models = [
                model
                for model in (assets / "assets_dmc").glob("*.xml")
                if env_id.lower().startswith(model.stem.lower().replace("_", ""))
            ]
            return _mujoco_rate(max(models, key=lambda m: len(m.stem)), config["frame_skip"])
        case "mujoco.playground":
            return float(1 / config["ctrl_dt"])
    named = (rate for start, rate in _BY_NAME.items() if env_id.startswith(start))
    return float(next(named, _BY_FAMILY.get(family, UNKNOWN_RATE)))


def _mujoco_rate(model: Path, physics_steps: int) -> float:
    stated = re.search(r'<option[^>]*timestep="([^"]+)"', model.read_text())
    return 1 / (physics_steps * (float(stated[1]) if stated else 0.002))  # MuJoCo's default
