"""The bound on the requests that are being read, are waiting or are being scored."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Their number bounds small requests, and their bytes large ones. A parsed body takes several times its bytes.
MOST_REQUESTS = 1_024
MOST_BYTES = 32 << 20


class BusyError(Exception):
    """The backlog has no room for a request, or for the rest of it."""


class Backlog:
    """Counts the open requests and their bytes. Only the event loop uses it, so it needs no lock."""

    def __init__(self) -> None:
        self.requests = 0
        self._bytes = 0

    @contextmanager
    def place(self) -> Iterator[Callable[[int], None]]:
        """Hold a place for one request. It yields a function that takes room for more bytes of the body."""
        taken = 0

        def take(size: int) -> None:
            """Count `size` more bytes for this request, or raise `BusyError` if all requests would hold too many."""
            nonlocal taken
            if self._bytes + size > MOST_BYTES:
                raise BusyError
            self._bytes += size
            taken += size

        if self.requests >= MOST_REQUESTS:
            raise BusyError
        self.requests += 1
        try:
            yield take
        finally:
            self.requests -= 1
            self._bytes -= taken
