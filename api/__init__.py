"""Train PyTorch models in parallel with Prefect, and get the same weights after any crash.

Example:
    >>> import shardfit
    >>> result = shardfit.train("income.yaml")
    >>> model = shardfit.load(result.model)
    >>> model.predict({"age": 41, "education": "Masters"})

`retrain` keeps a model up to date, `tune` searches its settings, and `backtest` replays its history. `FeedForward`
trains a module of your own on arrays.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardfit.builder.callbacks import Checkpoint as Checkpoint, Speedometer as Speedometer
    from shardfit.builder.feed_forward import FeedForward as FeedForward
    from shardfit.configs.kvstore import KVStore as KVStore
    from shardfit.configs.loading import load_config as load_config
    from shardfit.configs.schema import Config as Config
    from shardfit.core.errors import (
        DivergedError as DivergedError,
        InputError as InputError,
        ShardfitError as ShardfitError,
        StoreError as StoreError,
    )
    from shardfit.export import export_onnx as export_onnx
    from shardfit.flows.backtest import backtest as backtest
    from shardfit.flows.predict import predict as predict
    from shardfit.flows.retrain import retrain as retrain
    from shardfit.flows.train import train as train
    from shardfit.flows.tune import tune as tune
    from shardfit.learning.feed_forward.initializers import (
        Mixed as Mixed,
        Normal as Normal,
        Uniform as Uniform,
        Xavier as Xavier,
    )
    from shardfit.learning.training.context import TrainingContext as TrainingContext
    from shardfit.learning.training.segments import Segment as Segment, Segments as Segments
    from shardfit.model import Model as Model, compare as compare, load as load
    from shardfit.serving.batch_folder import PredictResult as PredictResult
    from shardfit.storage.runs.all_reduce import AllReduceParameter as AllReduceParameter
    from shardfit.storage.runs.replay_results import BacktestResult as BacktestResult
    from shardfit.storage.runs.results import (
        RetrainResult as RetrainResult,
        TrainResult as TrainResult,
        TuneResult as TuneResult,
    )
    from shardfit.task_manager import TaskManager as TaskManager

# Every worker imports this package, so a name's module is imported only when the name is used.
_MODULE_OF = {
    "AllReduceParameter": "storage.runs.all_reduce",
    "BacktestResult": "storage.runs.replay_results",
    "Checkpoint": "builder.callbacks",
    "Config": "configs.schema",
    "DivergedError": "core.errors",
    "FeedForward": "builder.feed_forward",
    "InputError": "core.errors",
    "KVStore": "configs.kvstore",
    "Mixed": "learning.feed_forward.initializers",
    "Model": "model",
    "Normal": "learning.feed_forward.initializers",
    "PredictResult": "serving.batch_folder",
    "RetrainResult": "storage.runs.results",
    "Segment": "learning.training.segments",
    "Segments": "learning.training.segments",
    "ShardfitError": "core.errors",
    "Speedometer": "builder.callbacks",
    "StoreError": "core.errors",
    "TaskManager": "task_manager",
    "TrainResult": "storage.runs.results",
    "TrainingContext": "learning.training.context",
    "TuneResult": "storage.runs.results",
    "Uniform": "learning.feed_forward.initializers",
    "Xavier": "learning.feed_forward.initializers",
    "backtest": "flows.backtest",
    "compare": "model",
    "export_onnx": "export",
    "load": "model",
    "load_config": "configs.loading",
    "predict": "flows.predict",
    "retrain": "flows.retrain",
    "train": "flows.train",
    "tune": "flows.tune",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    """Import a public name from its module on first use."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    """List the public names too, though they are not imported yet."""
    return sorted({*globals(), *__all__})
