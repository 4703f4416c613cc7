"""Flows that bring their own Prefect server when none is configured."""

import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from subprocess import PIPE, Popen
from typing import Any, ParamSpec, TypeVar

from prefect import Flow, get_client
from prefect.settings import PREFECT_API_URL, temporary_settings

from shardfit.configs.errors import InputError, ShardfitError
from shardfit.configs.locations import redacted

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


class _TemporaryServer:
    """A server that lives as long as this process. It boots while the caller goes on.

    This process keeps the port and the folder, so a server that is killed comes back as the same one.
    """

    def __init__(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._home = tempfile.mkdtemp(prefix="shardfit-prefect-")
        self._booted: Future[None] = Future()
        threading.Thread(target=self._keep_running, daemon=True).start()

    @property
    def api_url(self) -> str:
        self._booted.result()
        return f"http://127.0.0.1:{self._listener.getsockname()[1]}/api"

    def _keep_running(self) -> None:
        port = self._listener.fileno()
        # -P keeps the user's folder, and any flows/ or tasks/ in it, off the import path.
        command = [sys.executable, "-P", "-m", "shardfit.flows.temporary_server", str(port), self._home]
        with tempfile.TemporaryFile() as log:
            status = -1
            while status < 0:
                # In a session of its own, it misses the Ctrl-C that the flow still needs it to record.
                with Popen(
                    command, stdin=PIPE, stdout=PIPE, stderr=log, pass_fds=[port], start_new_session=True
                ) as server:
                    if server.stdout and server.stdout.readline() and not self._booted.done():
                        self._booted.set_result(None)
                    status = server.wait()
            self._listener.close()
            log.seek(0)
            if not self._booted.done():
                self._booted.set_exception(
                    ShardfitError(
                        "The temporary Prefect server did not start. Set PREFECT_API_URL to a running server, or "
                        f"mend this:\n{log.read().decode(errors='replace')[-2000:]}"
                    )
                )


_temporary_server = cache(_TemporaryServer)


def start_server_early() -> None:
    """Let the temporary server, if one is needed, boot while the caller imports the rest."""
    if not PREFECT_API_URL.value():
        _temporary_server()


@contextmanager
def _prefect_api() -> Iterator[None]:
    if url := PREFECT_API_URL.value():
        _check_reachable(url)
        yield
    else:
        with temporary_settings({PREFECT_API_URL: _temporary_server().api_url}):
            yield


def _check_reachable(url: str) -> None:
    with get_client(sync_client=True) as client:
        error = client.api_healthcheck()
    if error is not None:
        raise InputError(
            redacted(f"PREFECT_API_URL is {url!r}, but no Prefect server answers there ({error}). ")
            + "Start it, or unset the variable to use a temporary one."
        ) from error


class HostedFlow(Flow[Parameters, Returned]):
    """Prefect's own temporary server is slower to start, shares one database between runs, and outlives a kill."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _prefect_api():
            return super().__call__(*args, **kwargs)

    def with_options(self, **options: Any) -> "HostedFlow[Parameters, Returned]":
        flow: Any = super().with_options(**options)
        flow.__class__ = type(self)
        return flow  # type: ignore[no-any-return]

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What Prefect records of a call, less any credentials in its URLs."""
        return {name: _redact(value) for name, value in super().serialize_parameters(parameters).items()}


def hosted_flow(body: Callable[Parameters, Returned]) -> HostedFlow[Parameters, Returned]:
    # A flow checks its config itself, with better messages than Prefect's validation gives.
    return HostedFlow(body, validate_parameters=False, persist_result=False)


def _redact(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redact(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_redact(member) for member in value]
    return redacted(value) if isinstance(value, str) else value
