"""Line drawings of gymnax's classic control tasks, which it does not draw itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

WIDTH, HEIGHT = 480, 320  # pixels
_COLOURS = "silver", "steelblue", "darkorange"


class Scene(NamedTuple):
    """How a task looks. Points are x + iy, and the picture's middle is 0."""

    rate: int  # steps per second
    reach: float  # the x of the right edge
    lines: Callable[[Any], list[Any]]  # of a state: the ground, and then each moving part


def _upright(angle: Any) -> Any:
    return np.sin(angle) + 1j * np.cos(angle)


def _cart_pole(state: Any) -> list[Any]:
    cart = state.x - 0.5j
    return [
        [-2.4 - 0.6j, 2.4 - 0.6j],
        [cart - 0.25, cart + 0.25],
        [cart, cart + _upright(state.theta)],
    ]


def _acrobot(state: Any) -> list[Any]:
    elbow = -_upright(-state.joint_angle1)
    hand = elbow - _upright(-state.joint_angle1 - state.joint_angle2)
    return [[-2 + 1j, 2 + 1j], [0, elbow], [elbow, hand]]


def _mountain_car(state: Any) -> list[Any]:
    track, car = np.linspace(-1.2, 0.6, 60), state.position + np.array([-0.04, 0.04])
    return [x + 0.3 + 1j * (0.45 * np.sin(3 * x) + lift) for x, lift in ((track, 0), (car, 0.04))]


CLASSIC_CONTROL = {
    "CartPole-v1": Scene(50, 2.6, _cart_pole),
    "Pendulum-v1": Scene(20, 1.8, lambda state: [[-0.1, 0.1], [0, _upright(-state.theta)]]),
    "Acrobot-v1": Scene(5, 3.3, _acrobot),
    "MountainCar-v0": Scene(30, 1, _mountain_car),
    "MountainCarContinuous-v0": Scene(30, 1, _mountain_car),
}


def draw_lines(scene: Scene, state: Any) -> np.ndarray:
    """The scene in this state, as [H, W, 3] bytes."""
    from PIL import Image, ImageDraw

    page = Image.new("RGB", (WIDTH, HEIGHT), "white")
    for line, colour in zip(scene.lines(state), _COLOURS, strict=False):
        points = np.conj(line) * WIDTH / 2 / scene.reach + complex(WIDTH, HEIGHT) / 2
        ImageDraw.Draw(page).line([(x.real, x.imag) for x in points], colour, 9, "curve")
    return np.asarray(page)
