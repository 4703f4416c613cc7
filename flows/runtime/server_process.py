"""Serves Prefect's API on loopback until standard input closes.

The parent holds the other end of that pipe, so the server goes however the parent ends. The arguments are
a listening socket's descriptor, the database's folder and perhaps --lasting. A line of output says that it is ready.
"""

import asyncio
import os
import shutil
import socket
import sys
import threading
from typing import Any, TextIO

from shardfit.core.imports import importing_for_good


def main() -> None:
    """Set up Prefect's environment for the database's folder, and serve on the socket that was handed over."""
    descriptor = int(sys.argv[1])
    home = sys.argv[2]
    lasting = "--lasting" in sys.argv[3:]
    threading.Thread(target=_exit_with_parent, args=(home, lasting), daemon=True).start()
    # Only the line that says ready may reach the parent, so all other output goes to standard error.
    ready_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.chdir(home)
    os.environ.update(
        DO_NOT_TRACK="1",
        PREFECT_HOME=home,
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        PREFECT_SERVER_DATABASE_MIGRATE_ON_START=str(lasting),
        PREFECT_SERVER_REGISTER_BLOCKS_ON_START=str(lasting),
        # Up to Prefect 3.9.4, marking a backlog of runs as late fails on SQLite's lock and stalls the server.
        PREFECT_SERVER_SERVICES_LATE_RUNS_ENABLED="false",
        # Prefect would otherwise copy its UI into site-packages.
        PREFECT_SERVER_UI_STATIC_DIRECTORY=f"{home}/ui",
        PREFECT_SERVER_UI_API_URL="/api",
        PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT="false",
        # By default any web page that the user opens could call the API, and so run commands.
        PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS="http://127.0.0.1",
    )
    with ready_pipe, socket.socket(fileno=descriptor) as listener:
        asyncio.run(_serve(listener, ready_pipe, lasting))


async def _serve(listener: socket.socket, ready_pipe: TextIO, lasting: bool) -> None:
    """Run Prefect's app, and write a line to `ready_pipe` once it answers."""
    # Prefect reads its settings on import.
    with importing_for_good():
        import uvicorn

        from shardfit.flows.runtime.prefect_internals import create_server_tables, server_app

        # With no UI and no later reader, the background services would only take CPU from training.
        app = server_app(is_temporary=not lasting)
        if not lasting:
            await create_server_tables()

    class Server(uvicorn.Server):
        async def startup(self, sockets: Any = None) -> None:
            await super().startup(sockets)
            if self.started:
                print("ready", file=ready_pipe, flush=True)

    await Server(uvicorn.Config(app, log_level="error", lifespan="auto" if lasting else "off")).serve([listener])


def _exit_with_parent(home: str, lasting: bool) -> None:
    """Wait until standard input closes, remove a temporary server's folder, and exit."""
    os.read(sys.stdin.fileno(), 1)
    if not lasting:
        shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
