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
    """Open a model folder by its path or fsspec URL, a config's champion, or the version in `CONFIG@3`.

    A model that was built by a factory runs that code. So it opens only if the config names that factory, or if
    you pass it: the function, or its name as package.module:function. The same goes for the `module` of a task of
    type torch.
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
    """Score two models, or whatever `load` opens, on the same labelled frame, files or query.

    Each metric has its value for `a` and for `b`, and the 95% `interval` of b less a. `changed` is the share of the
    `rows` whose prediction differs, and a regression has the `mean_change` too.
    """
    with ExitStack() as stack:

        def opened(model: Model | ConfigSource) -> Model:
            if isinstance(model, Model):
                return model
            return stack.enter_context(reaching(model, overrides, factory or module)).address.open()

        first = opened(a)
        second = opened(b)
        if isinstance(data, Mapping):
            data = Query.of(data, "data")
        if not isinstance(data, pd.DataFrame):
            data = stack.enter_context(as_file(data if isinstance(data, Query) else str(data), first, task))
        return compare_models(first, second, data, task, read)
