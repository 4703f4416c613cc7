"""Train PyTorch models in parallel with Prefect, and get the same weights after any crash."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardfit.callbacks import Checkpoint, Speedometer
    from shardfit.configs.errors import DivergedError, InputError, ShardfitError, StoreError
    from shardfit.configs.kvstore import KVStore
    from shardfit.configs.loading import load_config
    from shardfit.configs.schema import Config
    from shardfit.feed_forward import FeedForward
    from shardfit.storage.results import TrainResult
    from shardfit.flows.train import train
    from shardfit.learning.context import TrainingContext
    from shardfit.learning.initializers import Mixed, Normal, Uniform, Xavier
    from shardfit.learning.segments import Segment, Segments
    from shardfit.model import Model, load
    from shardfit.storage.all_reduce import AllReduceParameter
    from shardfit.task_manager import TaskManager

__all__ = [
    "AllReduceParameter",
    "Checkpoint",
    "Config",
    "DivergedError",
    "FeedForward",
    "InputError",
    "KVStore",
    "Mixed",
    "Model",
    "Normal",
    "Segment",
    "Segments",
    "ShardfitError",
    "Speedometer",
    "StoreError",
    "TaskManager",
    "TrainResult",
    "TrainingContext",
    "Uniform",
    "Xavier",
    "load",
    "load_config",
    "train",
]

# Every worker imports this package, so a name's module is imported only when the name is used.
_HOMES = {
    "AllReduceParameter": "storage.all_reduce",
    "Checkpoint": "callbacks",
    "Config": "configs.schema",
    "DivergedError": "configs.errors",
    "FeedForward": "feed_forward",
    "InputError": "configs.errors",
    "KVStore": "configs.kvstore",
    "Mixed": "learning.initializers",
    "Model": "model",
    "Normal": "learning.initializers",
    "Segment": "learning.segments",
    "Segments": "learning.segments",
    "ShardfitError": "configs.errors",
    "Speedometer": "callbacks",
    "StoreError": "configs.errors",
    "TaskManager": "task_manager",
    "TrainResult": "storage.results",
    "TrainingContext": "learning.context",
    "Uniform": "learning.initializers",
    "Xavier": "learning.initializers",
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
