"""--debug and --profile."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax

from jaxrl.training.devices import jax_option
from jaxrl.training.display import say

PROFILE_SECONDS = 1.0  # or one whole rollout and its updates, if they take longer


@contextmanager
def debugging() -> Iterator[None]:
    """Every operation runs by itself, in every thread, and the first to give NaN raises."""
    with jax_option("jax_disable_jit", True), jax_option("jax_debug_nans", True):
        yield


class Profile:
    """Traces what follows the first update, since that one compiles."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._tracing = folder, ExitStack()
        self._began: float | None = None

    def after_update(self) -> None:
        if self._began is None:
            self._tracing.callback(say, f"Profile: {self._folder}")
            self._tracing.enter_context(
                jax.profiler.trace(self._folder, create_perfetto_trace=True)
            )
            self._began = time.monotonic()
        elif time.monotonic() - self._began > PROFILE_SECONDS:
            self.close()

    def close(self) -> None:
        self._tracing.close()
