"""Keeps Python's garbage collector from searching what is known to stay."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Collects nothing within it, and then counts all objects as old. It suits large imports."""
    was_enabled, was_frozen = gc.isenabled(), gc.get_freeze_count()
    gc.disable()
    try:
        yield
    finally:
        if not was_frozen:  # or else the program froze some itself
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
