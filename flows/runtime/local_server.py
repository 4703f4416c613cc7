"""A Prefect server on loopback that lives as long as this process."""

import os
import secrets
import socket
import sys
import tempfile
import threading
from concurrent.futures import Future
from functools import cache
from subprocess import PIPE, Popen
from typing import Any

from shardfit.core.errors import ShardfitError

_SHOWN_LOG_CHARACTERS = 2000


def new_password() -> str:
    """Make a random password in the form of HTTP's basic authentication, which Prefect calls an auth string."""
    return f"shardfit:{secrets.token_urlsafe(24)}"


class LocalServer:
    """A Prefect server in a child process, which boots while the caller goes on.

    One that is `lasting` has a UI and a scheduler, and keeps its folder. This process keeps the port and the folder,
    so a server that is killed comes back as the same one.
    """

    def __init__(self, listener: socket.socket, home: str, password: str, *, lasting: bool = False) -> None:
        """Start a thread that keeps a server running on the socket `listener`, with its database in `home`."""
        self._listener = listener
        self._arguments = [home, "--lasting"] if lasting else [home]
        self._password = password
        self._url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        self._booted: Future[None] = Future()
        self._process: Popen[bytes] | None = None
        self._is_stopped = False
        threading.Thread(target=self._keep_running, daemon=True).start()

    @property
    def api_url(self) -> str:
        """The API's address. Reading it waits until the server has booted."""
        self._booted.result()
        return self._url

    @property
    def client_settings(self) -> dict[Any, str]:
        """The Prefect settings with which a client reaches this server."""
        # A command starts its server before it imports Prefect.
        from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL

        return {PREFECT_API_URL: self.api_url, PREFECT_API_AUTH_STRING: self._password}

    def stop(self) -> None:
        """Have the server exit, by closing its standard input."""
        self._is_stopped = True
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def _keep_running(self) -> None:
        """Run the server, and start it again each time that a signal kills it."""
        descriptor = self._listener.fileno()
        # -P keeps the user's folder, and any flows/ or tasks/ in it, off the import path.
        command = [
            sys.executable,
            "-P",
            "-m",
            "shardfit.flows.runtime.server_process",
            str(descriptor),
            *self._arguments,
        ]
        # The user's Prefect settings describe their own server and database, which this one must not touch.
        environment = {name: value for name, value in os.environ.items() if not name.upper().startswith("PREFECT_")}
        # Unlike a command line, an environment is hidden from other users.
        environment["PREFECT_SERVER_API_AUTH_STRING"] = self._password
        with tempfile.TemporaryFile() as log:
            # A negative status means that a signal killed it.
            status = -1
            while status < 0:
                # In a process group of its own, it misses the Ctrl-C that the flow still needs it to record.
                with Popen(
                    command,
                    stdin=PIPE,
                    stdout=PIPE,
                    stderr=log,
                    pass_fds=[descriptor],
                    env=environment,
                    process_group=0,
                ) as server:
                    self._process = server
                    if self._is_stopped:
                        self.stop()
                    if server.stdout and server.stdout.readline() and not self._booted.done():
                        self._booted.set_result(None)
                    status = server.wait()
            self._listener.close()
            if not self._booted.done():
                log.seek(0)
                end_of_log = log.read().decode(errors="replace")[-_SHOWN_LOG_CHARACTERS:]
                error = ShardfitError(
                    "The local Prefect server did not start. Set PREFECT_API_URL to a running server, or "
                    f"fix this:\n{end_of_log}"
                )
                self._booted.set_exception(error)


@cache
def temporary_server() -> LocalServer:
    """Return this process's temporary server, which the first call starts."""
    home = tempfile.mkdtemp(prefix="shardfit-prefect-")
    return LocalServer(socket.create_server(("127.0.0.1", 0)), home, new_password())


def has_temporary_server() -> bool:
    """Tell whether the temporary server has been started."""
    return bool(temporary_server.cache_info().currsize)


def may_need_a_server() -> bool:
    """Tell, in a command that has just begun, whether no server seems to be configured.

    A profile may still name one, which only Prefect's slow import tells.
    """
    return "prefect" not in sys.modules and not os.environ.get("PREFECT_API_URL")
