"""Opening a trained model, and setting two side by side."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import pandas as pd

from shardfit.configs.loading import ConfigSource
from shardfit.configs.sql.query import Query
from shardfit.flows.runtime.references import reaching
from shardfit.learning.networks.network import Factory
from shardfit.serving.analysis.comparing import compare_models
from shardfit.serving.queries import as_file
from shardfit.serving.scorer import Location
from shardfit.serving.trained_model import Model

__all__ = ["Model", "compare", "load"]


def load(
    model: ConfigSource,
    *,
    factory: str | Factory | None = None,
    module: str | type | None = None,
    overrides: Sequence[str] = (),
) -> Model:
    """Open a trained model.

    A model that was built by a factory or a module runs that code. So it opens only if the config names it, or if you
    pass it.

    Args:
        model: A model folder's path or fsspec URL, a config for its champion, or "CONFIG@3" for a version.
        factory: The function that built the network, or its name as package.module:function.
        module: The class of a task of type torch, or its name as package.module:Class.
        overrides: Settings of the config to change, each as KEY=VALUE.

    Returns:
        The model, with the methods `predict`, `evaluate` and `explain`.

    Example:
        >>> model = shardfit.load("income.yaml")
        >>> model.predict(pd.read_csv("new.csv"))["prediction"]
    """
    with reaching(model, overrides, factory or module) as reference:
        return reference.address.open()


def compare(
    a: Model | ConfigSource,
    b: Model | ConfigSource,
    data: pd.DataFrame | Location | Mapping[str, str] | Query,
    task: str | None = None,
    read: Sequence[str] = (),
    *,
    factory: str | Factory | None = None,
    module: str | type | None = None,
    overrides: Sequence[str] = (),
) -> dict[str, Any]:
    """Score two models on the same labelled rows.

    Args:
        a: An open model, or whatever `load` opens.
        b: The model to compare with it.
        data: A frame, a file, URL or glob, or a query as {"sql": ..., "url": ...}.
        task: The task, if the models have several.
        read: Settings for reading the files, such as ["encoding=cp1252"].
        factory: As for `load`.
        module: As for `load`.
        overrides: As for `load`.

    Returns:
        For each metric, its value for "a" and for "b", and the 95% "interval" of b less a. "changed" is the share of
        the "rows" whose prediction differs, and a regression has the "mean_change" too.

    Example:
        >>> found = shardfit.compare("income.yaml@1", "income.yaml", "labelled.csv")
        >>> low, high = found["accuracy"]["interval"]
    """
    with ExitStack() as stack:

        def opened(model: Model | ConfigSource) -> Model:
            """Open a model unless it is open already. Its credentials stay in force until the comparison ends."""
            if isinstance(model, Model):
                return model
            return stack.enter_context(reaching(model, overrides, factory or module)).address.open()

        first = opened(a)
        second = opened(b)
        if isinstance(data, Mapping):
            data = Query.of(data, "data")
        if not isinstance(data, pd.DataFrame):
            source = data if isinstance(data, Query) else str(data)
            data = stack.enter_context(as_file(source, first, task))
        return compare_models(first, second, data, task, read)
