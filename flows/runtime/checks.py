"""The checks that come before any work. They are quick, and need neither Prefect nor Dask."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from shardfit.configs.compute import ComputeConfig
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.locations import is_local
from shardfit.data.datasets.task_files import TaskFiles, find_task_files
from shardfit.storage.fs.permissions import close_like
from shardfit.storage.fs.sources import Source, find_sources
from shardfit.storage.fs.store import Store


def check_job(config: Config) -> dict[str, TaskFiles]:
    """Check the files' headers, the device and the store, and return the files of each built-in task.

    A task with a query is checked only once its snapshot has taken the query's place.
    """
    for name, task in config.tasks.items():
        for split, urls in task.files().items():
            require_shared(config.compute, f"tasks.{name}.{split}", urls)
    files = {
        name: find_task_files(name, task) for name, task in config.tasks.items() if not (task.module or task.queries())
    }
    sources = [file.source for task in files.values() for split in task.splits.values() for file in split]
    for name, task in config.tasks.items():
        for split, urls in task.files().items() if task.module else ():
            sources += find_sources(urls, f"tasks.{name}.{split}", any_file=True)
    check_places(config)
    _close_store(config, sources)
    return files


def check_places(config: Config, *, has_files: bool = True) -> None:
    """Check the device and the store. Unless it `has_files`, the config only stands in for a program's own data."""
    require_shared(config.compute, "store", [config.store])
    if config.compute.device not in ("auto", "cpu") and config.compute.address is None:
        # Importing PyTorch takes seconds, which no other check should wait for.
        from shardfit.learning.runtime.devices import choose_device

        choose_device(config.compute.device)
    home = Store(config.store) / config.name
    urls = (url for task in config.tasks.values() for urls in task.files().values() for url in urls)
    if home.local_path and not (has_files and not config.queries() and all(map(is_local, urls))):
        # Such data has no mode to follow. Any failure shows in the check below, with its fix.
        with suppress(OSError):
            home.local_path.mkdir(0o700, parents=True)
    home.check_writable()


def _close_store(config: Config, sources: Iterable[Source]) -> None:
    """Prepared rows, vocabularies and reports all give the data away, and all lie in the model's folder."""
    if not (home := (Store(config.store) / config.name).local_path):
        return
    paths = [Path(source.path) for source in sources if is_local(source.location)]
    # The model takes over the words of its vectors, and all that its parent has learnt.
    others = filter(None, [config.model.encoder.vectors, config.model.init_from])
    paths += [path for url in others if is_local(url) and (path := Store(url).local_path) and path.exists()]
    try:
        close_like(home, paths)
    except OSError as error:
        raise InputError(
            f"store: {home} is open to users who cannot read the training files, and cannot be closed: "
            f"{error.strerror}. Use a store of your own, or let those users read the files."
        ) from error


def require_shared(compute: ComputeConfig, key: str, urls: Iterable[str]) -> None:
    if compute.engine != "inline" and any(url.startswith("memory://") for url in urls):
        raise InputError(
            f"{key} is a memory:// URL, which worker processes cannot see. "
            "Set compute.engine to inline, or use a folder."
        )
