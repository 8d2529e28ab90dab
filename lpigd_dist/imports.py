"""Importing the large libraries in less time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects and no garbage, so the collector would search them again and again for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # This moves them to the oldest generation, which is seldom searched.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
