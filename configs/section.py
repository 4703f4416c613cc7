"""What the sections of the schema are built from."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    PositiveInt,
    ValidationInfo,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from shardfit.core.locations import anchored


def base_of(info: ValidationInfo) -> Path:
    """Return the folder at which relative paths start."""
    return Path((info.context or {}).get("base", "."))


def _anchor(value: Any, info: ValidationInfo) -> Any:
    """Make a relative path absolute, from the config's folder."""
    if value == "":
        raise ValueError("Give a path or a URL")
    return anchored(value, base_of(info)) if isinstance(value, str | os.PathLike) else value


def _as_list(value: Any) -> Any:
    """Put a single value into a list."""
    return value if value is None or isinstance(value, list | tuple) else [value]


def _as_word(value: Any) -> Any:
    """Turn back into text what YAML read as true, false, null or a date."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return value.isoformat() if isinstance(value, date) else value


def _check_import_name(name: str) -> str:
    """Refuse a name that is not written as package.module:function."""
    module, _, function = name.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), function]):
        raise ValueError("Write it as package.module:function")
    return name


def _check_levels(levels: tuple[float, ...]) -> tuple[float, ...]:
    """Check the levels of quantiles, and sort them."""
    if not all(0 < level < 1 for level in levels) or len(set(levels)) < len(levels):
        raise ValueError("Give different numbers between 0 and 1, such as [0.1, 0.9]")
    return tuple(sorted(levels))


Location = Annotated[str, BeforeValidator(_anchor)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(_as_list), Field(min_length=1)]
MaybeLocations = Annotated[tuple[Location, ...], BeforeValidator(_as_list)]
Word = Annotated[str, BeforeValidator(_as_word)]
Words = Annotated[tuple[Word, ...], BeforeValidator(_as_list)]
Share = Annotated[float, Field(ge=0, lt=1)]
Levels = Annotated[tuple[float, ...], BeforeValidator(_as_list), AfterValidator(_check_levels)]
Widths = Annotated[tuple[PositiveInt, ...], BeforeValidator(_as_list)]
ImportName = Annotated[str, AfterValidator(_check_import_name)]


Conditions = Mapping[str, tuple[str, tuple[object, ...]]]
"""For a key: the key that it depends on, and the values of that key under which it has an effect."""


@dataclass(frozen=True, eq=False)
class OneOf:
    """An annotation for a name that must be in a table, which may have grown since the schema was built."""

    table: Collection[str]

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        """Have pydantic check a value against the table as it is at that moment."""
        return core_schema.no_info_plain_validator_function(self._check)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Describe the field in JSON Schema as one of the table's present names."""
        return {"type": "string", "enum": list(self.table)}

    def _check(self, name: Any) -> str:
        """Refuse a name that is not in the table, and list those that are."""
        if not isinstance(name, str) or name not in self.table:
            *others, last = map(repr, self.table)
            raise ValueError(f"Input should be {', '.join(others)} or {last}")
        return name


def used_by(switch: str, keys: Mapping[str, Collection[str]]) -> Conditions:
    """Turn the `keys` that each value of `switch` uses into the values under which each key has an effect."""
    values_by_key: dict[str, list[str]] = {}
    for value, used_keys in keys.items():
        for key in dict.fromkeys(used_keys):
            values_by_key.setdefault(key, []).append(value)
    return {key: (switch, tuple(values)) for key, values in values_by_key.items()}


class Section(BaseModel):
    """A group of settings. It refuses keys that are unknown, or that would do nothing."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    applies_when: ClassVar[Conditions] = {}

    @model_validator(mode="before")
    @classmethod
    def _accept_empty(cls, given: Any) -> Any:
        """Read null as a section with no keys."""
        # YAML reads a heading whose keys are all commented out as null.
        return {} if given is None else given

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        """Refuse a key that is set while another key's value leaves it without effect."""
        for key, (switch, values) in self.conditions().items():
            value = getattr(self, key)
            choice = getattr(self, switch)
            if key in self.changed_keys() and choice not in values:
                wanted = " or ".join("null" if each is None else str(each).lower() for each in values)
                raise ValueError(
                    f"{key} is {value!r}, but it does nothing while {switch} is {choice!r}. "
                    f"Remove it, or set {switch} to {wanted}"
                )
        return self

    @classmethod
    def conditions(cls) -> Conditions:
        """Return the keys that have an effect only under some values of another key."""
        return cls.applies_when

    def changed_keys(self) -> list[str]:
        """List the keys that are not at their defaults."""
        return [key for key, field in type(self).model_fields.items() if getattr(self, key) != field.default]

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy in which the keys that the user left out take these values."""
        return self.model_copy(update={key: defaults[key] for key in defaults.keys() - self.model_fields_set})
