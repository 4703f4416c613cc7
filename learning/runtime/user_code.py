"""Importing the functions that a config names as package.module:function."""

import hashlib
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.learning.runtime.factory_files import hash_files, noting_reads
from shardfit.learning.runtime.own_files import named_files, own_files

# For each module, the hash of its source when this process last ran it.
_loaded_sources: dict[str, str] = {}
# The data files that it read as it ran, and their hash.
_loaded_data: dict[str, tuple[set[Path], str]] = {}
# The top-level names of those modules and their helpers.
_own_packages: set[str] = set()
_TRIAL_SIZES = (8, 2)


def import_function(name: str, key: str, folder: str | None) -> Callable[..., Any]:
    """`key` names the setting for messages. `folder` is searched before the installed packages."""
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


def source_hashes(config: Config) -> dict[str, str]:
    """For each setting that names a function, a hash of its source. An edit there starts a new run."""
    hashes = {}
    for key, name in _named_functions(config).items():
        import_function(name, key, config.model.import_path)
        hashes[key] = loaded_source(name)
    return hashes


def data_hash(config: Config) -> str:
    """A hash of the files that the config's functions read, as far as importing them and building a network shows."""
    functions = _named_functions(config).items()
    return hash_files({path for key, name in functions for path in files_read(name, key, config.model.import_path)})


def factory_hashes(name: str, folder: str | None) -> tuple[str, str]:
    """Of the files that it reads, and of its source."""
    return hash_files(files_read(name, "model.factory", folder)), loaded_source(name)


def files_read(name: str, key: str, folder: str | None) -> set[Path]:
    function = import_function(name, key, folder)
    paths = set(_loaded_data[name.partition(":")[0]][0])
    if key == "model.factory":
        # A factory may refuse these sizes. If it fails on the real ones too, that is reported then.
        with noting_reads(paths), torch.random.fork_rng(devices=[]), suppress(Exception):
            function(*_TRIAL_SIZES)
    return paths


def _named_functions(config: Config) -> dict[str, str]:
    losses = {f"tasks.{name}.loss": task.loss for name, task in config.tasks.items()}
    modules = {f"tasks.{name}.module": task.module for name, task in config.tasks.items()}
    return {key: name for key, name in ({"model.factory": config.model.factory} | losses | modules).items() if name}


def source_files(function: Callable[..., Any], folder: str | None) -> list[Path]:
    """Those that a class or function comes from, with its helpers. A notebook's has none."""
    return list(module_files(function.__module__, folder).values())


def module_files(name: str, folder: str | None) -> dict[str, Path]:
    """Of a module that has been imported and its helpers, by their names."""
    with _searching(folder):
        return own_files(module) if (module := sys.modules.get(name)) else {}


def keep_searching(folder: str | None) -> None:
    """For helpers that a method imports only once it runs. It replaces the folder of the project before."""
    sys.path[:] = [each for each in sys.path if not isinstance(each, _Searched)] + (
        [_Searched(folder)] if folder else []
    )


class _Searched(str):
    """An entry of `sys.path` that shardfit added."""


def loaded_source(name: str) -> str:
    """What stands for a function as `import_function` last found it."""
    return f"{name} {_loaded_sources[name.partition(':')[0]]}"


def _current_module(name: str, folder: str | None) -> ModuleType:
    """The module as its files are now, even in a worker or notebook that imported it before an edit."""
    importlib.invalidate_caches()
    for package in _own_packages.copy() if folder else ():
        _forget_namesake(package, folder or "")
    read, data = _loaded_data.get(name, (set(), ""))
    is_stale = hash_files(read) != data
    with noting_reads(read):
        module = importlib.import_module(name)
    files = own_files(module)
    source_hash = hashlib.sha256(b"".join(files[each].read_bytes() for each in sorted(files))).hexdigest()
    if is_stale or _loaded_sources.get(name, source_hash) != source_hash:
        for each, path in files.items():
            sys.modules.pop(each, None)
            # Python would trust the cached bytecode of a file of the same size, saved within the same second.
            with suppress(OSError):
                Path(cache_from_source(str(path))).unlink()
        with noting_reads(read := set()):
            module = importlib.import_module(name)
    _own_packages.update(each.partition(".")[0] for each in files)
    read.update(named_files(files.values()))
    _loaded_sources[name], _loaded_data[name] = source_hash, (read, hash_files(read))
    return module


def _forget_namesake(package: str, folder: str) -> None:
    """Two projects may each have a module of this name, and an earlier run may have imported the other one."""
    found, loaded = PathFinder.find_spec(package, [folder]), sys.modules.get(package)
    if found and loaded and found.origin != getattr(loaded, "__file__", None):
        # Another thread may be importing meanwhile.
        for name in sys.modules.copy():
            if name.partition(".")[0] == package:
                sys.modules.pop(name, None)


@contextmanager
def _searching(folder: str | None) -> Iterator[None]:
    added = [folder] if folder else []
    sys.path[:0] = added
    try:
        yield
    finally:
        for each in added:
            sys.path.remove(each)
