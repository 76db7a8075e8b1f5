"""Seeds the global generators of NumPy and of `random`, from which many environments draw."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within it, both generators start from `seed`. Afterwards they are as they were."""
    with Streams([seed]).in_use():
        yield


class Streams:
    """NumPy's generator as each environment of a pool sees it, and one `random` for all.

    The first is a pointer to swap. The second's state takes as long to swap as a cheap step.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self._streams = [np.random.MT19937(seed) for seed in seeds]
        self._state = random.Random(int(seeds[0])).getstate()

    def switch_to(self, env: int) -> None:
        """Gives `np.random` this environment's stream. Call it within `in_use`."""
        np.random.set_bit_generator(self._streams[env])  # type: ignore[attr-defined]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within it, `random` has the pool's stream, and `np.random` the first environment's."""
        users = np.random.get_bit_generator(), random.getstate()  # type: ignore[attr-defined]
        self.switch_to(0)
        random.setstate(self._state)
        try:
            yield
        finally:
            self._state = random.getstate()
            np.random.set_bit_generator(users[0])  # type: ignore[attr-defined]
            random.setstate(users[1])
