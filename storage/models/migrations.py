"""Reading what formats 1 and 2 stored. Most of their records lack only fields that have defaults."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from statistics import NormalDist
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import BeforeValidator

from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.readings import Readings
from shardfit.learning.inputs.table_features import Features, NumberColumn
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.profiles.profiles import TARGET, Distribution, Profile
from shardfit.learning.targets.numbers import NumberTarget

_QUANTILES = 50
_SHARES = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
# In standard deviations, how far float32 may have moved a whole number.
_ROUNDING = 1e-5
# Format 1 knows only whether a column had gaps.
_ASSUMED_MISSING_SHARE = 0.5


def _with_current_readings(schema: Any) -> Any:
    """Bring the readings in a task's stored schema up to date."""
    if not isinstance(schema, dict):
        return schema
    readings = schema["features"].get("readings", {})
    for form in readings.get("forms", ()):
        # Format 2 has this beside highest_percentage, from which it follows.
        form.pop("is_share", None)
    for column in readings.get("dates", ()):
        # Format 1 lacks this field, and read every date such as 31-01-24 with the year last.
        column.setdefault("met_three_pairs", True)
    return schema


StoredSchema = Annotated[TaskSchema, BeforeValidator(_with_current_readings)]
"""A task's schema as a field of a record, in any format."""


def with_durations_as_learnt(table: pa.Table, readings: Readings) -> pa.Table:
    """Turn typed durations into counts of their own unit for a model of format 1, which learnt them that way."""
    is_format_1 = readings.decimal is None
    if not (is_format_1 and any(map(pa.types.is_duration, table.schema.types))):
        return table
    fields = [each.with_type(pa.int64()) if pa.types.is_duration(each.type) else each for each in table.schema]
    return table.cast(pa.schema(fields))


def without_holdout_keys(version: Any) -> Any:
    """Drop the obsolete field `holdout_keys` from a version's record of format 1.

    It runs before the record is validated. The version's prepared data says which rows were held out.
    """
    if not isinstance(version, dict):
        return version
    return {key: each for key, each in version.items() if key != "holdout_keys"}


def source_hash_of_format_2(files: Iterable[Path]) -> str:
    """Hash a module's source files as format 2 did."""
    hashes = (hashlib.sha256(each.read_bytes().replace(b"\r\n", b"\n")).digest() for each in files)
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()


def profile_from_features(schema: TaskSchema) -> Profile | None:
    """Estimate a table's profile from its bins and levels, since a model folder of format 1 has none."""
    features = schema.features
    if not isinstance(features, Features):
        return None
    inputs = {column.name: _distribution(column) for column in features.numbers}
    inputs |= {column.name: Distribution(missing=float("" in column.levels)) for column in features.categories}
    return Profile(rows=0, target=Distribution(missing=0), inputs=inputs)


def decoded(schema: TaskSchema, examples: Examples) -> pa.Table | None:
    """Work out a table's rows from their encoding, since prepared data of format 1 has no sample of them.

    Scaling is undone, and numbers that are nearly whole are rounded. An unknown category becomes `?`, and rows with an
    unknown label are left out. Return None if the task's inputs are no table.
    """
    features = schema.features
    if not isinstance(features, Features):
        return None
    matrix = examples["numbers"].double().numpy()
    columns = {}
    flags = iter(matrix[:, len(features.numbers) :].T)
    for column, values in zip(features.numbers, matrix.T, strict=False):
        if features.scaled:
            values = values * column.deviation + column.mean
        is_whole = np.abs(values - values.round()) < _ROUNDING * column.deviation
        values = np.where(is_whole, values.round(), values)
        if column.flags_missing:
            values = np.where(next(flags), np.nan, values)
        columns[column.name] = pa.array(values)
    for each, codes in zip(features.categories, examples["categories"].numpy().T, strict=True):
        columns[each.name] = pa.array(["?", *each.levels]).take(codes)
    targets = examples["target"].numpy()
    if isinstance(schema.target, NumberTarget):
        return pa.table(columns | {TARGET: targets})
    return pa.table(columns | {TARGET: schema.target.keys.take(targets.clip(0))}).filter(targets >= 0)


def _distribution(column: NumberColumn) -> Distribution:
    """Estimate a column's quantiles from its bins, or else take it to be normal."""
    if column.edges:
        # A bin's mean is about the share of the rows above its middle.
        below = np.array([0, *(1 - np.convolve(column.bin_means, [0.5, 0.5], "valid")), 1])
        quantiles = np.interp(_SHARES, below, column.edges)
    else:
        quantiles = column.mean + column.deviation * np.array([NormalDist().inv_cdf(share) for share in _SHARES])
    return Distribution(
        missing=_ASSUMED_MISSING_SHARE if column.flags_missing else 0.0,
        quantiles=quantiles.tolist(),
        extremes=column.edges[:1] + column.edges[-1:],
    )
