"""The ids of EnvPool and of Gymnasium. EnvPool takes seconds to import, so it is lazy."""

import ctypes
import sys
from functools import cache
from types import ModuleType

import gymnasium

from jaxrl.errors import InputError

GL_ADVICE = (
    "On Debian or Ubuntu: sudo apt-get install libegl1 libopengl0 libegl-mesa0 libgl1-mesa-dri"
)


@cache
def import_envpool() -> ModuleType:
    """Imports EnvPool, and names the GL libraries to install if it lacks them."""
    try:
        if sys.platform == "linux":
            # Without EGL's symbols in view, EnvPool 1.2.5 ends the process at a MuJoCo frame.
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
        import envpool
    except (ImportError, OSError) as error:
        if "GL" not in str(error):
            raise
        raise InputError(f"EnvPool needs the GL libraries ({error}). {GL_ADVICE}") from error
    return envpool


@cache
def families() -> dict[str, str]:
    """Returns each EnvPool id's family, such as "atari" or "mujoco.gym"."""
    specs = import_envpool().registration.registry.specs
    return {env_id: entry[0].removeprefix("envpool.") for env_id, entry in specs.items()}


def gymnasium_ids() -> list[str]:
    """Lists Gymnasium's ids, without those such as Hopper-v3 that it keeps only to raise errors."""
    return [
        env_id
        for env_id, spec in gymnasium.registry.items()
        if not getattr(spec.entry_point, "__name__", "").startswith("_raise_")
    ]


def is_atari(env_id: str) -> bool:
    """Tells whether this is EnvPool's id of an Atari game. Most ids answer without importing it."""
    return env_id.endswith("-v5") and ":" not in env_id and families().get(env_id) == "atari"
