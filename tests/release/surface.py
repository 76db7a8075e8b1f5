"""Lists the installed jaxrl's public names, signatures and flags: python tests/release/surface.py

public.txt is this list as of the last release. Lines are only ever added to it.
"""

import contextlib
import dataclasses
import inspect
import io
import pkgutil
import re
import runpy
import sys
from collections.abc import Iterator
from unittest.mock import patch

import experiments
from jaxrl.cli.main import VERBS, main

NAMES = {
    "jaxrl": "AtariProtocol Config HostsConfig InputError RunError Task TransformConfig "
    "WandbConfig evaluate load load_study rollout run_experiment train train_many train_seeds",
    "jaxrl.core": "Agent AgentConfig Array Box CloningConfig Discrete Hybrid Metrics "
    "MultiDiscrete Plan PyTree ReplayConfig Spec State TimeStep Trajectory Agent.act Agent.init "
    "Agent.init_carry Agent.learn Agent.plan AgentConfig.build",
    "jaxrl.agents.a2c": "A2C A2CConfig IMPALAConfig",
    "jaxrl.agents.bc": "BCConfig",
    "jaxrl.agents.cem": "CEMConfig",
    "jaxrl.agents.cma_es": "CMAESConfig",
    "jaxrl.agents.ddpg": "DDPGConfig",
    "jaxrl.agents.dqn": "DQN DQNConfig DQNConfig.make_agent DQN.head DQN.expected DQN.backup "
    "DQN.td_loss DQN.targets DQN.outputs DQN.q_values",
    "jaxrl.agents.epsilon": "EpsilonConfig",
    "jaxrl.agents.hiro": "HIROConfig LevelConfig",
    "jaxrl.agents.normalise": "NormaliseConfig",
    "jaxrl.agents.ppo": "PPO PPOConfig Sample PPOConfig.make_agent PPO.initial_params "
    "PPO.added_to_samples PPO.loss PPO.clipped_loss PPO.forward_with_features PPO.feature_size "
    "PPO.initial_fork_state PPO.update_fork_state PPO.added_to_rewards",
    "jaxrl.agents.pqn": "PQN PQNConfig",
    "jaxrl.agents.rainbow": "RainbowConfig",
    "jaxrl.agents.sac": "SAC SACConfig SACConfig.make_agent SAC.critic SAC.expected SAC.targets "
    "SAC.critic_loss SAC.actor_loss SAC.outputs SAC.pi",
    "jaxrl.agents.td3": "TD3 TD3Config",
    "jaxrl.agents.trpo": "TRPO TRPOConfig",
    "jaxrl.agents.uniform": "RandomConfig",
    "jaxrl.agents.xqc": "XQCConfig",
    "jaxrl.maths.categorical": "Support",
    "jaxrl.maths.returns": "transitions",
    "jaxrl.networks.actor_critic": "Output",
    "jaxrl.networks.inputs": "Prepare",
    "jaxrl.networks.q_network": "QHead",
    "jaxrl.networks.torsos": "NetworkConfig",
    "jaxrl.testing": "Candidate Trial checks_for probe",
}
# Types that programs get but never name. A move changes the right side only.
RESULTS = {
    "jaxrl.train()": "jaxrl.training.run:TrainingResult",
    "jaxrl.train(callbacks)": "jaxrl.training.callbacks:Progress",
    "jaxrl.evaluate(**settings)": "jaxrl.evaluation.options:EvaluationOptions",
    "jaxrl.evaluate()": "jaxrl.evaluation.result:EvaluationResult",
    "jaxrl.rollout()": "jaxrl.evaluation.trajectories:Episodes",
}
POLICY = "jaxrl.evaluation.loaded:Policy"


def _parameters(label: str, thing: object) -> Iterator[str]:
    """Each parameter, with its place if it has one, and its default if that is a plain value."""
    for place, x in enumerate(inspect.signature(thing).parameters.values()):
        plain = isinstance(x.default, bool | int | float | str | tuple | None)
        default = "" if x.default is x.empty else f"={x.default!r}" if plain else "=..."
        where = {x.POSITIONAL_OR_KEYWORD: place, x.KEYWORD_ONLY: "keyword"}.get(x.kind, "any")
        yield f"{label}({where}: {x.name}{default})"


def names() -> Iterator[str]:
    for module, listed in NAMES.items():
        for name in listed.split():
            yield (label := f"{module}:{name}")
            thing = pkgutil.resolve_name(label)
            if fields := getattr(thing, "_fields", None):  # programs unpack these
                yield f"{label} is the tuple {' '.join(fields)}"
            elif inspect.isfunction(thing) or dataclasses.is_dataclass(thing):
                yield from _parameters(label, thing)
    for label, target in RESULTS.items():
        shape = pkgutil.resolve_name(target)
        shown = getattr(shape, "_fields", None) or [
            x.name for x in dataclasses.fields(shape) if x.repr
        ]
        yield from (f"{label} has {name}" for name in shown)
    for method in "__call__", "reset", "distribution", "values":
        yield from _parameters(f"jaxrl.load().{method}", pkgutil.resolve_name(f"{POLICY}.{method}"))


def _help(command, *arguments: str, flag="--help") -> str:
    with (
        patch.object(sys, "argv", ["", *arguments, flag]),
        contextlib.redirect_stdout(text := io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        command()
    return text.getvalue()


def _flags(text: str) -> list[str]:
    return sorted(set(re.findall(r"--[a-z][a-z0-9.-]*[a-z0-9](?=[\s,])", text)))


def flags() -> Iterator[str]:
    for verb in VERBS:
        yield from (f"jaxrl {verb} {flag}" for flag in _flags(_help(main, verb)))
    found = {}
    for module in pkgutil.iter_modules(experiments.__path__):
        name, run = f"experiments.{module.name}", {}

        def command(name=name, run=run):
            run |= runpy.run_module(name)
            runpy.run_module(name, run_name="__main__")

        text = " ".join(re.sub(r"[│╭╮╰╯─]", " ", _help(command, flag="--help-all")).split()) + " "
        found[name] = _flags(text)
        yield from (f"{name}:{x}" for x in ("DEFAULTS", "PAPER") if x in run)
        for flag, listed in re.findall(r"(--preset|--algorithm) NAME [a-z ]+\((.*?)\)", text):
            yield from (f"{name} {flag} {x}" for x in listed.split(", ") if x != "none")
    shared = set.intersection(*map(set, found.values()))
    for name, own in found.items():
        yield from (f"{name} {flag}" for flag in own if flag not in shared)
    yield from (f"experiments.* {flag}" for flag in sorted(shared))


if __name__ == "__main__":
    print(*names(), *flags(), sep="\n")
