"""How config.json names an agent's config class."""

import importlib
import sys
from dataclasses import is_dataclass
from itertools import takewhile
from operator import attrgetter
from pathlib import Path

from jaxrl.errors import InputError, require
from jaxrl.user_code import allow_current_folder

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
    """Returns the name to store for a config class: a built-in agent's, or else module:name."""
    module = config_class.__module__
    if module == "__main__":
        module = name_of_main()
    path = f"{module}:{config_class.__qualname__}"
    return next((name for name, target in BUILT_IN.items() if target == path), path)


def class_named(name: str) -> type:
    """Imports the config class that a stored name refers to."""
    module_name, _, class_name = BUILT_IN.get(name, name).partition(":")
    if module_name == name_of_main():  # importing the running script would run it again
        module_name = "__main__"
    if name not in BUILT_IN:
        allow_current_folder()
    try:
        config_class = attrgetter(class_name)(importlib.import_module(module_name))
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot import this run's agent {name}: {error}. Its module must be installed, in "
            "the current folder or on PYTHONPATH, and define the class at its top level."
        ) from error
    require(
        isinstance(config_class, type) and is_dataclass(config_class),
        f"This run's agent {name} is not a config dataclass.",
    )
    return config_class


def name_of_main() -> str:
    """Returns the importable module name of the running script.

    It is the same for `python ideas/mine.py` in a package as for `python -m ideas.mine`.
    """
    main = sys.modules["__main__"]
    if main.__spec__:
        return main.__spec__.name
    if not hasattr(main, "__file__"):  # a notebook
        return "__main__"
    script = Path(str(main.__file__)).absolute()
    packages = takewhile(lambda folder: (folder / "__init__.py").exists(), script.parents)
    return ".".join(reversed([script.stem, *(folder.name for folder in packages)]))
