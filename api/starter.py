"""The files that `shardfit init` writes: a commented config, and Prefect deployments for it."""

import io
import os
import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML

from shardfit.configs.errors import InputError
from shardfit.configs.keys import ANY_NAME, dotted_keys
from shardfit.configs.loading import load_config, override_reading
from shardfit.configs.locations import anchored, redacted
from shardfit.configs.reading import ReadConfig
from shardfit.configs.schema import TaskConfig, TaskType
from shardfit.configs.section import Section
from shardfit.storage.cells import read_cells
from shardfit.storage.census import Census
from shardfit.storage.store import whole_file
from shardfit.storage.task_files import find_task_files

DEPLOYMENTS = Path("prefect.yaml")

_MOST_NUMBERED_CLASSES = 20
_TEXT_KEYS = {"text", "inference", "encoder", "head_hidden"}
_OPENING = "# A line that starts with `# key:` shows a default. Remove the `# ` to change it."


def write_starter(data: str, target: str, output: Path | None, read: Sequence[str]) -> tuple[Path, TaskType]:
    """Write a config for the file, never over another. Returns its path and the task type that was guessed."""
    reading, location = override_reading(ReadConfig(), read), anchored(data, Path())
    task_type = _guess_type(TaskConfig(type="classification", train=(location,), target=target, read=reading), target)
    stem = Path(redacted(location).partition("?")[0]).name.partition(".")[0]
    name = re.sub(r"[\W_]+", "-", stem).strip("-")[:80] or "model"
    path = output or Path(f"{name}.yaml")
    train = os.path.relpath(location, path.absolute().parent) if location != data else data
    task = f"tasks.{ANY_NAME}"
    given = {"name": name, f"{task}.type": task_type, f"{task}.train": train, f"{task}.target": target}
    given |= {f"{task}.read.{key}": value for key, value in reading.model_dump(exclude_defaults=True).items()}
    _write_new(path, "\n".join([_OPENING, *_lines(given, target), ""]), "Name another file with --output")
    return path, task_type


def write_deployments(path: Path) -> str:
    """Write prefect.yaml into the working directory, never over another. Returns the deployments' name."""
    config = load_config(path)
    task, settings = next(iter(config.tasks.items()))
    data = [redacted(url) if "://" in url else os.path.relpath(url) for url in settings.test or settings.train]
    values = {"name": config.name, "config": os.path.relpath(path.expanduser()), "task": task, "data": data}
    written = {key: _as_yaml(value) for key, value in values.items()}
    for key, text in written.items():
        if "{{" in text:
            raise InputError(f"The {key} {text} holds {{{{, which Prefect would read as a placeholder. Rename it.")
    template = Template(resources.files("shardfit").joinpath("deployments.yaml").read_text("utf-8"))
    content = template.substitute(written, retrain_path=shlex.quote(f"retrain/{config.name}"))
    _write_new(DEPLOYMENTS, content, "Run this in an empty folder, and copy the deployments over")
    return config.name


def _write_new(path: Path, text: str, fix: str) -> None:
    try:
        with whole_file(path, exclusive=True) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. {fix}.") from error


def _guess_type(task: TaskConfig, target: str) -> TaskType:
    """Regression if the first rows of the target are numbers, with fractions or with many values."""
    files = find_task_files(target, task).splits["train"]
    rows = next((rows for file in files for rows in file.blocks() if len(rows)), None)
    if rows is None:
        raise InputError(f"{files[0]} has no rows of data. Add some.")
    cells, census = read_cells(rows, target, task.read), Census(target)
    census.add(cells)
    values = np.unique(cells.numbers[~np.isnan(cells.numbers)])
    is_amount = len(values) > _MOST_NUMBERED_CLASSES or (values != np.floor(values)).any()
    return "regression" if census.holds_numbers and is_amount else "classification"


def _lines(given: dict[str, Any], task: str) -> Iterator[str]:
    """Every key for tables under its description: set if it is given, and else commented out at its default."""
    for key, field in dotted_keys():
        if _TEXT_KEYS & set(key.split(".")) or key.startswith("training.parts."):
            continue
        indent, name = "  " * key.count("."), key.rpartition(".")[2]
        if not indent:
            yield ""
        yield from textwrap.wrap(
            field.description or "", 100, initial_indent=f"{indent}## ", subsequent_indent=f"{indent}## "
        )
        if key == "tasks":
            yield f"tasks:\n  {_as_yaml(task)}:"
        elif isinstance(field.default, Section):
            yield f"{indent}{name}:"
        elif key in given:
            yield f"{indent}{name}: {_as_yaml(given[key])}"
        else:
            yield f"{indent}# {name}: {_as_yaml(field.default)}"


def _as_yaml(value: Any) -> str:
    """One line, without the dots by which YAML marks the end of a bare value."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, 1 << 20
    yaml.dump(to_jsonable_python(value), text)
    return text.getvalue().removesuffix("...\n").strip()
