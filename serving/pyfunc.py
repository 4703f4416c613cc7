"""What `mlflow.pyfunc.load_model` opens. Models in users' registries import it by this name, so it cannot move."""

import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd

from shardfit.core.errors import InputError
from shardfit.data.columns.layout import layout_of
from shardfit.learning.runtime.devices import choose_device
from shardfit.serving.mlflow_csv import read_csv_as_text
from shardfit.serving.module_model import ModuleAddress
from shardfit.serving.trained_model import Model, ModelAddress
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import read_description

_OLDEST_MLFLOW = (3, 17)


def refuse_old_mlflow() -> None:
    """Refuse a release that drops the index of a frame before the model sees it."""
    version = import_module("mlflow").__version__
    if tuple(map(int, re.findall(r"\d+", version))) < _OLDEST_MLFLOW:
        oldest = ".".join(map(str, _OLDEST_MLFLOW))
        raise InputError(
            f"MLflow is at version {version}, which drops a frame's index, so predictions could land on other rows. "
            f'Upgrade it: pip install "mlflow>={oldest}", or mlflow-skinny if that is what you have.'
        )


class PyfuncModel:
    """A model within MLflow.

    Loading any MLflow model runs its code, so whoever loads this one trusts the code that lies in it.
    """

    def __init__(self, data: Path) -> None:
        """Load the model from the folder that MLflow unpacked, with any of the user's code that lies beside it."""
        refuse_old_mlflow()
        folder = Store(str(data.absolute() / "model"))
        stored = read_description(folder)
        code = str(data.absolute() / "factory")
        self._model: Model
        if stored.module:
            self._model = ModuleAddress(folder, stored.module.name, code).open().to(choose_device("auto"))
            return
        self._model = ModelAddress(folder, stored.network.factory, code).open()
        layouts = [layout_of(task, task.settings) for task in stored.tasks.values()]
        read_csv_as_text(name for layout in layouts for name in layout.input_columns)

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """Return only the columns that shardfit's `predict` adds."""
        # With no signature to go by, as for a module, MLflow passes dicts as they come.
        if not isinstance(model_input, pd.DataFrame):
            model_input = pd.DataFrame(model_input)
        predicted = self._model.predict(model_input, (params or {}).get("task") or None)
        return predicted.iloc[:, len(model_input.columns) :]
