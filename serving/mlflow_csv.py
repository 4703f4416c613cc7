"""Letting a CSV request to MLflow's scoring server reach a model as it was written.

MLflow reads it with pandas' guesses, by which the category NA is missing and 1.10 is 1.1. No signature turns those
off, and the model cannot undo them, so MLflow's reader is wrapped. Requests to other models still go to it.
"""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

import pandas as pd


class _CsvReader:
    """Stands in for MLflow's CSV reader, and reads the requests to shardfit's models as text."""

    def __init__(self, usual: Callable[..., pd.DataFrame]) -> None:
        """Wrap `usual`, MLflow's own reader, which still reads the requests to other models.

        `signatures` collects the input column names of each shardfit model that is loaded.
        """
        self._usual = usual
        self.signatures: set[frozenset[str]] = set()

    def __call__(self, csv_input: Any, schema: Any = None) -> pd.DataFrame:
        """Read a CSV request with every cell as text if it is for a shardfit model, and else leave it to MLflow."""
        if not self._is_ours(schema):
            return self._usual(csv_input, schema)
        try:
            return pd.read_csv(csv_input, dtype=str, keep_default_na=False, na_values=[""])
        except ValueError as error:
            refusal = import_module("mlflow.exceptions").MlflowException.invalid_parameter_value
            raise refusal(f"The request is not valid CSV: {error}. Send a header and rows.") from error

    def _is_ours(self, schema: Any) -> bool:
        """Tell whether an input schema is that of one of shardfit's models."""
        # `mlflow models predict` of 3.17 passes none, and has loaded only one model.
        if schema is None:
            return True
        if frozenset(schema.input_names()) not in self.signatures:
            return False
        untyped = import_module("mlflow.types.schema").AnyType
        return all(isinstance(column.type, untyped) for column in schema.inputs)


def read_csv_as_text(columns: Iterable[str]) -> None:
    """From now on, pass CSV requests as text to the model whose signature has these columns."""
    server: Any = import_module("mlflow.pyfunc.scoring_server")
    if not isinstance(server.parse_csv_input, _CsvReader):
        server.parse_csv_input = _CsvReader(server.parse_csv_input)
    server.parse_csv_input.signatures.add(frozenset(columns))
