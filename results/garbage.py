"""This module keeps Python's garbage collector from slowing the reading of large sweeps."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def rare_collection() -> Iterator[None]:
    """Collect garbage less often within the block. Parsing makes many containers, but hardly any cycles."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
