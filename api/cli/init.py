"""The commented config that `shardfit init` writes."""

import io
import os
import re
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML

from shardfit.cli.task_keys import FileSurvey
from shardfit.configs.keys import ANY_NAME, dotted_keys
from shardfit.configs.loading import override_reading
from shardfit.configs.reading import ReadConfig
from shardfit.configs.schema import LONGEST_NAME, Config
from shardfit.configs.section import Section
from shardfit.configs.task import TaskConfig
from shardfit.core.errors import InputError
from shardfit.core.locations import anchored, redacted
from shardfit.storage.fs.store import whole_file
from shardfit.task_manager import TaskManager

_TEXT_KEYS = {"inference", "encoder", "head_hidden"}
_COMMENT_WIDTH = 100
_NEVER_WRAP = 1 << 20
_OPENING = "# A line that starts with `# key:` shows a default. Remove the `# ` to change it."


@dataclass(frozen=True)
class Starter:
    """A config that was written. `keys` are those that its file needs, each as a line of YAML."""

    path: Path
    task_type: str
    date_column: str | None
    keys: Sequence[str]
    # Why training would refuse the file all the same.
    refusal: str | None


def write_starter(data: str, target: str, output: Path | None, read: Sequence[str]) -> Starter:
    """Write a commented config that predicts `target` from the data file, and check that its rows can be prepared.

    An existing file is never replaced.
    """
    reading = override_reading(ReadConfig(), read)
    location = anchored(data, Path())
    task = TaskConfig(type="classification", train=(location,), target=target, read=reading)
    survey = FileSurvey.of(target, task)
    name = _model_name(location)
    path = output or Path(f"{name}.yaml")
    train = data
    if location != data:
        # A relative path in a config starts at the config's folder.
        train = os.path.relpath(location, path.absolute().parent)
    needed = survey.needed_keys()
    dates = survey.date_columns
    keys = {"type": survey.task_type, "train": train, "target": target}
    keys |= {f"read.{key}": value for key, value in reading.model_dump(exclude_defaults=True).items()}
    keys |= needed
    given = {f"tasks.{ANY_NAME}.{key}": value for key, value in keys.items()}
    given["name"] = name
    defaults = Config(name=name, tasks={target: task}).model_dump(include={"model", "training"})
    text = "\n".join([_OPENING, *_config_lines(given, defaults, target, dates), ""])
    write_new(path, text, "Name another file with --output")
    shown = [f"{key}: {as_yaml(value)}" for key, value in needed.items()]
    date_column = dates[0] if dates else None
    return Starter(path, survey.task_type, date_column, shown, _preparation_error(path))


def _model_name(location: str) -> str:
    """Make a model's name from that of its data file, as in sales-2024 for sales_2024.csv.gz."""
    without_query = redacted(location).partition("?")[0]
    stem = Path(without_query).name.partition(".")[0]
    name = re.sub(r"[\W_]+", "-", stem).strip("-")
    return name[:LONGEST_NAME] or "model"


def write_new(path: Path, text: str, fix: str) -> None:
    """Write a file, but never over another. `fix` is the advice in the error if that fails."""
    try:
        with whole_file(path, exclusive=True) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. {fix}.") from error


def _preparation_error(path: Path) -> str | None:
    """Prepare the data as training would, in a store that is thrown away, and give any error."""
    with tempfile.TemporaryDirectory(prefix="shardfit-") as store:
        try:
            _ = TaskManager(path, [f"store={as_yaml(store)}"]).tasks
        except InputError as error:
            return str(error)
    return None


def _config_lines(given: dict[str, Any], defaults: dict[str, Any], task: str, dates: Sequence[str]) -> Iterator[str]:
    """Yield the lines of a starter config: each setting that applies to tables, below its description.

    A setting is set if it is `given`, and else commented out at its default. `dates` are the file's columns of dates.
    """
    for key, field in dotted_keys():
        if _TEXT_KEYS & set(key.split(".")) or key.startswith("training.parts."):
            continue
        indent = "  " * key.count(".")
        name = key.rpartition(".")[2]
        if not indent:
            yield ""
        comment = f"{indent}## "
        yield from textwrap.wrap(
            field.description or "", _COMMENT_WIDTH, initial_indent=comment, subsequent_indent=comment
        )
        if key == "tasks":
            yield f"tasks:\n  {as_yaml(task)}:"
        elif isinstance(field.default, Section):
            yield f"{indent}{name}:"
        elif key in given:
            yield f"{indent}{name}: {as_yaml(given[key])}"
        elif key == f"tasks.{ANY_NAME}.time" and dates:
            yield f"{indent}## If the rows are not in order of date, remove the `# ` below to predict later rows."
            yield f"{indent}# {name}: {as_yaml(dates[0])}"
        else:
            path = key.split(".")
            default = reduce(getitem, path, defaults) if path[0] in defaults else field.default
            yield f"{indent}# {name}: {as_yaml(default)}"


def as_yaml(value: Any) -> str:
    """Write a value as one line of YAML, without the dots that mark the end of a bare value."""
    yaml = YAML(typ="safe", pure=True)
    text = io.StringIO()
    yaml.default_flow_style = True
    yaml.width = _NEVER_WRAP
    yaml.dump(to_jsonable_python(value), text)
    return text.getvalue().removesuffix("...\n").strip()
