"""A real PostgreSQL and MariaDB on loopback, SQLite and DuckDB files, and a proxy that cuts connections."""

import os
import secrets
import shutil
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from servers import eventually, free_port, listens

USER = "analyst"


@dataclass(frozen=True)
class Database:
    """`url` is as a config names it, with no password. Its user may write, so only shardfit keeps itself from it."""

    url: str
    password: str | None = None

    def query(self, sql):
        return {"sql": sql, "url": self.url}

    def execute(self, sql):
        """Returns the rows, if there are any."""
        with self.connected() as connection:
            result = connection.exec_driver_sql(sql, execution_options={"no_parameters": True})
            return [tuple(row) for row in result] if result.returns_rows else None

    @contextmanager
    def session(self):
        """Gives a function that runs statements on one connection."""
        with self.connected() as connection:
            yield connection.exec_driver_sql

    def append(self, table, frame):
        """The table is made if it is not there."""
        with self.connected() as connection:
            frame.to_sql(table, connection, if_exists="append", index=False)

    @contextmanager
    def connected(self):
        from sqlalchemy import NullPool, create_engine, make_url

        with_driver = self.url.replace("postgresql:", "postgresql+psycopg:").replace("mariadb:", "mysql+pymysql:")
        url = make_url(with_driver).set(password=self.password)
        mode = {"isolation_level": "AUTOCOMMIT"} if self.password else {}
        with create_engine(url, poolclass=NullPool, **mode).begin() as connection:
            yield connection


def sqlite_at(path):
    return Database(f"sqlite:///{path}")


@dataclass(frozen=True)
class Postgres:
    port: int
    password: str

    def new_database(self):
        name = f"test_{uuid.uuid4().hex[:8]}"
        self._database("postgres").execute(f"CREATE DATABASE {name}")
        return self._database(name)

    def _database(self, name):
        return Database(f"postgresql://{USER}@127.0.0.1:{self.port}/{name}", self.password)


@contextmanager
def running_postgres(primary=None):
    """With a `primary`, it is a standby that cancels any query which holds its recovery up."""
    programs = _programs()
    server = Postgres(free_port(), primary.password if primary else f"pw{secrets.token_hex(8)}")
    # It refuses to run as root, and pytest's folders are closed to any other user.
    user = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory(prefix="shardfit-postgres-") as folder, Path(folder, "log").open("w") as log:
        Path(folder, "password").write_text(server.password)
        for path in [folder, Path(folder, "password")] if user else []:
            shutil.chown(path, user["user"])
        options = {"cwd": folder, "stdout": log, "stderr": log, **user}
        if primary:
            source = f"host=127.0.0.1 port={primary.port} user={USER} password={primary.password}"
            setup = [programs / "pg_basebackup", "-d", source, "--write-recovery-conf", "--checkpoint=fast"]
        else:
            setup = [programs / "initdb", "-U", USER, "--pwfile=password", "--auth=scram-sha-256"]
            setup += ["--no-locale", "-E", "UTF8"]
        assert not subprocess.call([*setup, "-D", "data", "--no-sync"], **options), Path(log.name).read_text()
        settings = [
            f"--port={server.port}",
            "--listen_addresses=127.0.0.1",
            "--unix_socket_directories=",
            "--fsync=off",
            "--max_standby_streaming_delay=0",
        ]
        with subprocess.Popen([programs / "postgres", "-D", "data", *settings], **options) as process:
            try:
                ask = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(server.port)]
                eventually(lambda: process.poll() is not None or not subprocess.call(ask), 120)
                assert not subprocess.call(ask), Path(log.name).read_text()
                yield server
            finally:
                process.send_signal(signal.SIGQUIT)


def _programs():
    found = [*filter(None, [shutil.which("initdb")]), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    if not found:
        (pytest.fail if os.environ.get("SHARDFIT_REQUIRE_POSTGRES") else pytest.skip)("PostgreSQL is not installed")
    return Path(found[-1]).resolve().parent


@dataclass(frozen=True)
class MariaDB:
    port: int
    password: str

    def new_database(self):
        name = f"test_{uuid.uuid4().hex[:8]}"
        self._database("mysql").execute(f"CREATE DATABASE {name}")
        return self._database(name)

    def _database(self, name):
        return Database(f"mariadb://{USER}@127.0.0.1:{self.port}/{name}", self.password)


@contextmanager
def running_mariadb():
    program = shutil.which("mariadbd", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    if not program:
        (pytest.fail if os.environ.get("SHARDFIT_REQUIRE_MARIADB") else pytest.skip)("MariaDB is not installed")
    server = MariaDB(free_port(), f"pw{secrets.token_hex(8)}")
    with tempfile.TemporaryDirectory(prefix="shardfit-mariadb-") as folder, Path(folder, "log").open("w") as log:
        common = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=8M", "--skip-name-resolve"]
        if os.geteuid() == 0:
            common.append("--user=root")
        output = {"stdout": log, "stderr": log}
        assert not subprocess.call(["mariadb-install-db", *common, "--skip-test-db"], **output)
        Path(folder, "start.sql").write_text(
            f"GRANT ALL ON *.* TO {USER}@'127.0.0.1' IDENTIFIED BY '{server.password}';"
        )
        settings = [
            f"--port={server.port}",
            "--bind-address=127.0.0.1",
            f"--socket={folder}/socket",
            f"--init-file={folder}/start.sql",
            "--innodb-flush-log-at-trx-commit=0",
        ]
        with subprocess.Popen([program, *common, *settings], **output) as process:
            try:
                eventually(lambda: process.poll() is not None or listens(server.port), 120)
                assert listens(server.port), Path(log.name).read_text()
                yield server
            finally:
                process.kill()


class CuttingProxy(socketserver.ThreadingTCPServer):
    """It closes each of the first `times` connections once the server has sent that many bytes. `cuts` counts them."""

    daemon_threads = True

    def __init__(self, database, after_bytes, times, on_cut=lambda: None):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port = int(database.url.rpartition(":")[2].partition("/")[0])
        self.database = Database(database.url.replace(f":{self.port}/", f":{self.server_address[1]}/"))
        self.after_bytes, self.times, self.on_cut, self.cuts = after_bytes, times, on_cut, 0
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, sent = self.server, 0
        with socket.create_connection(("127.0.0.1", proxy.port)) as server, suppress(OSError):
            threading.Thread(target=self._forward, args=[server], daemon=True).start()
            while part := server.recv(4096):
                if (sent := sent + len(part)) > proxy.after_bytes and proxy.cuts < proxy.times:
                    proxy.cuts += 1
                    proxy.on_cut()
                    break
                self.request.sendall(part)
            self.request.shutdown(socket.SHUT_RDWR)

    def _forward(self, server):
        with suppress(OSError):
            while part := self.request.recv(4096):
                server.sendall(part)
            server.shutdown(socket.SHUT_WR)
