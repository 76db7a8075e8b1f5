"""Whether a config may resume, extend or replace the run in a folder. Nothing here writes."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.config import Config
from jaxrl.core import Spec
from jaxrl.envs import ids
from jaxrl.errors import require
from jaxrl.runs import agent_names, stored
from jaxrl.runs.checkpoints import Checkpoints, Record, latest_record
from jaxrl.runs.code import Code
from jaxrl.runs.command import Command
from jaxrl.runs.folder import read_manifest
from jaxrl.runs.identity import (
    AGENT,
    SOURCE,
    SOURCE_METHOD,
    Identity,
    changed_settings,
    differences,
    identity_of,
    stored_identity,
)
from jaxrl.runs.logs import has_rows
from jaxrl.runs.migrations import keep_earlier_task
from jaxrl.user_code.names import ANONYMOUS


class Continuation(NamedTuple):
    """How a config goes on with a folder's run."""

    config: Config[Any]  # with the stored values for what it leaves open
    so_far: Identity
    edits: list[str]  # the modules that have changed since the run last trained


def has_progress(folder: Path) -> bool:
    """Whether there is a run to resume. A start that failed before it logged anything is none."""
    return any(Checkpoints(folder).steps()) or has_rows(folder)


def as_it_began(
    run_dir: Path, config: Config[Any], command: Command | None
) -> tuple[Config[Any], Command | None]:
    """Resolves a config on the defaults with which the folder's run began."""
    manifest = read_manifest(run_dir)
    command = command and command.as_it_began(run_dir)
    config = command.config if command else config
    if not manifest.starts[0].code:
        config = keep_earlier_task(config, manifest.config)
    return ids.resolve(config), command


def kept_values(began: Config[Any], asked: Config[Any]) -> str:
    """Lists the settings in which `as_it_began` has kept other values than today's defaults."""
    return "".join(str(x) for x in changed_settings(began, asked) if x.name != "action-masks")


def continued(run_dir: Path, config: Config[Any], spec: Spec, code: Code) -> Continuation:
    """Checks that a config describes the folder's run. Only its code may have changed.

    An unset `schedule_steps` or `keep_checkpoints` takes the stored value.
    """
    manifest, agent = read_manifest(run_dir), agent_names.name_of(type(config.agent))
    require(
        manifest.agent == agent,
        f"{run_dir} holds a run of the agent {manifest.agent}, not {agent}. "
        "Choose another --run-dir.",
    )
    before, record = (
        stored.config_from(run_dir, manifest.config, type(config.agent)),
        latest_record(run_dir),
    )
    config = replace(
        config,
        schedule_steps=config.schedule_steps or before.schedule_steps,
        keep_checkpoints=config.keep_checkpoints or before.keep_checkpoints,
    )
    so_far = stored_identity(run_dir, record.step, type(config.agent), manifest)
    asked = identity_of(config, spec.masked, code)
    # A resume needs no --init-from.
    kept = {k: x for k, x in so_far.inputs.items() if k in (SOURCE, SOURCE_METHOD)}
    asked = replace(asked, inputs=kept | asked.inputs)
    found = differences(replace(so_far, code=so_far.code[-1:]), asked)
    changes = [str(x) for x in found if x.kind == "setting"]
    require(
        not changes,
        f"{run_dir} holds a run that learns something else:{''.join(changes)}\n"
        "Give the folder's values to resume it, or choose another --run-dir.",
    )
    stored.require_spaces(run_dir, manifest.spec, spec)
    for flag in (x.name for x in found if x.kind == "input"):
        require(
            False,
            f"{run_dir} holds a run that started from another --{flag}. Choose another --run-dir"
            + (", or leave the flag out to resume." if flag == SOURCE else "."),
        )
    _require_learning(run_dir, before, config, record)
    return Continuation(config, so_far, [x.name for x in found if x.kind == "code"])


def _require_learning(run_dir: Path, before: Config[Any], config: Config[Any], at: Record) -> None:
    """Refuses a larger budget whose new part would be trained at a learning rate of 0."""
    decays = getattr(config.agent, "learning_rate_schedule", "linear") == "linear"
    end = config.schedule_horizon
    if config.total_episodes:
        past = (
            config.total_episodes > max(before.total_episodes or 0, at.episodes) and at.step >= end
        )
    else:
        past = config.last_step > max(before.last_step, end, at.step)
    require(
        not (past and decays and getattr(config.agent, "final_fraction", 1) == 0),
        f"The learning rate of {run_dir} falls to 0 at step {end:,}, so a larger budget would "
        "learn nothing more. Train a longer run in another --run-dir, which --init-from can start "
        "from this one.",
    )


def require_replaceable(run_dir: Path, config: Config[Any]) -> None:
    """Refuses --fresh at a run of another agent or environment, which is likely a slip."""
    manifest = read_manifest(run_dir)
    before = {AGENT: manifest.agent, "env": manifest.config.get("env")}
    now = {AGENT: agent_names.name_of(type(config.agent)), "env": config.env}
    for difference in differences(Identity(before), Identity(now)):
        require(
            all(str(x).startswith(ANONYMOUS) for x in difference.values),  # an edit renames those
            f"--fresh would delete another agent's or environment's run in {run_dir}:{difference}"
            "\nChoose another --run-dir, or remove that folder yourself.",
        )


def describe_edits(modules: list[str]) -> str:
    """Says that these modules were edited, as the start of a sentence."""
    return f"{', '.join(modules)} {'has' if len(modules) == 1 else 'have'} been edited"
