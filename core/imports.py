"""Quicker start-up for the processes that shardfit owns."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_for_good() -> Iterator[None]:
    """PyTorch and Prefect make many objects that never die, so the collector need not search them, now or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
