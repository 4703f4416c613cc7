"""Train PyTorch models in parallel with Prefect, and get the same weights after any crash."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardfit.configs.errors import DivergedError, InputError, ShardfitError, StoreError
    from shardfit.configs.loading import load_config
    from shardfit.configs.schema import Config
    from shardfit.flows.summary import TrainResult
    from shardfit.flows.train import train
    from shardfit.model import Model, load
    from shardfit.task_manager import TaskManager

__all__ = [
    "Config",
    "DivergedError",
    "InputError",
    "Model",
    "ShardfitError",
    "StoreError",
    "TaskManager",
    "TrainResult",
    "load",
    "load_config",
    "train",
]

# Every worker imports this package, so a name's module is imported only when the name is used.
_HOMES = {
    "Config": "configs.schema",
    "DivergedError": "configs.errors",
    "InputError": "configs.errors",
    "Model": "model",
    "ShardfitError": "configs.errors",
    "StoreError": "configs.errors",
    "TaskManager": "task_manager",
    "TrainResult": "flows.summary",
    "load": "model",
    "load_config": "configs.loading",
    "train": "flows.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
