"""Cancelling work that nobody waits for. Python cannot stop a thread, so long loops check for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from shardfit.core.errors import StoppedError

_checks: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("cancellation_checks", default=())


@contextmanager
def cancellable(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Make `stop_if_cancelled` raise within the block once `is_cancelled` returns true."""
    token = _checks.set((*_checks.get(), is_cancelled))
    try:
        yield
    finally:
        _checks.reset(token)


def stop_if_cancelled() -> None:
    """Raise `StoppedError` if any enclosing `cancellable` block has been cancelled."""
    for is_cancelled in _checks.get():
        if is_cancelled():
            raise StoppedError("The run was stopped. The same command goes on.")
