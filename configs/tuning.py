"""The settings of a hyperparameter search."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import Field, JsonValue, ValidationError, field_validator, model_validator
from pydantic_core import to_jsonable_python

from shardfit.configs.section import Location, Section
from shardfit.core.locations import redacted_within

_MOST_KEYS = 32
_MOST_CHOICES = 100
_SHAPES = "Give a list of values, or a range such as {low: 0.0001, high: 0.03, log: true}"


class Range(Section):
    """The numbers from `low` to `high`, both included."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        """Refuse a range that is empty, or that is logarithmic and does not lie above 0."""
        if self.low >= self.high:
            raise ValueError(f"low is {self.low} and high is {self.high}. Make low the smaller")
        if self.log and self.low <= 0:
            raise ValueError(f"low is {self.low}, which has no logarithm. Raise it above 0, or remove log")
        return self


Dimension = Range | tuple[JsonValue, ...]


class TuneConfig(Section):
    """What `tune` searches. Other commands do not read it."""

    trials: int = Field(20, ge=1, le=1000, description="The settings to try. Raising it continues the search.")
    space: dict[str, Dimension] | None = Field(
        None,
        description="For each dotted key, a list or a range: {low: 0.0001, high: 0.03, log: true}. Unset, it "
        "surrounds the config's values.",
    )
    concurrency: int = Field(
        4, ge=1, description="Trials that are chosen and run together. Changing it starts a new search."
    )
    prune: bool = Field(True, description="Stop trials that trail three quarters of the earlier ones.")
    output: Location | None = Field(
        None, description="The tuned config's file. Unset, income.yaml gives income.tuned.yaml."
    )

    @field_validator("space", mode="before")
    @classmethod
    def _read_space(cls, given: Any) -> dict[str, Dimension] | None:
        """Check the search space, and return it by sorted dotted keys."""
        if given is None:
            return None
        if not isinstance(given, Mapping):
            raise ValueError("Give dotted keys, each with a list of values or a range")
        by_key = dict(_flattened(given))
        # The order in which keys are written must not reach the trials.
        space = {key: by_key[key] for key in sorted(by_key) if by_key[key] is not None}
        if not 0 < len(space) <= _MOST_KEYS:
            raise ValueError(f"it has {len(space)} keys. Give from 1 to {_MOST_KEYS}, or remove it for the default")
        return {key: _dimension(key, each) for key, each in space.items()}

    @field_validator("output")
    @classmethod
    def _check_output(cls, output: str | None) -> str | None:
        """Refuse an `output` that is no local YAML file."""
        if output and ("://" in output or not output.lower().endswith((".yaml", ".yml"))):
            raise ValueError("Give the path of a local file that ends in .yaml")
        return output


def _flattened(given: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Join nested sections into dotted keys again, since TOML and --set split them. A range stays whole."""
    for name, value in given.items():
        if _is_a_section(value):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _is_a_section(value: Any) -> bool:
    """Tell whether a value is a nested section of settings, and not a range or a list of choices.

    Any mapping that is not empty is one, unless its `low` or `high` is a single value, which makes it a range.
    """
    if not (isinstance(value, Mapping) and value):
        return False
    return all(isinstance(value[end], Mapping | list) for end in ("low", "high") if end in value)


def _dimension(key: str, given: Any) -> Dimension:
    """Check one key's range or list of values, and drop repeated values."""
    if isinstance(given, Mapping | Range):
        try:
            return Range.model_validate(given)
        except ValidationError as error:
            # An error of Range's own check has its reason there.
            context = error.errors()[0].get("ctx", {})
            reason = context.get("error", "A range has two numbers, low and high, and log")
            raise ValueError(f"{key} is {redacted_within(given)!r}: {reason}") from None
    if not isinstance(given, list | tuple):
        raise ValueError(f"{key} has {redacted_within(given)!r}. {_SHAPES}")
    if not given:
        raise ValueError(f"{key} has 0 values. {_SHAPES}")
    if len(given) > _MOST_CHOICES:
        raise ValueError(f"{key} has {len(given)} values. Give up to {_MOST_CHOICES}")
    choices = to_jsonable_python(given)
    if redacted_within(choices) != choices:
        raise ValueError(f"a value of {key} may hold a credential, and would be in the report. Use the environment")
    distinct = {json.dumps(each, sort_keys=True): each for each in choices}
    return tuple(distinct.values())
