"""FTP and SFTP servers on loopback: fine for input, and refused as a store."""

import asyncio
import threading
from contextlib import contextmanager

import asyncssh
import fsspec
import pytest
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer
from samples import shapes_job

import shardfit
from shardfit.storage.fs.store import Store


@contextmanager
def ftp(folder):
    class Handler(FTPHandler):
        authorizer, auth_failed_timeout = DummyAuthorizer(), 0

    def serve():
        while not ended.is_set():
            server.serve_forever(timeout=0.05, blocking=False, handle_exit=False)
        server.close_all()

    Handler.authorizer.add_user("me", "hunter2", str(folder), perm="elradfmw")
    server, ended = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), threading.Event()
    threading.Thread(target=serve, daemon=True).start()
    yield f"ftp://me:hunter2@127.0.0.1:{server.address[1]}"
    ended.set()


@contextmanager
def sftp(folder):
    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return password == "hunter2"

    async def listen():
        key = asyncssh.generate_private_key("ssh-ed25519")
        files = {"sftp_factory": lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(folder))}
        return await asyncssh.listen("127.0.0.1", 0, server_factory=Server, server_host_keys=[key], **files)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"sftp://me:hunter2@127.0.0.1:{server.get_port()}"
    loop.call_soon_threadsafe(server.close)


@pytest.fixture(params=[ftp, sftp])
def url(request, tmp_path, monkeypatch):
    # The client would offer the user's own keys.
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    with request.param(tmp_path) as address:
        yield address


def test_its_files_give_the_weights_of_local_ones(train, url, tmp_path):
    job = shapes_job(tmp_path)
    remote = train(job, f"tasks.main.train={url}/tr*.csv", f"store={tmp_path / 'other'}")
    assert remote.weights_sha256 == train(job).weights_sha256
    with pytest.raises(shardfit.InputError, match="Cannot open") as refusal:
        train(job, f"tasks.main.train={url.replace('hunter2', 'hunter3')}/train.csv")
    assert "hunter" not in str(refusal.value)


def test_it_is_refused_as_a_store_before_anything_is_written(train, url, tmp_path):
    with pytest.raises(shardfit.InputError, match=r"store: .* two writers can both create one file") as refusal:
        train(shapes_job(tmp_path), f"store={url}/store")
    assert "hunter2" not in str(refusal.value) and not (tmp_path / "store").exists()


def test_a_cache_in_front_of_an_atomic_store_is_refused(tmp_path):
    with pytest.raises(shardfit.InputError, match="two writers"):
        Store(f"simplecache::file://{tmp_path}").create("entry", b"first")


def test_a_filesystem_whose_listings_are_its_index_keeps_them(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "reference", {"fo": {"folder/a.csv": "x,y\n1,2\n"}})
    assert Store("reference://folder").names() == Store("reference://folder").names() == ["a.csv"]
