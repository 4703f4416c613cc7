"""The policies that a backtest sets side by side, from its --vary options."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from shardfit.configs.loading import ConfigSource, load_config
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.locations import redacted
from shardfit.flows.backtesting.options import BacktestOptions, Span

EVERY = "every"
# A comma within brackets belongs to its value, as in [64,64].
_VALUE = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")
# Policies must replay the same rows, and be scored in the same way.
_FIXED = re.compile(r"(name|store|credentials|tasks|(compute|tracking|tune)(\..*)?|tasks\..*\.(train|dev|test|target))")


@dataclass(frozen=True)
class Policy:
    """One combination of the values of --vary.

    `settings` has the value of each varied key. It retrains on every `stride`-th night, starting with the first.
    """

    settings: Mapping[str, str]
    config: Config
    stride: int = 1

    def __str__(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.settings.items())

    def with_data_of(self, other: Config) -> Config:
        """Give its config with the store and the files of another, such as one whose queries have become files."""
        tasks = {}
        for name, task in self.config.tasks.items():
            source = other.tasks[name]
            tasks[name] = task.model_copy(update={"train": source.train, "dev": source.dev, "test": source.test})
        return self.config.model_copy(update={"store": other.store, "tasks": tasks})


def policies_of(
    source: ConfigSource, overrides: Sequence[str], vary: Sequence[str], options: BacktestOptions
) -> tuple[list[Policy], BacktestOptions]:
    """Make a policy for each combination of the values of --vary.

    The options are returned too, since varying `every` may set the time between the nights that all policies share.
    """
    varied: dict[str, list[str]] = {}
    for given in vary:
        key, values = _parse_vary(given)
        if key in varied:
            raise InputError(f"--vary names {key} twice. Give all its values at once, as in {key}=A,B,C.")
        varied[key] = values
    strides, options = _strides(varied.get(EVERY, ()), options)
    policies = []
    for combination in product(*varied.values()):
        settings = dict(zip(varied, combination, strict=True))
        own_overrides = [f"{key}={value}" for key, value in settings.items() if key != EVERY]
        config = load_config(source, [*overrides, *own_overrides])
        stride = strides[settings[EVERY]] if EVERY in settings else 1
        policies.append(Policy(settings, config, stride))
    return policies, options


def _parse_vary(given: str) -> tuple[str, list[str]]:
    """Split KEY=A,B,C into its key and its values."""
    key, _, text = (part.strip() for part in given.partition("="))
    values = [value.strip() for value in _VALUE.findall(text)]
    has_repeats = len(set(values)) < len(values)
    if not key or len(values) < 2 or has_repeats:
        raise InputError(
            f"--vary is {redacted(given)!r}. Give a key and two or more different values, as in every=7d,14d,28d or "
            "retrain.incremental=false,true."
        )
    if _FIXED.fullmatch(key):
        raise InputError(f"--vary names {key}, which all policies must share. Run a backtest for each value instead.")
    return key, values


def _strides(values: Sequence[str], options: BacktestOptions) -> tuple[dict[str, int], BacktestOptions]:
    """Work out how many nights lie between two retrains, for each of the `values` of --vary every.

    Without --every, plain numbers count files, and lengths of time set the time between nights. The options are
    returned with that time.
    """
    spans = [Span.of(f"--vary {EVERY}", value) for value in values]
    period = options.every
    if period is None and any(span.has_unit for span in spans):
        # The nights are as far apart as the longest time that divides all periods.
        seconds = math.gcd(*(round(span.amount) for span in spans))
        period = next((span for span in spans if span.amount == seconds), Span.of(f"--vary {EVERY}", f"{seconds}s"))
    strides = {}
    for span in spans:
        nights = span.amount / period.amount if period and period.amount else span.amount
        has_same_unit = span.has_unit == bool(period and period.has_unit)
        is_whole = nights >= 1 and math.isclose(nights, round(nights))
        if not (has_same_unit and is_whole):
            wanted = f"multiples of {period.text}" if options.every and period else "whole numbers of files, or times"
            raise InputError(f"{span}. Give {wanted}, and write them all alike.")
        strides[span.text] = round(nights)
    return strides, replace(options, every=period)
