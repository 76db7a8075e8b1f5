"""The Duckietown simulator as a Gymnasium environment."""

import logging
import math
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from io import StringIO
from typing import Any, Literal

import gymnasium
import numpy as np

from jaxrl.envs.task import Task
from jaxrl.errors import InputError, near_matches, require

PREFIX = "Duckietown-"
CAMERA = {"camera_width": 160, "camera_height": 120, "domain_rand": False}


class Duckietown(gymnasium.Env[Any, Any]):
    """A car driven from its camera by two wheels' speeds, until it leaves the road or collides.

    The reward is the metres gained along the lane that the car started in, or the simulator's own.
    Other options go to `gym_duckietown.simulator.Simulator`.
    """

    def __init__(
        self,
        map_name: str,
        reward: Literal["progress", "simulator"] = "progress",
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        require(
            reward in ("progress", "simulator"), f"reward is progress or simulator, not {reward!r}"
        )
        simulator_class, maps = _import_simulator()
        require(
            map_name in maps,
            f"Duckietown has no map {map_name!r}.{near_matches(map_name, maps)} "
            f"Its maps are {', '.join(maps)}.",
        )
        # It resets itself once. What that leaves in the GL state must not differ between processes.
        self._simulator = simulator = simulator_class(map_name, seed=0, **CAMERA | options)
        self._pays_progress, self.render_mode = reward == "progress", render_mode
        self.observation_space = gymnasium.spaces.Box(
            0, 255, simulator.observation_space.shape, np.uint8
        )
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,))
        self.metadata = {"render_fps": simulator.frame_rate / simulator.frame_skip}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Puts the car at a new start."""
        if seed is not None:
            self._simulator.seed(seed)
        self._simulator.shadow_window.switch_to()  # a reset sets the lights of the current context
        self._image, self._lane_angle = self._simulator.reset(), self._simulator.cur_angle
        self._follow_lane(self._simulator.cur_pos)
        return self._image, {}

    def step(self, action: Any) -> Any:
        """Drives one step at the two wheels' speeds."""
        simulator, before = self._simulator, self._simulator.cur_pos
        self._image, reward, done, _ = simulator.step(action)
        moved = simulator.cur_pos - before
        progress = float(moved @ self._follow_lane(before + moved / 2))
        crashed = done and not simulator._valid_pose(simulator.cur_pos, simulator.cur_angle)
        reward = progress if self._pays_progress else reward
        return self._image, reward, crashed, done and not crashed, {"progress": progress}

    def render(self) -> Any:
        """Returns the latest camera image."""
        return self._image

    def close(self) -> None:
        """Closes the simulator's hidden window."""
        self._simulator.shadow_window.close()

    def _follow_lane(self, position: np.ndarray) -> np.ndarray:
        """The lane's direction here, found from its last one.

        The simulator would pick the lane by the car's heading, and so pay for driving in circles.
        """
        _, tangent = self._simulator.closest_curve_point(position, self._lane_angle)
        if tangent is None:
            return np.zeros(3)
        self._lane_angle = math.atan2(-tangent[2], tangent[0])
        return tangent


def make(task: Task, options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """Makes the Duckietown map that the task names, with the task's time limit."""
    name = task.env.removeprefix(PREFIX)
    if task.max_episode_steps is None:
        return Duckietown(name, **options)
    options = options | {"max_steps": math.inf}
    return gymnasium.wrappers.TimeLimit(Duckietown(name, **options), task.max_episode_steps)


@cache
def _import_simulator() -> tuple[Any, list[str]]:
    handlers = list(logging.root.handlers)
    try:
        # Its packages announce themselves, and install a log handler that prints every reset.
        logging.disable(logging.INFO)
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            import contracts
            import pyglet

            contracts.disable_all()  # its self-checks cost more than its physics and drawing
            pyglet.options["debug_gl"] = False
            import geometry
            from duckietown_world.resources import list_maps2
            from gym_duckietown import logger, simulator
    except ImportError as error:
        raise InputError(
            f"Duckietown needs the duckietown extra and GLU ({error}). In the checkout: "
            'pip install ".[duckietown]". On Debian or Ubuntu: sudo apt-get install libglu1-mesa'
        ) from error
    finally:
        logging.disable(logging.NOTSET)
        logging.root.handlers = handlers
    logger.setLevel(logging.WARNING)

    geometry.SE2.belongs = geometry.se2.belongs = lambda _: None  # more self-checks
    simulator.get_texture_file = cache(simulator.get_texture_file)  # a search, at every reset

    # Its dynamics pass arrays of one element, which NumPy no longer takes for numbers.
    original = geometry.se2_from_linear_angular
    geometry.se2_from_linear_angular = lambda linear, angular: original(
        [np.asarray(speed).item() for speed in linear], np.asarray(angular).item()
    )
    return simulator.Simulator, sorted(list_maps2())
