"""Serves Prefect's API on loopback from a throwaway database, until standard input closes.

The parent holds the other end of that pipe, so the server goes however the parent ends. Its one line
of output is the API's URL.
"""

import asyncio
import os
import shutil
import socket
import sys
import tempfile
import threading
from typing import TextIO


def main() -> None:
    home = tempfile.mkdtemp(prefix="shardfit-prefect-")
    threading.Thread(target=_exit_with_parent, args=(home,)).start()
    announcements = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # The user's Prefect settings describe their own server and database, which this one must not touch.
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        del os.environ[name]
    os.chdir(home)
    os.environ.update(
        DO_NOT_TRACK="1",
        PREFECT_HOME=home,
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        PREFECT_SERVER_DATABASE_MIGRATE_ON_START="false",
        PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false",
    )
    with announcements, socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(_serve(listener, announcements))


async def _serve(listener: socket.socket, announcements: TextIO) -> None:
    # Prefect reads its settings on import.
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database import provide_database_interface
    from sqlalchemy.schema import CreateIndex, CreateTable

    # An empty database needs only its tables; replaying Prefect's migrations would take several seconds.
    database = provide_database_interface()
    async with (await database.engine()).begin() as connection:
        for table in database.Base.metadata.tables.values():
            await connection.execute(CreateTable(table))
            for index in table.indexes:
                await connection.execute(CreateIndex(index, if_not_exists=True))
    # With no UI and no later reader, the background services would only take CPU from training.
    app = create_app(ephemeral=True, webserver_only=True, final=True)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/api", file=announcements, flush=True)
    await uvicorn.Server(uvicorn.Config(app, log_level="error")).serve([listener])


def _exit_with_parent(home: str) -> None:
    sys.stdin.buffer.read()
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
