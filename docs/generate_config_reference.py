"""Rewrite the tables of keys in config.md from the schema."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from shardfit.configs.keys import dotted_keys
from shardfit.configs.section import Section

PAGE = Path(__file__).with_name("config.md")
MARK = "<!-- `make docs` writes everything below from the schema. -->\n"


def choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in choices(member)]


def row(key: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(to_jsonable_python(field.default))}`"
    options = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
    return f"| `{key}` | {default} | {field.description}{f' One of {options}.' if ',' in options else ''} |"


def lines() -> Iterator[str]:
    sections: dict[str, list[str]] = {}
    for key, field in dotted_keys():
        if not isinstance(field.default, Section):
            sections.setdefault(key.partition(".")[0] if "." in key else "Top level", []).append(row(key, field))
    for heading, rows in sections.items():
        yield from ("", f"## {heading}", "", "| key | default | meaning |", "|---|---|---|", *rows)


def render() -> str:
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
