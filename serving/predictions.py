"""Writing a model's predictions for some files."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from shardfit.core.errors import InputError
from shardfit.core.locations import anchored, redacted
from shardfit.data.formats.readers import format_of
from shardfit.serving.output_files import output_file, refuse_to_overwrite
from shardfit.serving.trained_model import Model
from shardfit.serving.writers import TableWriter
from shardfit.storage.fs.sources import Source


@dataclass(frozen=True)
class Request:
    """What to predict, how to read the input, and whether to leave cells that look like formulas as they are.

    If `strict`, input that fails the data checks is refused.
    """

    task: str | None
    read: Sequence[str]
    verbatim: bool
    strict: bool = False
    reasons: int = 0

    def tables(self, model: Model, data: str | Source) -> Iterator[pa.Table]:
        """Stream the input's rows with their predictions."""
        return model.predict_files(data, self.task, self.read, reasons=self.reasons)


def write_to_file(model: Model, data: str, output: str | None, request: Request) -> None:
    """Write predictions, for paths as a user types them. The output may not be an input."""
    url = anchored(output, Path()) if output else None
    if url:
        refuse_to_overwrite(url, anchored(data, Path()))
    write_predictions(model, data, url, request)


def write_predictions(model: Model, data: str | Source, url: str | None, request: Request) -> None:
    """Write predictions to a URL, or with None to standard output.

    Token labels are written as CoNLL text, unless the URL asks for JSON Lines or Parquet. With `request.strict`, input
    that fails the data checks is refused first.
    """
    task = request.task
    read = request.read
    model.check_reasons(request.reasons, task)
    if request.strict:
        model.require_sound_input(data, task, read)
    if model.labels_tokens(task) and format_of(url or "") not in ("jsonl", "parquet"):
        if url and format_of(url) == "csv":
            raise InputError(
                f"The output is {redacted(url)}, but token labels have no CSV form. Use .conll, .jsonl or .parquet."
            )
        with output_file(url) if url else nullcontext(sys.stdout.buffer) as file:
            file.writelines(text.encode() for text in model.tag_files(data, task, read))
        return
    tables = request.tables(model, data)
    writer = TableWriter(verbatim=request.verbatim)
    if url:
        writer.to_url(tables, url)
    else:
        writer.to_stream(tables, sys.stdout.buffer)
    if writer.escaped:
        model.warn(
            f"Cells that a spreadsheet would run as formulas now start with an apostrophe: {writer.escaped:,}. "
            "--verbatim leaves them as they are."
        )
