"""Serves Prefect's API on loopback from a throwaway database, until standard input closes.

The parent holds the other end of that pipe, so the server goes however the parent ends. The arguments are
a listening socket's descriptor and the database's folder, and a line of output says that it is ready.
"""

import asyncio
import os
import shutil
import socket
import sys
import threading
from typing import TextIO

from shardfit.configs.imports import importing_for_good


def main() -> None:
    descriptor, home = int(sys.argv[1]), sys.argv[2]
    threading.Thread(target=_exit_with_parent, args=(home,), daemon=True).start()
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
    with announcements, socket.socket(fileno=descriptor) as listener:
        asyncio.run(_serve(listener, announcements))


async def _serve(listener: socket.socket, announcements: TextIO) -> None:
    # Prefect reads its settings on import.
    with importing_for_good():
        import uvicorn
        from prefect.server.api.server import create_app
        from prefect.server.database import provide_database_interface
        from sqlalchemy.schema import CreateIndex, CreateTable

    # An empty database needs only its tables; replaying Prefect's migrations would take several seconds.
    database = provide_database_interface()
    async with (await database.engine()).begin() as connection:
        for table in database.Base.metadata.tables.values():
            await connection.execute(CreateTable(table, if_not_exists=True))
            for index in table.indexes:
                await connection.execute(CreateIndex(index, if_not_exists=True))
    # With no UI and no later reader, the background services would only take CPU from training.
    app = create_app(ephemeral=True, webserver_only=True, final=True)
    print("ready", file=announcements, flush=True)
    await uvicorn.Server(uvicorn.Config(app, log_level="error")).serve([listener])


def _exit_with_parent(home: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
