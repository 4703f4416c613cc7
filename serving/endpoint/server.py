"""The HTTP server's settings, and how long it keeps a connection."""

import asyncio
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# Within the 30 that Kubernetes allows before it kills.
_SECONDS_TO_DRAIN = 20
# Longer than the 600 for which Google's load balancer keeps an idle connection, so it never sends on a closing one.
_SECONDS_TO_KEEP_ALIVE = 620
# Enough for the largest body at just over 1 Mbit/s.
_SECONDS_TO_SEND = 60


def build_server(app: ASGIApp, **options: Any) -> uvicorn.Server:
    """Make the server for an app. `options` are further ones of Uvicorn's."""
    config = uvicorn.Config(
        app,
        http=_ImpatientProtocol,
        ws="none",
        lifespan="on",
        # A client may put a row or a token in the URL.
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_SECONDS_TO_KEEP_ALIVE,
        timeout_graceful_shutdown=_SECONDS_TO_DRAIN,
        **options,
    )
    return uvicorn.Server(config)


class _ImpatientProtocol(HttpToolsProtocol):
    """Closes a connection whose request does not arrive whole in time. Uvicorn only times the gap after an answer."""

    _closing: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def data_received(self, data: bytes | memoryview) -> None:
        """Start the deadline by which a request must have arrived whole, unless it is running, and pass the data on."""
        # Even a blank line, which begins no request, ends Uvicorn's own timer.
        self._start_timer()
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._start_timer()
        super().on_message_begin()

    def on_message_complete(self) -> None:
        """Stop the deadline for the request to arrive, now that it is whole.

        A request can be refused before its body arrives. That body then cancels Uvicorn's keep-alive timer, so the
        timer is started again here, or the idle connection would stay open.
        """
        self._stop_timer()
        super().on_message_complete()
        if self.cycle.response_complete:
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        """Start the deadline by which a request must have arrived, unless it is running. It closes the connection."""
        if self._closing is None:
            self._closing = self.loop.call_later(_SECONDS_TO_SEND, self.transport.close)

    def _stop_timer(self) -> None:
        """Cancel the deadline for the request to arrive, if it is running."""
        if self._closing is not None:
            self._closing.cancel()
            self._closing = None
