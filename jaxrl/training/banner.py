"""The lines with which a run says what it is about to train."""

import math
from typing import Any

import jax

from jaxrl import auto
from jaxrl.config import Config
from jaxrl.core import Box, PyTree, Spec
from jaxrl.envs import ids
from jaxrl.ops import switch
from jaxrl.spaces.shapes import image_axes, select
from jaxrl.training.setup import Setup

SMALLEST_IMAGE = 32 * 32  # pixels. An MLP copes with a small grid
FEWEST_ROWS = 512  # of a gradient step on each accelerator, for sharing to be worth an all-reduce


def banner(setup: Setup, config: Config[Any]) -> list[str]:
    """Names the device, the environment, its spaces and the network, with any advice."""
    spec, network = setup.spec, getattr(config.agent, "network", None)
    copies = "" if config.total_updates else f"{config.num_envs} x "
    lines = [
        f"Device: {setup.mesh}",
        *advice(setup),
        f"Environment: {copies}{ids.describe(config)}",
        f"Observations: {_described(spec.obs)}. Actions: {_described(spec.action)}",
    ]
    if spec.takes_turns:
        lines.append(
            "Players: 2 in turns. A step is a move, and a training return the first mover's."
        )
    if setup.interface.agents:
        lines.append(
            f"Agents: {spec.agents} with one policy. A step of the environment counts "
            f"{spec.agents} steps, whoever is present, and a return is the sum of their rewards."
        )
    if chosen := auto.choices(config.agent, spec):
        flags = (f"--agent.{name.replace('_', '-')} {value}" for name, value in chosen.items())
        lines.append(f"Chosen for this task: {' '.join(flags)}")
    if setup.dataset:
        share = setup.dataset_share("host")
        own = share and share.buffer.config.batch_size // setup.hosts.count
        part = f", for {share.size / own:.0%} of each batch" if share and own else ""
        lines.append(f"Data set: {setup.dataset.describe()}{part}")
    if config.init_from:
        lines.append(f"It starts from step {setup.given[1]:,} of {config.init_from}.")
    if spec.actor_keys:
        lines.append(f"The actor reads only: {', '.join(spec.actor_keys)}")
    if count := _parameters(setup.template.policy):
        lines.append(f"Network: {_layers(network)}{count:,} parameters in the policy")
    if getattr(network, "torso", None) == "mlp" and (shape := _image_in(spec)):
        lines.append(
            f"Warning: an image of {' x '.join(map(str, shape))} is flattened into an MLP. For "
            "convolutions, use --agent.network.torso nature, or an experiment for pixels."
        )
    if config.total_episodes or config.last_step > config.schedule_horizon:
        lines.append(
            f"Schedules end at step {config.schedule_horizon:,} and then hold their last value. "
            "A learning rate that falls to 0 learns nothing after that."
        )
    return lines


def advice(setup: Setup) -> list[str]:
    """What a user should know about the use of accelerators."""
    mesh, plan = setup.mesh, setup.plan
    if switch.on_cpu() or setup.seeds > 1 or plan.restarts:
        return []
    rows = plan.replay.batch_size if plan.replay else setup.rollout_steps // plan.minibatches
    if mesh.size > 1 and rows < mesh.size * FEWEST_ROWS:
        return [
            f"Warning: {mesh.size} devices share gradient steps of {rows:,} rows. With under "
            f"{FEWEST_ROWS} rows each, one alone is likely faster. Use larger batches, or "
            "give each device a run of its own with jaxrl sweep."
        ]
    here = mesh.size + mesh.idle
    if mesh.idle and not setup.config.devices and rows >= here * FEWEST_ROWS:
        return [f"The batches are large enough for all devices here. Try --devices {here}."]
    return []


def _described(space: Any) -> str:
    if isinstance(space, dict):
        return ", ".join(f"{key} ({_described(x)})" for key, x in space.items())
    parts = [f"a choice of {' x '.join(map(str, space.sizes))}"] if space.sizes else []
    if space.continuous:
        shape = space.shape if isinstance(space, Box) and space.shape else (space.continuous,)
        kind = "byte" if space.dtype == "uint8" else "float"
        parts.append(f"{' x '.join(map(str, shape))} {kind}{'s' * (space.continuous > 1)}")
    return " and ".join(parts)


def _layers(network: Any) -> str:
    """A fork's config may have no `network`, or one of another kind."""
    parts = [getattr(network, "torso", None)]
    if sizes := getattr(network, "hidden_sizes", ()):
        parts.append(f"layers of {' '.join(map(str, sizes))}")
    parts.append(getattr(network, "memory", None))
    return "".join(f"{part}, " for part in parts if part not in (None, "none"))


def _parameters(policy: PyTree) -> int:
    """Counts what lies under Flax's "params", and so no running statistics."""
    leaves = jax.tree.leaves_with_path(policy)
    return sum(x.size for path, x in leaves if "params" in jax.tree_util.keystr(path))


def _image_in(spec: Spec) -> tuple[int, ...] | None:
    for space in jax.tree.leaves(select(spec.obs, spec.actor_keys)):
        axes = isinstance(space, Box) and image_axes(space.shape)
        if axes and math.prod(space.shape[axis] for axis in axes) >= SMALLEST_IMAGE:
            return space.shape
    return None
