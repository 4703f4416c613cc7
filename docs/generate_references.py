"""Rewrite the keys in config.md from the schema, and the commands in commands.md from the command line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from shardfit.cli import app
from shardfit.configs.keys import dotted_keys
from shardfit.configs.section import OneOf, Section

MARK = "<!-- `make docs` writes everything below from the code. -->\n"


def choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in choices(member)]


def row(key: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(to_jsonable_python(field.default))}`"
    tabled = [choice for each in field.metadata if isinstance(each, OneOf) for choice in each.table]
    options = ", ".join(f"`{choice}`" for choice in [*tabled, *choices(field.annotation)])
    return f"| `{key}` | {default} | {field.description}{f' One of {options}.' if ',' in options else ''} |"


def config_lines() -> Iterator[str]:
    sections: dict[str, list[str]] = {}
    for key, field in dotted_keys():
        if not isinstance(field.default, Section):
            sections.setdefault(key.partition(".")[0] if "." in key else "Top level", []).append(row(key, field))
    for heading, rows in sections.items():
        yield from ("", f"## {heading}", "", "| key | default | meaning |", "|---|---|---|", *rows)


def command_lines() -> Iterator[str]:
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        usage = " ".join(["shardfit", name, *(each.metavar for each in arguments)])
        yield from ("", f"### `{usage}`", "", command.help, "", "| takes | meaning |", "|---|---|")
        for each in command.params:
            flags = [] if each in arguments else [", ".join(each.opts)]
            default = f" By default, `{each.default}`." if each.default and each.metavar else ""
            yield f"| `{' '.join(filter(None, [*flags, each.metavar]))}` | {each.help}{default} |"


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    generated = {
        Path(__file__).with_name("config.md"): config_lines(),
        Path(__file__).with_name("commands.md"): command_lines(),
    }
    return {
        page: page.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n" for page, lines in generated.items()
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
