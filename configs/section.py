"""What the sections of the schema are built from."""

import json
import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from shardfit.configs.locations import anchored


def base_of(info: ValidationInfo) -> Path:
    """The folder at which relative paths start."""
    return Path((info.context or {}).get("base", "."))


def _anchor(value: Any, info: ValidationInfo) -> Any:
    if value == "":
        raise ValueError("Give a path or a URL")
    return anchored(value, base_of(info)) if isinstance(value, str | os.PathLike) else value


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _as_word(value: Any) -> Any:
    """YAML makes other things of the words true and null and of a date, where the user meant text."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return value.isoformat() if isinstance(value, date) else value


def _check_import_name(name: str) -> str:
    module, _, function = name.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), function]):
        raise ValueError("Write it as package.module:function")
    return name


Location = Annotated[str, BeforeValidator(_anchor)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(_as_list), Field(min_length=1)]
Word = Annotated[str, BeforeValidator(_as_word)]
Words = Annotated[tuple[Word, ...], BeforeValidator(_as_list)]
Share = Annotated[float, Field(ge=0, lt=1)]
Widths = Annotated[tuple[PositiveInt, ...], BeforeValidator(_as_list)]
ImportName = Annotated[str, AfterValidator(_check_import_name)]


class Section(BaseModel):
    """A group of settings. It refuses keys that are unknown, or that would do nothing."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    # key -> (the key that it depends on, the values of that key under which it has an effect)
    applies_when: ClassVar[Mapping[str, tuple[str, tuple[object, ...]]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _accept_empty(cls, given: Any) -> Any:
        # YAML reads a heading whose keys are all commented out as null.
        return {} if given is None else given

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        for key, (switch, values) in self.applies_when.items():
            value, choice = getattr(self, key), getattr(self, switch)
            if key in self.changed_keys() and choice not in values:
                wanted = " or ".join("null" if each is None else str(each).lower() for each in values)
                raise ValueError(
                    f"{key} is {value!r}, but it does nothing while {switch} is {choice!r}. "
                    f"Remove it, or set {switch} to {wanted}"
                )
        return self

    def changed_keys(self) -> list[str]:
        """The keys that are not at their defaults."""
        return [key for key, field in type(self).model_fields.items() if getattr(self, key) != field.default]

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which the keys that the user left out take these values."""
        return self.model_copy(update={key: defaults[key] for key in defaults.keys() - self.model_fields_set})
