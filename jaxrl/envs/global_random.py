"""Seeds the global generators of NumPy and of `random`, from which many environments draw."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within it, both generators start from `seed`. Afterwards they are as they were."""
    streams = Streams([seed])
    try:
        with streams.in_use():
            yield
    finally:
        streams.close()


class Streams:
    """NumPy's generator as each environment of a pool sees it, and one `random` for all.

    The first is a pointer to swap. The second's state takes as long to swap as a cheap step.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self._streams = [np.random.MT19937(seed) for seed in seeds]
        self._users_state = random.getstate()
        random.seed(int(seeds[0]))

    def switch_to(self, env: int) -> None:
        """Gives `np.random` this environment's stream. Call it within `in_use`."""
        np.random.set_bit_generator(self._streams[env])  # type: ignore[attr-defined]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within it, `np.random` has the first stream."""
        users = np.random.get_bit_generator()  # type: ignore[attr-defined]
        self.switch_to(0)
        try:
            yield
        finally:
            np.random.set_bit_generator(users)  # type: ignore[attr-defined]

    def close(self) -> None:
        """Gives `random` back its state."""
        random.setstate(self._users_state)
