"""Quicker start-up for the processes that shardfit owns."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_for_good() -> Iterator[None]:
    """Pause the garbage collector during imports, and exempt what they made from later collections.

    PyTorch and Prefect make many objects that never die, and searching them is slow.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
