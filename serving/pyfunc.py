"""What `mlflow.pyfunc.load_model` opens. Models in users' registries import it by this name, so it cannot move."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from shardfit.serving.trained_model import ModelAddress
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import read_description


class PyfuncModel:
    """Loading any MLflow model runs its code, so whoever loads this one trusts the factory that lies in it."""

    def __init__(self, data: Path) -> None:
        folder = Store(str(data.absolute() / "model"))
        factory = read_description(folder).network.factory
        self._model = ModelAddress(folder, factory, str(data.absolute() / "factory")).open()

    def predict(self, model_input: pd.DataFrame, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """Only the columns that shardfit's `predict` adds."""
        predicted = self._model.predict(model_input, (params or {}).get("task") or None)
        return predicted.iloc[:, len(model_input.columns) :]
