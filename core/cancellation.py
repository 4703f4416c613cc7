"""Giving up work that nobody waits for. Python cannot stop a thread, so long loops ask."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from shardfit.core.errors import StoppedError

_signs: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("signs", default=())


@contextmanager
def cancellable(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    token = _signs.set((*_signs.get(), is_cancelled))
    try:
        yield
    finally:
        _signs.reset(token)


def stop_if_cancelled() -> None:
    for is_cancelled in _signs.get():
        if is_cancelled():
            raise StoppedError("The run was stopped. The same command goes on.")
