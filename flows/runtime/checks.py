"""The checks that come before any work. They are quick, and need neither Prefect nor Dask."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from shardfit.configs.compute import ComputeConfig
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.locations import is_local
from shardfit.data.datasets.task_files import find_task_files, header_memory, look_up_sources
from shardfit.data.sql.delta import with_delta_queries
from shardfit.storage.fs.permissions import restrict_like
from shardfit.storage.fs.reserve import release_reserve
from shardfit.storage.fs.sources import Source, find_sources
from shardfit.storage.fs.store import Store

if TYPE_CHECKING:  # These checks should not wait for PyTorch.
    from shardfit.kinds.protocol import Kind


def check_job(config: Config) -> None:
    """Check the files' headers, the device and the store, before anything slow is imported.

    A task with a query is checked only once its snapshot has taken the query's place.
    """
    _require_shared_files(config)
    tables = {}
    sources = []
    for name, task in with_delta_queries(config).tasks.items():
        if task.module:
            for split, urls in task.files().items():
                sources += find_sources(urls, f"tasks.{name}.{split}", any_file=True)
        elif not task.queries():
            tables[name] = look_up_sources(name, task)
            sources += [source for each in tables[name].values() for source in each]
    check_places(config)
    _restrict_store(config, sources)
    for name, found in tables.items():
        find_task_files(name, config.tasks[name], found, header_memory(config, name))


def find_kind(config: Config) -> "Kind":
    """Look a config's files up, and return its `Kind`: the object that reads them and trains its kind of model."""
    _require_shared_files(config)
    kind: type[Kind] = resolve_name(config.model_kind.trainer)
    return kind.find(config)


def check_store(kind: "Kind") -> None:
    """Check the device and the store, and close the store to those who cannot read the files."""
    check_places(kind.config)
    _restrict_store(kind.config, kind.sources())


def _require_shared_files(config: Config) -> None:
    """Refuse data files that the workers cannot see."""
    for name, task in config.tasks.items():
        for split, urls in task.files().items():
            require_shared(config.compute, f"tasks.{name}.{split}", urls)


def check_places(config: Config, *, has_files: bool = True) -> None:
    """Check that the config's device is there, and that its store can be written to."""
    if config.compute.device not in ("auto", "cpu") and not config.compute.is_remote:
        # Importing PyTorch takes seconds, which no other check should wait for.
        from shardfit.learning.runtime.devices import choose_device

        choose_device(config.compute.device)
    check_writable(config, has_files=has_files)


def check_writable(config: Config, *, has_files: bool = True) -> None:
    """Check that the model's folder can be written to, and make it private if the data has no permissions to copy.

    Unless it `has_files`, the config only stands in for a program's own data. If it cannot be written to, the disk may
    be full, so a file that reserves space is deleted and it is tried again.
    """
    require_shared(config.compute, "store", [config.store])
    home = Store(config.store) / config.name
    reads_local_files = has_files and not config.queries() and all(map(is_local, config.file_locations()))
    if home.local_path and not reads_local_files:
        # Any failure shows in the check below, with its fix.
        with suppress(OSError):
            home.local_path.mkdir(0o700, parents=True)
    try:
        home.check_writable()
    except InputError:
        if not release_reserve(home):
            raise
        home.check_writable()


def _restrict_store(config: Config, sources: Iterable[Source]) -> None:
    """Close the model's folder to users who cannot read the training files.

    Prepared rows, vocabularies and reports all give the data away, and all lie in that folder.
    """
    home = (Store(config.store) / config.name).local_path
    if not home:
        return
    cached_is_local = cache(is_local)
    paths = [source.path for source in sources if cached_is_local(source.location)]
    # The model takes over the words of its vectors, and all that its parent has learnt.
    for url in (config.model.encoder.vectors, config.model.init_from):
        path = Store(url).local_path if url and is_local(url) else None
        if path and path.exists():
            paths.append(str(path))
    try:
        restrict_like(home, paths)
    except OSError as error:
        raise InputError(
            f"store: {home} is open to users who cannot read the training files, and cannot be closed: "
            f"{error.strerror}. Use a store of your own, or let those users read the files."
        ) from error


def require_shared(compute: ComputeConfig, key: str, urls: Iterable[str]) -> None:
    """Refuse memory:// URLs unless all work runs in this process. `key` names them in the error."""
    if compute.engine != "inline" and any(url.startswith("memory://") for url in urls):
        raise InputError(
            f"{key} is a memory:// URL, which worker processes cannot see. "
            "Set compute.engine to inline, or use a folder."
        )
