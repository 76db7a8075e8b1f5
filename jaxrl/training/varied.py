"""Runs that train in one program although some of their agents' floats differ.

Those floats travel with each run's policy, so the axis of the seeds maps over them too. They are
taken off before a checkpoint is saved.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxrl.config import Config
from jaxrl.core import AgentConfig, Array, Metrics, Plan, PyTree, Spec, State, TimeStep, Trajectory
from jaxrl.errors import InputError, require
from jaxrl.runs.stored import by_flag

_OWN = "seed", "run-dir", "experiment"


def shared_settings(config: Config[Any]) -> dict[str, Any]:
    """The flags that must be equal for runs to train together. Of a float, only that it is one."""
    flags = {flag: value for flag, value in by_flag(asdict(config)).items() if flag not in _OWN}
    floats = dict.fromkeys(map(_flag, _floats(config.agent)), "a float")
    return {"agent": type(config.agent).__qualname__} | flags | floats


def obstacles_to_sharing(config: Config[Any], hosts: int = 1) -> list[str]:
    """Names whatever needs a process for each run."""
    obstacles = {
        "--lag": config.lag,
        "--actors": config.actors > 1,
        "several devices": (config.devices or 1) > 1 or config.actor_devices,
        "several hosts": hosts > 1,
        "--total-episodes": config.total_episodes,
    }
    return [name for name, present in obstacles.items() if present]


def varied_fields(configs: Sequence[Config[Any]], spec: Spec) -> tuple[str, ...]:
    """The agent's floats that differ, by their dotted names. Raises if anything else does."""
    first, *others = map(shared_settings, configs)
    for other in others:
        differing = [f"--{flag}" for flag in first | other if first.get(flag) != other.get(flag)]
        require(
            not differing,
            "Runs that train together may differ in their seeds and their agent's floats, and not "
            f"in {', '.join(differing)}. Train them apart.",
        )
    floats = [_floats(config.agent) for config in configs]
    varied = tuple(name for name in sorted(floats[0]) if len({x[name] for x in floats}) > 1)
    require(
        not varied or len({config.agent.build(spec).plan for config in configs}) == 1,
        "Runs that train together must share their replay's and evaluation's settings. Train them "
        "apart.",
    )
    return varied


class Policy(NamedTuple):
    """One run's floats, and its agent's policy."""

    values: dict[str, Any]
    agent: PyTree


@dataclass(frozen=True)
class Varied:
    """An agent that builds itself anew, while it is traced, from the floats in its policy."""

    config: AgentConfig
    spec: Spec
    plan: Plan
    names: tuple[str, ...]

    def values_of(self, config: AgentConfig) -> dict[str, Any]:
        """One run's floats."""
        return {name: np.float32(x) for name, x in _floats(config).items() if name in self.names}

    def init(self, key: Array, values: dict[str, Any] | None = None) -> State:
        """The state of an ordinary agent with these floats."""
        return self._call(values or {}, "init", key)

    def init_carry(self, policy: Policy, env_ids: Array, key: Array) -> PyTree:
        """The agent's carry."""
        return self._call(policy.values, "init_carry", policy.agent, env_ids, key)

    def act(
        self, policy: Policy, carry: PyTree, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """The agent's actions."""
        return self._call(policy.values, "act", policy.agent, carry, step, key, explore=explore)

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, Array | None]:
        """The agent's update."""
        values, policy = state.policy
        learn = partial(self._call, values, "learn")
        (policy, learner), metrics, errors = learn(
            State(policy, state.learner), batch, progress, key
        )
        return State(Policy(values, policy), learner), metrics, errors

    def _call(self, values: dict[str, Any], method: str, *arguments: Any, **keywords: Any) -> Any:
        config = self.config
        for name, value in values.items():
            config = _with(config, name, value)
        try:
            return getattr(config.build(self.spec), method)(*arguments, **keywords)
        except (TypeError, AttributeError) as error:  # JAX's about tracers are TypeErrors
            cause = error
        # A fault of the agent's own shows with plain numbers too.
        getattr(self.config.build(self.spec), method)(*arguments, **keywords)
        flags = ", ".join(f"--{_flag(name)}" for name in values)
        raise InputError(
            f"This agent needs a plain number for one of {flags}, so it cannot differ between "
            f"runs that train together. Train them apart. ({str(cause).splitlines()[0]})"
        ) from cause


def _floats(config: Any) -> dict[str, float]:
    """The float fields of a dataclass and of those within it, by their dotted names."""
    floats = {}
    for field in fields(config):
        value = getattr(config, field.name)
        if isinstance(value, float):
            floats[field.name] = value
        elif is_dataclass(value):
            floats |= {f"{field.name}.{name}": x for name, x in _floats(value).items()}
    return floats


def _flag(name: str) -> str:
    return f"agent.{name.replace('_', '-')}"


def _with(config: Any, name: str, value: Any) -> Any:
    """`replace` without the config's checks, which cannot read a traced value.

    Only fields are copied, since any other attribute was derived from one run's floats.
    """
    own, _, rest = name.partition(".")
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    values[own] = _with(values[own], rest, value) if rest else value
    changed = object.__new__(type(config))
    for field, x in values.items():
        object.__setattr__(changed, field, x)
    return changed
