"""Finds the code from outside jaxrl that a stored config names, which only --trust may run."""

from pathlib import Path
from typing import Any

from jaxrl.config import Config
from jaxrl.envs.task import Task
from jaxrl.errors import require
from jaxrl.runs import agent_names, folder
from jaxrl.runs.stored import by_flag, config_from

_PROGRAM_OPTIONS = "vzd_path", "game_args", "cfg_path", "lmp_save_dir"  # VizDoom's


def load_config(run_dir: Path, trust: bool) -> Config[Any]:
    """Reads a run's config, to play its policy. Code from outside jaxrl needs `trust`."""
    manifest = folder.read_manifest(run_dir)
    require_trust(run_dir, trust, *_named_code(manifest))
    return config_from(
        run_dir, _for_playing(manifest.config), agent_names.class_named(manifest.agent)
    )


def needs_trust(run_dir: Path) -> bool:
    """Whether loading the run would run code from outside jaxrl."""
    return bool(_outside(*_named_code(folder.read_manifest(run_dir))))


def _named_code(manifest: folder.Manifest) -> tuple[object, ...]:
    fork = manifest.agent if manifest.agent not in agent_names.BUILT_IN else None
    programs = program_options(manifest.config.get("env_option"))
    modules = agent_code(_for_playing(manifest.config))
    return manifest.config.get("env"), manifest.config.get("wrapper"), fork, *programs, *modules


def of_task(task: Task) -> set[str]:
    """The code from outside jaxrl that opening a task's environment runs."""
    return set(_outside(task.env, task.wrapper, *program_options(task.env_option)))


def _for_playing(config: dict[str, Any]) -> dict[str, Any]:
    """Playing needs no optimiser, so one that is named as code gives way to one without state."""
    agent = config.get("agent")
    if not (isinstance(agent, dict) and ":" in str(agent.get("optimiser"))):
        return config
    return config | {"agent": agent | {"optimiser": "sgd"}} if "weight_decay" in agent else config


def agent_code(config: dict[str, Any]) -> list[str]:
    """Returns the users' torsos, cells and optimisers that a config names."""
    kinds = "torso", "memory", "optimiser"
    named = (x for flag, x in by_flag(config).items() if flag.endswith(kinds))
    return [x for x in named if isinstance(x, str) and ":" in x]


def program_options(options: object) -> list[str]:
    """Returns the --env-options that make a simulator start a program or write to a path."""
    given = options if isinstance(options, list | tuple) else []
    return [str(x) for x in given if str(x).partition("=")[0].strip() in _PROGRAM_OPTIONS]


def _outside(env: object, *others: object) -> list[str]:
    return [str(name) for name in (*others, ":" in str(env) and env) if name]


def require_trust(source: Path, trust: bool, env: object, *others: object) -> None:
    """Raises if `source` names code from outside jaxrl and `trust` is not set.

    Importing a module runs it, so one that only a file names needs the user's consent.
    """
    named = _outside(env, *others)
    require(
        trust or not named,
        f"{source} needs code from outside jaxrl: {', '.join(named)}. Add --trust to import it, "
        "or in Python trust=True.",
    )
