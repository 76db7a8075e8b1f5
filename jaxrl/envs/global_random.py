"""Seeds the global generators of NumPy and of `random`, from which many environments draw."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from jaxrl.process.jax_settings import users_settings


class Streams:
    """A pool's global generators: one `np.random` for each environment, and one `random` for all.

    Swapping `np.random` only moves a pointer. Swapping `random` takes as long as a cheap step, so
    a pool keeps it until another pool or the user's code takes over.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self._streams = [np.random.MT19937(seed) for seed in seeds]
        self._seed = int(seeds[0])
        self._state = random.Random(self._seed).getstate()

    def switch_to(self, env: int) -> None:
        """Gives `np.random` this environment's stream. Call it within `in_use`."""
        np.random.set_bit_generator(self._streams[env])  # type: ignore[attr-defined]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within it, `random` has the pool's stream, and `np.random` the first environment's."""
        users = np.random.get_bit_generator()  # type: ignore[attr-defined]
        self.take_over()
        self.switch_to(0)
        try:
            yield
        finally:
            np.random.set_bit_generator(users)  # type: ignore[attr-defined]

    def is_drawn_from(self) -> bool:
        """Whether either has been used. A use of `random` shows only after another's take-over."""
        unused, own = np.random.MT19937(self._seed), copy.copy(self._streams[0])
        return (
            unused.random_raw() != own.random_raw()
            or self._state != random.Random(self._seed).getstate()
        )

    def take_over(self) -> None:
        """Gives `random` this pool's state, and saves the state of its last holder."""
        global _holder
        if _holder is not self:
            _holder._state, _holder = random.getstate(), self
            random.setstate(self._state)


_USERS = _holder = Streams([0])


def give_back() -> None:
    """Gives `random` the state that the user's own code left it in."""
    _USERS.take_over()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within it, both generators start from `seed`. Afterwards they are as they were."""
    before = _holder
    try:
        with Streams([seed]).in_use():
            yield
    finally:
        before.take_over()


def as_the_user(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a user's callback or policy, to run with their own `random` and JAX settings."""

    def call(*arguments: Any) -> Any:
        give_back()
        with users_settings():
            return function(*arguments)

    return call
