"""How config.json names an agent's config class."""

import pkgutil
import sys
from pathlib import Path

from jaxrl.errors import InputError

# Strings, because no module on this side of the package imports an agent.
BUILT_IN = {
    "a2c": "jaxrl.agents.a2c:A2CConfig",
    "bc": "jaxrl.agents.bc:BCConfig",
    "cem": "jaxrl.agents.cem:CEMConfig",
    "cma_es": "jaxrl.agents.cma_es:CMAESConfig",
    "ddpg": "jaxrl.agents.ddpg:DDPGConfig",
    "dqn": "jaxrl.agents.dqn:DQNConfig",
    "hiro": "jaxrl.agents.hiro:HIROConfig",
    "impala": "jaxrl.agents.a2c:IMPALAConfig",
    "ppo": "jaxrl.agents.ppo:PPOConfig",
    "pqn": "jaxrl.agents.pqn:PQNConfig",
    "random": "jaxrl.agents.uniform:RandomConfig",
    "sac": "jaxrl.agents.sac:SACConfig",
    "td3": "jaxrl.agents.td3:TD3Config",
    "trpo": "jaxrl.agents.trpo:TRPOConfig",
}


def name_of(config_class: type) -> str:
    """A built-in agent's stable name, or else an importable module:name."""
    module = config_class.__module__
    if module == "__main__":
        main = sys.modules[module]
        script = Path(getattr(main, "__file__", module))
        module = main.__spec__.name if main.__spec__ else script.stem
    path = f"{module}:{config_class.__qualname__}"
    return next((name for name, target in BUILT_IN.items() if target == path), path)


def class_named(name: str) -> type:
    try:
        config_class: type = pkgutil.resolve_name(BUILT_IN.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import this run's agent {name}: {error}. Its module must be installed, in "
            "the current folder or on PYTHONPATH."
        ) from error
    return config_class
