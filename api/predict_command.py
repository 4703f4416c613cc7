"""Where `shardfit predict` sends its rows."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from shardfit.configs.errors import InputError
from shardfit.configs.locations import anchored
from shardfit.model import Model
from shardfit.storage.readers import format_of
from shardfit.storage.writers import TableWriter, output_file, refuse_to_overwrite
from shardfit.terminal import show_notice


def write_predictions(
    model: Model, data: str, output: str | None, task: str | None, read: Sequence[str], *, verbatim: bool
) -> None:
    url = output and anchored(output, Path())
    if url:
        refuse_to_overwrite(url, anchored(data, Path()))
    if model.labels_tokens(task) and format_of(url or "") not in ("jsonl", "parquet"):
        if format_of(url or "") == "csv":
            raise InputError(
                f"--output is {output!r}, but token labels have no CSV form. Use .conll, .jsonl or .parquet."
            )
        with output_file(url) if url else nullcontext(sys.stdout.buffer) as file:
            file.writelines(text.encode() for text in model.tag_files(data, task, read))
        return
    tables, writer = model.predict_files(data, task, read), TableWriter(verbatim=verbatim)
    if url:
        writer.to_url(tables, url)
    else:
        writer.to_stream(tables, sys.stdout.buffer)
    if writer.escaped:
        show_notice(
            f"Cells that a spreadsheet would run as formulas now start with an apostrophe: {writer.escaped:,}. "
            "--verbatim leaves them as they are."
        )
