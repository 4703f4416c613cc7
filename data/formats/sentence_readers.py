"""Choosing the reader for a file of sentences."""

from collections.abc import Sequence
from itertools import islice, pairwise

from shardfit.configs.reading import ReadConfig
from shardfit.core.errors import InputError, listed
from shardfit.data.formats.conll_files import CONLLU_TARGETS, ColumnsFile, ConlluFile
from shardfit.data.formats.readers import format_of
from shardfit.data.formats.sentence_files import BLANK, SentenceFile
from shardfit.data.formats.sentence_rows import JsonSentences, LinesFile, ParquetSentences
from shardfit.storage.fs.sources import Source, format_suffix

_OPENING_LINES = 500
_READERS: dict[str, type[SentenceFile]] = {
    reader.format: reader for reader in (ConlluFile, ColumnsFile, LinesFile, JsonSentences, ParquetSentences)
}


def open_sentences(
    source: Source,
    read: ReadConfig,
    target: str | None,
    *,
    with_heads: bool,
    labelled: bool,
    inputs: Sequence[str] = (),
) -> SentenceFile:
    """Make the reader for a file of sentences: by its extension, or else by read.format, or else for CoNLL columns.

    An unlabelled .txt file with no read.format is judged by its first lines, as columns or as a sentence on each line.
    """
    suffix = format_suffix(source.path)
    table = format_of(source.path)
    name: str | None = read.format
    if suffix == ".conllu":
        name = "conllu"
    elif table in _READERS:
        name = table
    if name is None and suffix == ".txt" and not labelled:
        name = "conll" if _looks_like_columns(ColumnsFile(source, read)) else "lines"
    if name not in (None, *_READERS):
        raise InputError(f"read.format is {name!r}, but sentences are read as {listed(list(_READERS))}.")
    # A model trained on a field of CoNLL-U can still tag columns.
    is_field = not labelled and name != "conllu" and (target or "").lower() in CONLLU_TARGETS
    if is_field:
        target = None
    reader = _READERS[name or "conll"]
    return reader(source, read, target=target, with_heads=with_heads, labelled=labelled, wanted=tuple(inputs))


def _looks_like_columns(file: SentenceFile) -> bool:
    """Guess from its first lines whether a file has one token on each line, as in CoNLL.

    It does if it has tabs. Otherwise all lines must have the same number of fields, and two must be adjacent. With
    several fields there must also be a blank line, as between sentences.
    """
    with file.open_text() as text:
        lines = [line.strip(BLANK) for line in islice(text, _OPENING_LINES)]
    widths = {len(line.split()) for line in lines if line and not line.startswith("-DOCSTART-")}
    has_runs = any(all(pair) for pair in pairwise(lines)) and ("" in lines or widths == {1})
    return any("\t" in line for line in lines) or (len(widths) == 1 and has_runs)
