"""Edited copies of EnvPool's MuJoCo models: other physics, or quicker drawing."""

import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from jaxrl.errors import near_matches, require

# Each parameter's range. Far outside, the simulation blows up.
PARAMETERS = {
    "gravity": (-1000, 1000),  # m/s^2; downward with either sign
    "slope": (-90, 90),  # degrees uphill along x, made by tilting gravity
    "friction": (1e-4, 1000),  # the sliding friction of every surface
    "wind": (-1000, 1000),  # m/s along x; it acts through the next two
    "air_density": (0, 1e5),
    "viscosity": (0, 1000),
}


def gym_model(config: Mapping[str, Any]) -> Path:
    """Finds the model file that EnvPool loads for one of Gym's MuJoCo tasks."""
    model = _gym_assets(config) / config["xml_file"]
    patched = model.with_stem(f"{model.stem}_envpool")  # EnvPool prefers its own copy
    return patched if patched.exists() else model


def as_xml_file(model: Path, config: Mapping[str, Any]) -> str:
    """Returns a model's path relative to EnvPool's own models, since it takes no other path."""
    return os.path.relpath(model.resolve(), _gym_assets(config).resolve())


def _gym_assets(config: Mapping[str, Any]) -> Path:
    return Path(config["base_path"], "mujoco/assets_gym")


def require_known(parameters: Mapping[str, Any]) -> None:
    """Refuses MuJoCo parameters that are unknown, out of range or without effect."""
    require(
        not parameters.get("wind") or parameters.get("air_density") or parameters.get("viscosity"),
        "Wind does nothing in a vacuum. Also give air_density (1.2 on Earth) or viscosity.",
    )
    for name, value in parameters.items():
        require(
            name in PARAMETERS,
            f"MuJoCo has no parameter {name!r}.{near_matches(name, PARAMETERS)} "
            f"There are: {', '.join(PARAMETERS)}.",
        )
        low, high = PARAMETERS[name]
        require(
            type(value) in (int, float) and low <= value <= high,
            f"{name} takes a number between {low:g} and {high:g}, not {value!r}.",
        )


def edited_gym(
    config: Mapping[str, Any], parameters: Mapping[str, Any], fast: bool, scratch: Path
) -> dict[str, str]:
    """Writes an edited copy of the task's model to `scratch`, and returns EnvPool's arguments."""
    tree = ElementTree.parse(gym_model(config))
    if parameters:
        _set_physics(tree.getroot(), parameters)
    if fast:
        _drop_effects(tree.getroot())
    tree.write(scratch / "model.xml")
    return {"xml_file": as_xml_file(scratch / "model.xml", config)}


def fast_dm_control(config: Mapping[str, Any], scratch: Path) -> dict[str, str]:
    """Writes DeepMind Control's models without slow effects, and returns EnvPool's arguments.

    The models take their look from two files, so all the rest are links.
    """
    assets = scratch / "mujoco/assets_dmc"
    shutil.copytree(
        Path(config["base_path"], "mujoco/assets_dmc"), assets, copy_function=os.symlink
    )
    for path in assets / "common/visual.xml", assets / "common/materials.xml":
        tree = ElementTree.parse(path)
        _drop_effects(tree.getroot())
        path.unlink()
        tree.write(path)
    return {"base_path": str(scratch)}


def _set_physics(model: ElementTree.Element, parameters: Mapping[str, Any]) -> None:
    require_known(parameters)
    option = _child(model, "option")
    if parameters.keys() & {"gravity", "slope"}:
        own = math.hypot(*map(float, option.get("gravity", "9.81").split()))
        pull, slope = abs(parameters.get("gravity", own)), math.radians(parameters.get("slope", 0))
        option.set("gravity", f"{-pull * math.sin(slope)} 0 {-pull * math.cos(slope)}")
    if "wind" in parameters:
        option.set("wind", f"{parameters['wind']} 0 0")
    for name in parameters.keys() & {"air_density", "viscosity"}:
        option.set(name.removeprefix("air_"), str(parameters[name]))
    if "friction" in parameters:
        for geom in model.iter("geom"):
            _, *others = geom.get("friction", "1").split()
            geom.set("friction", " ".join([str(parameters["friction"]), *others]))


def _drop_effects(model: ElementTree.Element) -> None:
    """Removes shadows, antialiasing and reflections: nine tenths of a software frame's time."""
    _child(_child(model, "visual"), "quality").attrib.update(shadowsize="0", offsamples="0")
    for material in model.iter("material"):
        material.set("reflectance", "0")


def _child(parent: ElementTree.Element, tag: str) -> ElementTree.Element:
    found = parent.find(tag)
    return ElementTree.SubElement(parent, tag) if found is None else found
