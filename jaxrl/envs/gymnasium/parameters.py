"""Passes an episode's parameters to a Gymnasium environment.

A name is a constructor's argument, `reset.<option>`, or `call.<method>`.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium

from jaxrl.errors import InputError, require


def for_constructor(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Selects the parameters that are arguments of the constructor."""
    return {k: v for k, v in parameters.items() if not k.startswith(("reset.", "call."))}


def reset_with(
    env: gymnasium.Env[Any, Any], seed: int | None, parameters: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Calls the setters, and then resets."""
    for method, value in _named("call.", parameters).items():
        try:
            setter = env.get_wrapper_attr(method)
        except AttributeError as error:
            raise InputError(f"The environment has no method {method!r}.") from error
        setter(value)
    if not (options := WatchedOptions(_named("reset.", parameters))):
        return env.reset(seed=seed)
    result = env.reset(seed=seed, options=options)
    require(
        not options.unread,
        f"The environment ignores the reset option {min(options.unread, default='')!r}.",
    )
    return result


def _named(prefix: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in parameters.items() if k.startswith(prefix)}


class WatchedOptions(dict[str, Any]):
    """Options for `reset` that record which are read, since environments ignore unknown ones."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        self.unread = set(options)

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        return super().__getitem__(key)

    def __iter__(self) -> Any:  # overriding it also sends `**options` through `__getitem__`
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        """Reads an option."""
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        """Reads and removes an option."""
        self.unread.discard(key)
        return super().pop(key, *default)

    def items(self) -> Any:
        """Reads all options."""
        self.unread.clear()
        return super().items()
