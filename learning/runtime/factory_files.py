"""The data files that a user's code reads, such as a JSON file of layer sizes."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from shardfit.learning.runtime.own_files import is_installed

_opened: ContextVar[dict[Path, bool] | None] = ContextVar("opened", default=None)
_NO_DATA = (".py", ".pyc", ".so")
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/usr/share")


@contextmanager
def noting_reads(paths: set[Path]) -> Iterator[None]:
    """Add to `paths` each file of the user's that this thread opens within, and does not write."""
    _listen()
    opened: dict[Path, bool] = {}
    token = _opened.set(opened)
    try:
        yield
    finally:
        _opened.reset(token)
        paths.update(path for path, is_written in opened.items() if not is_written and _is_data(path))


def hash_files(paths: Iterable[Path]) -> str:
    """Of their contents alone, so that a project may move. It is empty if there is no file."""
    found = ((path, path.stat()) for path in paths if path.is_file())
    hashes = sorted(_hash(path, facts.st_ctime_ns, facts.st_size) + path.name for path, facts in found)
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest() if hashes else ""


@lru_cache(maxsize=1024)
def _hash(path: Path, changed: int, size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_data(path: Path) -> bool:
    return path.suffix not in _NO_DATA and not is_installed(path) and not any(map(path.is_relative_to, _SYSTEM_FOLDERS))


@cache
def _listen() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _opened.get()) is not None and not isinstance(arguments[0], int):
            path = Path(os.fsdecode(arguments[0])).absolute()
            opened[path] = opened.get(path, False) or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))

    sys.addaudithook(note)
