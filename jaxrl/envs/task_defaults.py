"""The options that some suites need for their tasks to be the ones that papers report on."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from jaxrl.envs.envpool.registry import families
from jaxrl.envs.task import Task
from jaxrl.user_code.values import read_options

AnyTask = TypeVar("AnyTask", bound=Task)

OPTIONS = {
    "mujoco.metaworld": "partially_observable=false",  # or the goal is hidden
    "vizdoom": "use_combined_action=true",  # or each button is a continuous action
    "minatar": "sticky_actions=0.1",  # MinAtar's own protocol, without which games repeat
}
KEYS = read_options(OPTIONS.values()).keys()


def with_defaults(task: AnyTask) -> AnyTask:
    """A resolved task with any option that its suite needs, unless it sets that itself."""
    family = families().get(task.env) if task.backend == "envpool" else None
    if task.env.startswith("gymnax/") and task.env.endswith("-MinAtar"):
        family = "minatar"
    options = [OPTIONS[family]] if family in OPTIONS else []
    return replace(task, env_option=kept(options, task) + tuple(task.env_option))


def kept(options: Iterable[str], task: Task) -> tuple[str, ...]:
    """Selects the `options` whose keys are in `KEYS`, and which the task does not set itself."""
    open_keys = KEYS - task.options.keys() - task.parameters.keys()
    return tuple(x for x in options if x.partition("=")[0].strip() in open_keys)
