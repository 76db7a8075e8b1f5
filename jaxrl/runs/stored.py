"""Writes a config to a run folder, reads it back, and checks that a resume matches it."""

import os
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import jax
import msgspec
import numpy as np

from jaxrl.config import Config, HostsConfig, Operation, ReplayPlace, config_type
from jaxrl.core import Spec
from jaxrl.errors import InputError, require
from jaxrl.ops import switch
from jaxrl.runs import agent_names, folder
from jaxrl.runs.files import damaged

T = TypeVar("T")


def checked(config: Any, shape: type[T]) -> T:
    """Validates a config's types, and returns it as it would read back from config.json."""
    try:
        values = msgspec.to_builtins(config, enc_hook=_plain)
        with suppress(msgspec.ValidationError):
            return msgspec.convert(values, shape)
        return msgspec.convert(jax.tree.map(_whole, values), shape)
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(f"The config is not valid: {error}.") from error


def _whole(value: Any) -> Any:
    """Turns a whole float into an int, since scripts write 4e3 for 4000."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _plain(value: Any) -> Any:
    """Converts the paths and NumPy scalars that scripts pass to strings and numbers."""
    return value.item() if isinstance(value, np.generic) else os.fspath(value)


def continued(
    run_dir: Path, config: Config[Any], spec: Spec, inputs: dict[str, str]
) -> Config[Any]:
    """Returns the config with which to resume the folder's run.

    An unset `schedule_steps` or `keep_checkpoints` takes the stored value. Raises if the agent, a
    learning setting, the spaces or an input file differs from the run's.
    """
    manifest, agent = folder.read_manifest(run_dir), agent_names.name_of(type(config.agent))
    require(
        manifest.agent == agent,
        f"{run_dir} holds a run of the agent {manifest.agent}, not {agent}. "
        "Choose another --run-dir.",
    )
    stored = config_from(run_dir, manifest.config, type(config.agent))
    config = replace(
        config,
        schedule_steps=config.schedule_steps or stored.schedule_steps,
        keep_checkpoints=config.keep_checkpoints or stored.keep_checkpoints,
    )
    _require_same_learning(run_dir, stored, config)
    require_spaces(run_dir, manifest.spec, spec)
    for flag, fingerprint in inputs.items():
        require(
            manifest.inputs.get(flag) == fingerprint,
            f"{run_dir} holds a run that started from another --{flag}. Choose another --run-dir"
            + (", or leave the flag out to resume." if flag == "init-from" else "."),
        )
    return config


def seeing_as_before(run_dir: Path, config: Config[Any]) -> Config[Any]:
    """Where a config leaves masks and the actor's keys open, takes those of the folder's run."""
    before = folder.read_manifest(run_dir).config
    masks = "off" if before.get("action_masks") == "off" else config.action_masks
    keys = config.actor_keys or before.get("actor_keys", ())
    return replace(config, action_masks=masks, actor_keys=keys)


def write_config(
    run_dir: Path,
    config: Config[Any],
    spec: Spec,
    device: str,
    inputs: dict[str, str],
    defaults: folder.Defaults | None,
    replay_on: ReplayPlace,
) -> None:
    """Writes config.json, without paths or addresses, so the folder can be moved and shared."""
    folder.write_manifest(
        run_dir,
        folder.Manifest(
            agent=agent_names.name_of(type(config.agent)),
            config=asdict(_portable(config)),
            defaults=defaults,
            spec=spec_as_json(spec),
            device=device,
            cpu_kernel=switch.uses_kernel(),
            replay_on=replay_on,
            versions=folder.package_versions(),
            git_commit=folder.git_commit(),
            inputs=inputs,
        ),
    )


def shared_flags(config: Config[Any]) -> dict[str, Any]:
    """Returns the flags that must be the same on every host of a run."""
    return by_flag(
        asdict(replace(_portable(config), xla_threads=None, env_threads=None, env_workers=0))
    )


def _portable(config: Config[Any]) -> Config[Any]:
    paths: dict[str, Any] = dict.fromkeys(("run_dir", "demonstrations", "init_from"))
    return replace(config, **paths, hosts=HostsConfig(), fresh=False)


def require_spaces(source: Path, before: dict[str, Any], spec: Spec) -> None:
    """Raises unless the spaces of `spec` equal the stored ones, `before`."""
    require(
        before == (now := spec_as_json(spec)),
        f"The environment has changed since {source} was trained. Its spaces were {before}, and "
        f"are now {now}. Restore the environment, or train a new run.",
    )


def spec_as_json(spec: Spec) -> dict[str, Any]:
    """Returns the spaces as JSON values, with any mask and any choice of keys."""
    spaces = jax.tree.map(
        lambda space: {"type": type(space).__name__} | asdict(space),
        {"obs": spec.obs, "action": spec.action},
    )
    uses = {
        x: getattr(spec, x) for x in ("masked", "actor_keys", "critic_keys") if getattr(spec, x)
    }
    return dict(msgspec.json.decode(msgspec.json.encode(spaces | uses)))


def spaces_alone(spec: dict[str, Any]) -> dict[str, Any]:
    """The observations and actions of a stored spec, whoever reads them and with any mask."""
    return {name: spec.get(name) for name in ("obs", "action")}


def config_from(run_dir: Path, values: dict[str, Any], agent_class: type) -> Config[Any]:
    """Builds a config from the values in the folder's config.json."""
    try:
        return msgspec.convert(values, config_type(agent_class))
    except (msgspec.ValidationError, InputError) as error:
        raise damaged(run_dir / folder.CONFIG_FILE, error) from error


def _require_same_learning(run_dir: Path, stored: Config[Any], asked: Config[Any]) -> None:
    changes = learning_changes(stored, asked).values()
    require(
        not changes,
        f"{run_dir} holds a run that learns something else:{''.join(changes)}\n"
        "Give the folder's values to resume it, or choose another --run-dir.",
    )


def learning_changes(stored: Config[Any], asked: Config[Any]) -> dict[str, str]:
    """Returns each flag that differs and affects learning, with a line that gives both values."""
    before, now = _learning_flags(stored), _learning_flags(asked)
    return {
        flag: f"\n  --{flag}: {before.get(flag)} in the folder, {now.get(flag)} now"
        for flag in now | before
        if before.get(flag) != now.get(flag)
    }


def learning_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that affect learning: all but those that may change on a resume."""
    operating = {field.name for field in fields(Operation)}
    return {name: value for name, value in config.items() if name not in operating}


def _learning_flags(config: Config[Any]) -> dict[str, Any]:
    learning = learning_fields(asdict(config))
    learning["env_option"] = sorted(config.options.items())
    learning["env_param"] = sorted(config.parameters.items())
    return by_flag(learning)


def by_flag(config: dict[str, Any]) -> dict[str, Any]:
    """Flattens nested settings to JSON values, keyed by their command-line names."""
    plain = msgspec.json.decode(msgspec.json.encode(config))
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").replace("_", "-"): value
        for path, value in jax.tree.leaves_with_path(plain, lambda x: not isinstance(x, dict))
    }
