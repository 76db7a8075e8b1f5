"""Keeps a user's process-wide JAX settings away from agents, and gives them to the user's code.

A run is then the same, and opens alike, whatever its process has set.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import jax

_OURS: dict[Any, Any] = {
    jax.enable_x64: False,
    jax.default_prng_impl: "threefry2x32",  # checkpoints and exports hold its raw keys
    jax.numpy_dtype_promotion: "standard",
}

_set_aside: dict[Any, Any] = {}  # the values that the user gave the whole process
_entered: list[bool] = []  # for each `own_settings`: whether its caller was in 64-bit mode


@contextmanager
def own_settings() -> Iterator[None]:
    """Within it, every thread has the settings that jaxrl computes with."""
    _entered.append(jax.enable_x64.value)
    try:
        _take_back()
        with ExitStack() as stack:
            for option, ours in _OURS.items():
                if option.value != ours:  # within a `with` of the user's
                    stack.enter_context(option(ours))
            yield
    finally:
        _entered.pop()
        while _set_aside and not _entered:
            option, theirs = _set_aside.popitem()
            jax.config.update(option.name, theirs)


@contextmanager
def users_settings() -> Iterator[None]:
    """Within it, this thread has 64-bit mode if the user has, and may turn that on."""
    with jax.enable_x64(True) if wants_64_bits() else nullcontext():
        yield
    if _entered:
        _take_back()


def wants_64_bits() -> bool:
    """Whether the user has turned 64-bit mode on."""
    return any(_entered) or jax.enable_x64 in _set_aside


def _take_back() -> None:
    for option, ours in _OURS.items():
        if (theirs := option.get_global()) != ours:
            _set_aside[option] = theirs
            jax.config.update(option.name, ours)
