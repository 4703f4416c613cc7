"""The one way to detect an edit to a factory, a loss or a module: hashes of its source, and of the files that it reads.

Trying the code cannot stand in for this. An edit may show only in one item, or after many steps.
"""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.learning.runtime.read_files import hash_files, noting_reads
from shardfit.learning.runtime.user_code import import_function, last_import

FACTORY = "model.factory"
_TRIAL_SIZES = (8, 2)


def describe_code(config: Config) -> dict[str, Any]:
    """Hash the user's code and the files that it reads, for a run's identity."""
    described: dict[str, Any] = {"code": source_hashes(config)}
    read: set[Path] = set()
    for key, name in _named_functions(config).items():
        read |= files_read(name, key, config.model.import_path)
    if files := hash_files(read):
        described["files"] = files
    return described


def source_hashes(config: Config) -> dict[str, str]:
    """Hash the source of each function that a setting names."""
    return {key: source_hash(name, key, config.model.import_path) for key, name in _named_functions(config).items()}


def source_hash(name: str, key: str, folder: str | None) -> str:
    """Return the function's name, with a hash of its file and of the helpers that this imports."""
    import_function(name, key, folder)
    return f"{name} {last_import(name).source}"


def files_read(name: str, key: str, folder: str | None) -> set[Path]:
    """Find the data files that importing the function reads, or that its source names. A factory is also called."""
    function = import_function(name, key, folder)
    paths = set(last_import(name).read)
    if key == FACTORY:
        # A factory may refuse these sizes. If it fails on the real ones too, that is reported then.
        with noting_reads(paths), torch.random.fork_rng(devices=[]), suppress(Exception):
            function(*_TRIAL_SIZES)
    return set(filter(Path.is_file, paths))


def edited_in_mid_run(name: str, key: str) -> InputError:
    """Make the error for a worker whose copy of the user's code differs from the run's."""
    return InputError(
        f"{key} is {name!r}, whose code on {socket.gethostname()} has changed since the run began. Put it back, and "
        "the same command goes on; or leave it, and that starts a new run."
    )


def _named_functions(config: Config) -> dict[str, str]:
    """Map each setting that names a function of the user's to that name."""
    losses = {f"tasks.{name}.loss": task.loss for name, task in config.tasks.items()}
    modules = {f"tasks.{name}.module": task.module for name, task in config.tasks.items()}
    return {key: name for key, name in ({FACTORY: config.model.factory} | losses | modules).items() if name}
