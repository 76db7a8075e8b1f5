"""A picture of an observation, for the environments that cannot draw themselves."""

import math

import jax
import numpy as np

from jaxrl.core import Discrete, PyTree

SIDE = 384  # pixels, at least
_COLOURS = np.array(
    [[255, 210, 0], [60, 140, 255], [255, 255, 255], [255, 40, 40], [40, 200, 80]] * 2
) // np.repeat([[1], [2]], 5, axis=0)  # and then the same five, darker


def sketch(space: PyTree, obs: PyTree) -> np.ndarray:
    """Draws an observation, for an environment that cannot draw itself.

    A state's number lights one cell of a board, and each plane of an image has a colour.
    """
    if isinstance(space, Discrete):
        columns = math.ceil(math.sqrt(space.size))
        cells = np.arange(math.ceil(space.size / columns) * columns).reshape(-1, columns)
        obs = np.where(cells == obs, 1.0, 0.15 * (cells < space.size))
    if np.ndim(obs) not in (2, 3):
        return _written(jax.tree.map(lambda x: np.round(x, 2).tolist(), obs))
    planes = np.atleast_3d(obs / 255 if obs.dtype == np.uint8 else obs)
    picture = planes @ np.resize(_COLOURS, (planes.shape[2], 3))
    scale = math.ceil(SIDE / max(planes.shape[:2]))
    return picture.clip(0, 255).astype(np.uint8).repeat(scale, axis=0).repeat(scale, axis=1)


def _written(value: object) -> np.ndarray:
    from PIL import Image, ImageDraw

    page = Image.new("RGB", (SIDE, SIDE // 4))
    ImageDraw.Draw(page).text((16, 32), str(value), fill="white", font_size=24)
    return np.asarray(page)
