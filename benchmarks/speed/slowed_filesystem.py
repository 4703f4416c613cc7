"""A local folder behind a slow link, as slowed://PATH. An S3 mock would compete for the workers' cores."""

import threading
import time
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from speed.cost_model import TRIPS_PER_READ, Link

_LOCAL = LocalFileSystem()


class SlowedFileSystem(fsspec.AbstractFileSystem):
    """Each request waits for the latency, and its bytes for their turn on this process's link."""

    # It stands in for S3, and has one writer.
    protocol = ("slowed", "s3")
    root_marker = "/"
    link = Link()
    _turn = threading.Lock()

    def cat_file(self, path: str, **options: Any) -> bytes:
        self._travel()
        content = _LOCAL.cat_file(path)
        self._travel(TRIPS_PER_READ - 1, len(content))
        return bytes(content)

    def pipe_file(self, path: str, value: bytes, **options: Any) -> None:
        self._travel(size=len(value))
        _LOCAL.pipe_file(path, value, **options)

    def rm_file(self, path: str) -> None:
        self._travel()
        _LOCAL.rm_file(path)

    def ls(self, path: str, detail: bool = True, **options: Any) -> Any:
        self._travel()
        return _LOCAL.ls(path, detail)

    def info(self, path: str, **options: Any) -> Any:
        self._travel()
        return _LOCAL.info(path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        _LOCAL.makedirs(path, exist_ok)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
        self._travel()
        return _LOCAL.open(path, mode)

    def _travel(self, trips: int = 1, size: int = 0) -> None:
        time.sleep(trips * self.link.latency)
        if size:
            with self._turn:
                time.sleep(size / self.link.each)


def slow_down(link: Link) -> None:
    """Call it in each process."""
    SlowedFileSystem.link = link
    fsspec.register_implementation("slowed", SlowedFileSystem, clobber=True)
