"""Converts what earlier format versions stored to the current format."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.spaces.shapes import image_axes, is_under

_VIZDOOM = re.compile(
    "(D1Basic|D2Navigation|D3Battle|D4Battle2|Basic(Audio|Notifications)?|Cig|DeadlyCorridor"
    "|Deathmatch|DefendThe(Center|Line)|HealthGathering(Supreme)?|MultiDuel|MyWayHome"
    "|PredictPosition|(Rocket|Simpler)Basic|TakeCover|VizdoomCustom)-v1"
)
_MOMENTS = {"mu", "nu"}  # the fields of optax's states that have the parameters' shape


def upgrade_task(task: dict[str, Any], spec: Mapping[str, Any]) -> None:
    """Sets the fields that a version 1 task needs to behave as it did."""
    entries = {key: x for key, x in spec.get("obs", {}).items() if isinstance(x, dict)}
    # It took each entry of a Dict for an image if it had the shape of one.
    images = [x for x in entries.values() if image_axes(tuple(x.get("shape", ())))]
    if len(images) > 1 and isinstance(task.get("transform"), dict):
        task["transform"].setdefault("tables_as_images", True)
    # It knew no masks, and its actor read everything.
    if "action_mask" in entries or task.get("backend") == "gymnasium":
        task.setdefault("action_masks", "off")
    if any(is_under(key, "privileged_state") for key in entries):
        task.setdefault("actor_keys", sorted(entries))


def pin_earlier_defaults(task: dict[str, Any], spec: Mapping[str, Any]) -> None:
    """Makes a stored task say what it trained with, where release 0.2 has another default."""
    env, options = str(task.get("env")), task.get("env_option", [])
    if (option := earlier_option(env)) and isinstance(options, list):
        key = option.partition("=")[0]
        if not any(str(x).partition("=")[0].strip() == key for x in options):
            task["env_option"] = [option, *options]
    # Masks are now found in more places, and in EnvPool's Taxi.
    may_have_one = ":" in env or task.get("backend") == "gymnasium" or env.startswith("Taxi")
    if may_have_one and not spec.get("masked") and spec.get("action", {}).get("type") != "Box":
        task["action_masks"] = "off"


def earlier_option(env: str) -> str | None:
    """The value that an environment's option had before `task_defaults` gave it another."""
    if env.startswith("MetaWorld/"):
        return "partially_observable=true"
    if env.startswith("gymnax/") and env.endswith("-MinAtar"):
        return "sticky_actions=0"
    return "use_combined_action=false" if _VIZDOOM.fullmatch(env) else None


def split_optimiser_vectors(stored: Mapping[str, Any], needed: Mapping[str, Any]) -> dict[str, Any]:
    """Splits version 1's flat optimiser moments into one array for each parameter.

    Version 1 kept each moment of a small network's optimiser as one vector. Both arguments map
    dotted paths to arrays. The vector's order is that of the leaves in `needed`.
    """
    arrays = dict(stored)
    for name, vector in stored.items():
        if name.rpartition(".")[2] in _MOMENTS and np.ndim(vector) == 1:
            leaves = {path: x for path, x in needed.items() if f"{path}.".startswith(f"{name}.")}
            ends = np.cumsum([0, *(leaf.size for leaf in leaves.values())])
            if leaves and ends[-1] == len(vector):
                for (path, leaf), part in zip(
                    leaves.items(), np.split(vector, ends[1:-1]), strict=True
                ):
                    arrays[path] = part.reshape(leaf.shape)
    return arrays
