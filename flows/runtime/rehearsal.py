"""Marking work as a rehearsal, which borrows a running engine and tells Prefect nothing of the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from shardfit.tasks.engines import Engine

_engine: ContextVar[Engine | None] = ContextVar("rehearsal_engine", default=None)


@contextmanager
def rehearsing(engine: Engine) -> Iterator[None]:
    """Mark the block as a rehearsal, as a backtest's night is.

    The flows' bodies that run within use this engine, and send no event, artifact or run name.
    """
    token = _engine.set(engine)
    try:
        yield
    finally:
        _engine.reset(token)


def rehearsal_engine() -> Engine | None:
    """Return the engine to borrow if this is a rehearsal, such as a backtest's night, and else None."""
    return _engine.get()
