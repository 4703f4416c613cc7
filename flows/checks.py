"""The checks that come before any work. They are quick, and need neither Prefect nor Dask."""

from collections.abc import Iterable

from shardfit.configs.compute import ComputeConfig
from shardfit.configs.errors import InputError
from shardfit.configs.schema import Config
from shardfit.storage.store import Store
from shardfit.storage.task_files import TaskFiles, find_task_files


def check_job(config: Config) -> dict[str, TaskFiles]:
    """Check the files' headers, the device and the store, and return each task's files."""
    for name, task in config.tasks.items():
        for split, urls in task.files().items():
            require_shared(config.compute, f"tasks.{name}.{split}", urls)
    files = {name: find_task_files(name, task) for name, task in config.tasks.items()}
    check_places(config)
    return files


def check_places(config: Config) -> None:
    """Check the device and the store."""
    require_shared(config.compute, "store", [config.store])
    if config.compute.device not in ("auto", "cpu") and config.compute.address is None:
        # Importing PyTorch takes seconds, which no other check should wait for.
        from shardfit.learning.devices import choose_device

        choose_device(config.compute.device)
    (Store(config.store) / config.name).check_writable()


def require_shared(compute: ComputeConfig, key: str, urls: Iterable[str]) -> None:
    if compute.engine != "inline" and any(url.startswith("memory://") for url in urls):
        raise InputError(
            f"{key} is a memory:// URL, which worker processes cannot see. "
            "Set compute.engine to inline, or use a folder."
        )
