"""Reading what formats 1 and 2 stored. Most of their records lack only fields that have defaults."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa

from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.table_features import Features, NumberColumn
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.profiles.profiles import TARGET, Distribution, Profile
from shardfit.learning.targets.numbers import NumberTarget

_SHARES = (np.arange(50) + 0.5) / 50


def without_holdout_keys(version: Any) -> Any:
    """A version of format 1 names the columns that it held rows out by. Its prepared rows tell more."""
    return (
        {key: each for key, each in version.items() if key != "holdout_keys"} if isinstance(version, dict) else version
    )


def source_hash_of_format_2(files: Iterable[Path]) -> str:
    """The hash that a version of format 2 has of its module's source."""
    hashes = (hashlib.sha256(each.read_bytes().replace(b"\r\n", b"\n")).digest() for each in files)
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()


def profile_from_features(schema: TaskSchema) -> Profile | None:
    """A model folder of format 1 has no profile, but a table's bins and levels say much of what one would."""
    if not isinstance(features := schema.features, Features):
        return None
    inputs = {column.name: _distribution(column) for column in features.numbers}
    inputs |= {column.name: Distribution(missing=float("" in column.levels)) for column in features.categories}
    return Profile(rows=0, target=Distribution(missing=0), inputs=inputs)


def decoded(schema: TaskSchema, examples: Examples) -> pa.Table | None:
    """Prepared data of format 1 has no sample of its dev rows, but a table's can be worked out from their encoding."""
    if not isinstance(features := schema.features, Features):
        return None
    matrix = examples["numbers"].double().numpy()
    columns = {}
    flags = iter(matrix[:, len(features.numbers) :].T)
    for column, values in zip(features.numbers, matrix.T, strict=False):
        values = values * column.deviation + column.mean if features.scaled else values
        # Rounding makes whole numbers whole again.
        values = np.where(np.abs(values - values.round()) < 1e-5 * column.deviation, values.round(), values)
        columns[column.name] = pa.array(np.where(next(flags) if column.flags_missing else False, np.nan, values))
    for each, codes in zip(features.categories, examples["categories"].numpy().T, strict=True):
        columns[each.name] = pa.array(["?", *each.levels]).take(codes)
    targets = examples["target"].numpy()
    if isinstance(schema.target, NumberTarget):
        return pa.table(columns | {TARGET: targets})
    return pa.table(columns | {TARGET: schema.target.keys.take(targets.clip(0))}).filter(targets >= 0)


def _distribution(column: NumberColumn) -> Distribution:
    if column.edges:
        # A bin's mean is about the share of the rows above its middle.
        below = np.array([0, *(1 - np.convolve(column.bin_means, [0.5, 0.5], "valid")), 1])
        quantiles = np.interp(_SHARES, below, column.edges)
    else:
        quantiles = column.mean + column.deviation * np.array([NormalDist().inv_cdf(share) for share in _SHARES])
    return Distribution(
        missing=0.5 * column.flags_missing,
        quantiles=quantiles.tolist(),
        extremes=column.edges[:1] + column.edges[-1:],
    )
