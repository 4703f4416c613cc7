"""Train PyTorch models in parallel with Prefect, and get the same weights after any crash."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardfit.callbacks import Checkpoint, Speedometer
    from shardfit.configs.errors import DivergedError, InputError, ShardfitError, StoreError
    from shardfit.configs.kvstore import KVStore
    from shardfit.configs.loading import load_config
    from shardfit.configs.schema import Config
    from shardfit.export import export_onnx
    from shardfit.feed_forward import FeedForward
    from shardfit.flows.predict import predict
    from shardfit.flows.retrain import retrain
    from shardfit.flows.train import train
    from shardfit.learning.context import TrainingContext
    from shardfit.learning.initializers import Mixed, Normal, Uniform, Xavier
    from shardfit.learning.segments import Segment, Segments
    from shardfit.model import Model, load
    from shardfit.storage.all_reduce import AllReduceParameter
    from shardfit.storage.batch_folder import PredictResult
    from shardfit.storage.results import RetrainResult, TrainResult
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
    "PredictResult",
    "RetrainResult",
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
    "export_onnx",
    "load",
    "load_config",
    "predict",
    "retrain",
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
    "PredictResult": "storage.batch_folder",
    "RetrainResult": "storage.results",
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
    "export_onnx": "export",
    "load": "model",
    "load_config": "configs.loading",
    "predict": "flows.predict",
    "retrain": "flows.retrain",
    "train": "flows.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
