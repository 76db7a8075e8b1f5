"""All that is known of earlier formats: how what they stored is read as today's.

Nothing else looks at a format's version. A stored config never takes a class's default, so
defaults are free to change, and a new field of a config needs an entry in `IMPLIED`.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from jaxrl.config import Config
from jaxrl.core import State
from jaxrl.envs import ids, task_defaults
from jaxrl.envs.make import interface_of
from jaxrl.envs.task import Task
from jaxrl.spaces.shapes import image_axes, is_under
from jaxrl.user_code.values import read_options

# What a run trained with if it was stored without a field, by the field's class. No entry changes.
IMPLIED: dict[str, dict[str, Any]] = {
    # Format 1 lacks these.
    "Task": {
        "env_param": (),
        "action_masks": "auto",
        "actor_keys": (),
        "critic_keys": (),
        "log_info": (),
    },
    "Config": {"half_pools": False},
    "TransformConfig": {"tables_as_images": False},
    "NetworkConfig": {"torso_option": ()},
    "DQNConfig": {
        "categorical": False,
        "support": {"atoms": 51, "low": -10.0, "high": 10.0},
        "noisy": False,
        "noisy_std": 0.5,
        "munchausen": False,
        "munchausen_weight": 0.9,
        "munchausen_temperature": 0.03,
    },
    # Release 0.1 lacks the later ones of each of these in both formats.
    "NormaliseConfig": {"min_std": 0.0, "max_return": None, "damp_rare": False},
    "CriticConfig": {"final_fraction": 1.0, "critic_norm": "same", "actor_rate_share": 1.0},
    "ReplayConfig": {
        "hindsight": "off",
        "hindsight_share": 0.8,
        "warm_up_noise": "fresh",
        "dataset_share": 0.5,
        "sequence_length": 16,
        "burn_in": 8,
        "final_importance_exponent": 1.0,
    },
    # And all of these.
    "PPOConfig": {"held_noise_steps": 0},
    "OptimiserConfig": {"optimiser": "adam", "weight_decay": None},
}
_EARLIER_WITH_CRITICS = {
    "agent.discount": 0.99,
    "agent.critic-norm": "same",
    "agent.actor-rate-share": 1.0,
    "agent.replay.warm-up-noise": "fresh",
    "agent.normalise.damp-rare": False,
}
# The experiments' defaults in release 0.1, where today's differ.
EARLIER_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo_control": {
        "agent.discount": 0.99,
        "agent.gae-lambda": 0.95,
        "agent.initial-log-std": -0.7,
        "agent.held-noise-steps": 0,
        "agent.entropy-weight": 0.0,
        "agent.normalise.damp-rare": False,
    },
    "ppo_atari": {
        "agent.learning-rate": 3e-4,
        "agent.learning-rate-schedule": "adaptive",
        "agent.final-fraction": 0.0,
    },
    "sac_control": _EARLIER_WITH_CRITICS,
    "td3_control": _EARLIER_WITH_CRITICS,
    "ddpg_control": _EARLIER_WITH_CRITICS,
    "xqc_control": {"agent.replay.warm-up-noise": "fresh"},
    "sac_her": {
        "agent.n-steps": 1,
        "agent.final-fraction": 1.0,
        "agent.target-rate": 0.02,
        "agent.temperature": 0.05,
        "agent.learn-temperature": True,
        "agent.network.hidden-sizes": (128, 128),
        "agent.replay.batch-size": 128,
        "agent.replay.prioritised": False,
    },
}
_SIGNS = {
    "NormaliseConfig": "observations",
    "ReplayConfig": "steps_per_update",
    "PPOConfig": "clip_schedule",
    "CriticConfig": "num_critics",
}
_VIZDOOM = re.compile(
    "(D1Basic|D2Navigation|D3Battle|D4Battle2|Basic(Audio|Notifications)?|Cig|DeadlyCorridor"
    "|Deathmatch|DefendThe(Center|Line)|HealthGathering(Supreme)?|MultiDuel|MyWayHome"
    "|PredictPosition|(Rocket|Simpler)Basic|TakeCover|VizdoomCustom)-v1"
)
_MOMENTS = {"mu", "nu"}  # the fields of optax's states that have the parameters' shape


def with_implied(values: Any, kind: type, agent: type = dict) -> Any:
    """Fills in what a stored config of class `kind` lacks. An unknown `agent` is dict."""
    if not isinstance(values, dict):
        return values
    if kind is dict:
        return _with_implied_in_a_fork(IMPLIED["OptimiserConfig"] | values)
    for owner in (x.__name__ for x in kind.__mro__ if x.__module__.startswith("jaxrl.")):
        values = IMPLIED.get(owner, {}) | values
    parts = {x.name: type(x.default) for x in fields(kind)} if is_dataclass(kind) else {}
    parts = {k: x for k, x in parts.items() if is_dataclass(x)} | {"agent": agent}
    return {k: with_implied(x, parts[k]) if k in parts else x for k, x in values.items()}


def _with_implied_in_a_fork(values: dict[str, Any]) -> dict[str, Any]:
    """Its classes are not imported, so each is known by one of its fields."""
    for owner in (name for name, sign in _SIGNS.items() if sign in values):
        values = IMPLIED[owner] | values
    return {k: _with_implied_in_a_fork(x) if isinstance(x, dict) else x for k, x in values.items()}


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Converts the config.json of release 0.1, which has no `starts`."""
    config, spec = manifest["config"], manifest["spec"]
    _upgrade_task(config, spec, manifest["format_version"])
    if manifest["format_version"] == 1:  # it names no preset
        manifest["defaults"] = {"name": None, "config": config}
    return manifest | {"starts": [{x: manifest[x] for x in ("device", "versions", "git_commit")}]}


