"""Rewrite the keys in config.md from the schema, and the commands in commands.md from the command line."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from shardfit.cli import app
from shardfit.configs.keys import dotted_keys
from shardfit.configs.section import OneOf, Section

REFERENCE = Path(__file__).with_name("reference")
# A part's optimizer has the same keys as the main one, so they are listed once.
PART_OPTIMIZER = "training.parts.NAME.optimizer"
MARK = "<!-- `make docs` writes everything below from the code. -->\n"


def choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in choices(member)]


def row(key: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(to_jsonable_python(field.default))}`"
    tabled = [choice for each in field.metadata if isinstance(each, OneOf) for choice in each.table]
    options = [*tabled, *choices(field.annotation)]
    meaning = field.description
    if len(options) > 1 and not set(options) <= set(re.findall(r"\w+", meaning)):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in options)}."
    return f"| `{key}` | {default} | {meaning} |"


def config_lines() -> Iterator[str]:
    sections: dict[str, list[str]] = {}
    for key, field in dotted_keys():
        if key == f"{PART_OPTIMIZER}.name":
            sections["training"].append(f"| `{PART_OPTIMIZER}.*` | | The keys and defaults of `training.optimizer`. |")
        elif not isinstance(field.default, Section) and not key.startswith(PART_OPTIMIZER):
            sections.setdefault(key.partition(".")[0] if "." in key else "Top level", []).append(row(key, field))
    for heading, rows in sections.items():
        yield from ("", f"## {heading}", "", "| key | default | meaning |", "|---|---|---|", *rows)


def parameter(each) -> tuple[str, str]:
    """An argument or option as it is typed, and what it means."""
    flags = [] if each.param_type_name == "argument" else [", ".join(each.opts)]
    default = f" Default `{each.default}`." if each.default and each.metavar else ""
    return " ".join(filter(None, [*flags, each.metavar])), f"{each.help}{default}"


def parameter_list(parameters: list[tuple[str, str]]) -> list[str]:
    items = [f"- `{typed}`: {meaning}" for typed, meaning in parameters]
    return ["", *items] if items else []


def command_lines() -> Iterator[str]:
    commands = typer.main.get_command(app).commands
    uses = Counter(parameter(each) for command in commands.values() for each in command.params)
    shared = [each for each, count in uses.items() if count > 2]
    yield from ("", "## Shared arguments and options", *parameter_list(shared))
    for name, command in commands.items():
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        options = [each for each in command.params if each.param_type_name != "argument"]
        common = [f"[{each.opts[0]}]" for each in options if parameter(each) in shared]
        yield from ("", f"## {name}", "", f"`{' '.join(['shardfit', name, *arguments, *common])}`", "", command.help)
        yield from parameter_list([each for each in map(parameter, command.params) if each not in shared])


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    generated = {
        REFERENCE / "config.md": config_lines(),
        REFERENCE / "commands.md": command_lines(),
    }
    return {
        page: page.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n" for page, lines in generated.items()
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
