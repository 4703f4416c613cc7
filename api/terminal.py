"""Text for people. Results go to standard output, and all else to standard error."""

import logging
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shardfit.core.figures import figure

_WIDEST_TABLE = 4096

# Users' names and values stay text: no markup is read in them, and paths are not wrapped.
results = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
messages = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def escape_controls(text: str) -> str:
    """Escape the control characters in a text, which a terminal would obey."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def show_text(text: str) -> None:
    """Print a result, on standard output."""
    results.print(escape_controls(text))


def show_status(text: str) -> None:
    """Print progress, on standard error."""
    messages.print(escape_controls(text))


def show_notice(text: str) -> None:
    """Print a note, on standard error."""
    messages.print(Text.assemble(("note: ", "yellow"), escape_controls(text)))


def show_error(text: str) -> None:
    """Print an error, on standard error."""
    messages.print(Text.assemble(("error: ", "bold red"), escape_controls(text)))


def show_commands(heading: str, *commands: Sequence[str]) -> None:
    """Print a heading, and below it commands that can be pasted into a shell."""
    show_text("\n  ".join([heading, *map(shlex.join, commands)]))


def show_metrics(metrics: Mapping[str, Mapping[str, Mapping[str, float]]]) -> None:
    """Print a table with a row for each task and split that has metrics."""
    scored = []
    for task, splits in metrics.items():
        for split, values in splits.items():
            if values:
                scored.append((task, split, values))
    if not scored:
        return
    names = list(dict.fromkeys(name for _, _, values in scored for name in values))
    rows = []
    for task, split, values in scored:
        figures = [figure(values.get(name)) for name in names]
        rows.append([task, split, *figures])
    show_table(["task", "rows"], names, rows)


def show_table(words: Sequence[str], figures: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table. The columns headed by `words` are aligned left, and those headed by `figures` right."""
    table = Table(
        *words, *(Column(name, justify="right") for name in figures), box=box.SIMPLE_HEAD, collapse_padding=True
    )
    for row in rows:
        table.add_row(*(Text(escape_controls(cell)) for cell in row))
    # A narrow screen may wrap the table, but must not cut digits off.
    table.width = results.measure(table, options=results.options.update_width(_WIDEST_TABLE)).maximum
    results.print(table, crop=False, soft_wrap=False)


def waiting(text: str) -> AbstractContextManager[object]:
    """Show a spinner during the block, on a terminal."""
    return messages.status(text)


def short_path(location: str) -> str:
    """Make a path relative to the working directory if it lies within it."""
    path = Path(location)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else location


class NoticeHandler(logging.Handler):
    """Shows each log record as a note."""

    def emit(self, record: logging.LogRecord) -> None:
        show_notice(record.getMessage())