def upgrade_export(about: dict[str, Any]) -> dict[str, Any]:
    """Converts an export's about.json."""
    _upgrade_task(task := about.get("task", {}), about.get("spec", {}), about.get("format_version"))
    return about | {"task": with_implied(task, Task)}


def upgrade_demonstrations(task: dict[str, Any]) -> None:
    """Makes the task of a demonstrations.json say which option it was recorded with."""
    if (option := _earlier_option(str(task.get("env")))) and "env-option" in task:
        options = read_options([option]) | dict(task["env-option"])
        task["env-option"] = sorted(map(list, options.items()))


def keep_earlier_task(config: Config[Any], stored: Mapping[str, Any]) -> Config[Any]:
    """Gives a resume of release 0.1 the stored values that may have been its defaults."""
    return replace(
        config,
        action_masks="off" if stored.get("action_masks") == "off" else config.action_masks,
        actor_keys=config.actor_keys or stored.get("actor_keys", ()),
        env_option=task_defaults.kept(stored.get("env_option", ()), config) + config.env_option,
    )


def is_its_preset(
    experiment: str,
    stored: Mapping[str, Any],
    preset: Mapping[str, Any],
    rivals: Iterable[Any],
    typed: Any,
) -> bool:
    """Whether a run of format 1, which names no preset, is closer to `preset` than to its rivals.

    All are settings by flag. Those in which the `typed` command departs from `preset` do not count,
    and those whose default has since changed only break a tie.
    """
    flags = {x for x in preset if x != "env" and typed[x] == preset[x]}
    # A fork may have started from any experiment's defaults.
    steady = flags.difference(EARLIER_DEFAULTS.get(experiment) or chain(*EARLIER_DEFAULTS.values()))
    own, *others = (
        [sum(stored[x] != one[x] for x in counted) for counted in (steady, flags)]
        for one in (preset, *rivals)
    )
    return own <= min(others, default=own)


def earlier_interface(task: Task, is_trusted: bool) -> dict[str, str]:
    """Release 0.1 stored no interface, so the environment is opened, if its code is trusted."""
    return interface_of(ids.resolve(task)).describe() if is_trusted else {}


def upgrade_source(agent: str, state: State) -> State:
    """Empties the statistics of returns in a clone, where release 0.1 counted each return as 0."""
    if agent != "bc":
        return state
    return state._replace(policy=state.policy._replace(returns=state.policy.returns.empty()))


def _upgrade_task(task: dict[str, Any], spec: Mapping[str, Any], version: int | None) -> None:
    if version == 1:
        _upgrade_version_1(task, spec)
    _pin_earlier_defaults(task, spec)


def _upgrade_version_1(task: dict[str, Any], spec: Mapping[str, Any]) -> None:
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


def _pin_earlier_defaults(task: dict[str, Any], spec: Mapping[str, Any]) -> None:
    """Makes a stored task say what it trained with, where release 0.2 has another default."""
    env, options = str(task.get("env")), task.get("env_option", [])
    if (option := _earlier_option(env)) and isinstance(options, list):
        key = option.partition("=")[0]
        if not any(str(x).partition("=")[0].strip() == key for x in options):
            task["env_option"] = [option, *options]
    # Masks are now found in more places, and in EnvPool's Taxi.
    may_have_one = ":" in env or task.get("backend") == "gymnasium" or env.startswith("Taxi")
    if may_have_one and not spec.get("masked") and spec.get("action", {}).get("type") != "Box":
        task["action_masks"] = "off"


def _earlier_option(env: str) -> str | None:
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
