"""The schema as a flat list of dotted keys."""

from collections.abc import Iterator
from typing import TypeGuard, get_args, get_origin

from pydantic.fields import FieldInfo

from shardfit.configs.schema import Config
from shardfit.configs.section import Section

ANY_NAME = "NAME"


def dotted_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every key in order, each heading before its members. A task's or part's name appears as NAME."""
    for name, field in section.model_fields.items():
        key = prefix + name
        kind = field.annotation
        yield key, field
        if get_origin(kind) is dict and _is_section(get_args(kind)[1]):
            yield from dotted_keys(get_args(kind)[1], f"{key}.{ANY_NAME}.")
        elif _is_section(kind):
            yield from dotted_keys(kind, f"{key}.")


def _is_section(kind: object) -> TypeGuard[type[Section]]:
    """Tell whether a field's annotation is a section of the config, with keys of its own."""
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)
