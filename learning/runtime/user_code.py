"""Importing the functions that a config names as package.module:function, as their files are now."""

import hashlib
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any

from shardfit.core.errors import InputError
from shardfit.learning.runtime.own_files import own_files
from shardfit.learning.runtime.read_files import hash_files, named_files, noting_reads


@dataclass(frozen=True)
class Imported:
    """A module as this process last ran it: the hash of its source, and the data files that it read, with theirs."""

    source: str
    read: frozenset[Path]
    data: str


_imported: dict[str, Imported] = {}
# The top-level names of those modules and their helpers.
_own_packages: set[str] = set()


def import_function(name: str, key: str, folder: str | None) -> Callable[..., Any]:
    """Import the function `name`, first from `folder` and then from the installed packages.

    `key` names the setting for messages.
    """
    module_name, _, function_name = name.partition(":")
    try:
        with _searching(folder):
            function = getattr(_current_module(module_name, folder), function_name)
    except Exception as error:  # The user's module may raise anything.
        raise InputError(
            f"{key} is {name!r}, which cannot be imported: {error!r}. Put the module in {folder}, or install it."
        ) from error
    if not callable(function):
        raise InputError(f"{key} is {name!r}, which is a {type(function).__name__}. Name a function or a class.")
    return function  # type: ignore[no-any-return]


def last_import(name: str) -> Imported:
    """Return the record of this function's module, as `import_function` last found it."""
    return _imported[name.partition(":")[0]]


def module_files(name: str, folder: str | None) -> dict[str, Path]:
    """Find the source files of an imported module and of its helpers, by their names. A notebook has none."""
    module = sys.modules.get(name)
    if module is None:
        return {}
    with _searching(folder):
        return own_files(module)


def hash_sources(files: Mapping[str, Path]) -> str:
    """Hash source files, whatever their folder and their line endings."""
    text = b"".join(files[name].read_bytes() for name in sorted(files))
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()


def keep_searching(folder: str | None) -> None:
    """Keep a project's folder on `sys.path`, in place of any earlier one, for imports within the user's methods."""
    sys.path[:] = [each for each in sys.path if not isinstance(each, _Searched)]
    if folder:
        sys.path.append(_Searched(folder))


class _Searched(str):
    """An entry of `sys.path` that shardfit added."""


def _current_module(name: str, folder: str | None) -> ModuleType:
    """Import a module as its files are now, even in a worker or notebook that imported it before an edit.

    It is imported again if the hashes of its sources, or of the data files that its import read, differ from last time.
    A package of the same name from another project's folder is dropped first.
    """
    importlib.invalidate_caches()
    if folder:
        for package in _own_packages.copy():
            _forget_namesake(package, folder)
    earlier = _imported.get(name)
    read = set(earlier.read if earlier else ())
    data = hash_files(read)
    with noting_reads(read):
        module = importlib.import_module(name)
    files = own_files(module)
    source = hash_sources(files)
    if earlier and (earlier.source, earlier.data) != (source, data):
        _forget(files)
        read.clear()
        with noting_reads(read):
            module = importlib.import_module(name)
    _own_packages.update(each.partition(".")[0] for each in files)
    read.update(named_files(files.values()))
    _imported[name] = Imported(source, frozenset(read), hash_files(read))
    return module


def _forget(files: Mapping[str, Path]) -> None:
    """Drop these modules and their bytecode, so that the next import runs their source."""
    for name, path in files.items():
        sys.modules.pop(name, None)
        # Python would trust the cached bytecode of a file of the same size, saved within the same second.
        with suppress(OSError):
            Path(cache_from_source(str(path))).unlink()


def _forget_namesake(package: str, folder: str) -> None:
    """Drop a package that an earlier run imported from another project, if `folder` has one of the same name."""
    found = PathFinder.find_spec(package, [folder])
    loaded = sys.modules.get(package)
    if found and loaded and found.origin != getattr(loaded, "__file__", None):
        # Another thread may be importing meanwhile.
        for name in sys.modules.copy():
            if name.partition(".")[0] == package:
                sys.modules.pop(name, None)


@contextmanager
def _searching(folder: str | None) -> Iterator[None]:
    """Put a folder first on `sys.path` within the block."""
    if not folder:
        yield
        return
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
