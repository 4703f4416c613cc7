"""What the readers of sentences share. They stream, and can also write labels back.

Each gives a row per example, with a list for each of `tokens`, `pos`, `entities`, `labels` and, for a dual
task, `heads`. A tag that the file lacks is "", and the root's index is -1.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import pyarrow as pa

from shardfit.core.errors import InputError
from shardfit.core.limits import LONGEST_SENTENCE
from shardfit.data.tables.headers import Header
from shardfit.data.tables.table_file import TableFile, in_lists
from shardfit.data.values.rows import Rows

ROOT = -1

_SENTENCES_PER_BLOCK = 2_000
BLANK = " \t\r\n"

NumberedLines = list[tuple[int, str]]


@dataclass
class Sentence:
    """A run of lines. Comments and blank lines are kept too, so that the file can be written back."""

    first_line: int
    lines: list[list[str]]
    separator: str = "\t"
    # The lines that are tokens: the same lists as in `lines`.
    tokens: list[list[str]] = field(default_factory=list)
    examples: list[dict[str, Sequence[object]]] = field(default_factory=list)
    label_columns: list[int] = field(default_factory=list)

    def add_example(self, word: int, pos: int | None, entity: int | None, label: int, heads: list[int] | None) -> None:
        """Add an example from the tokens' fields. `word`, `pos`, `entity` and `label` are column indices, from 0."""
        columns = {"tokens": word, "pos": pos, "entities": entity, "labels": label}
        example: dict[str, Sequence[object]] = {}
        for name, column in columns.items():
            # The label must never double as an input.
            if column is None or (column == label and name != "labels"):
                example[name] = [""] * len(self.tokens)
            else:
                example[name] = [fields[column] for fields in self.tokens]
        if heads is not None:
            example["heads"] = heads
        self.examples.append(example)
        self.label_columns.append(label)

    def written_with(self, labels: Iterator[list[str]]) -> str:
        """Return its text, with the next of these lists of labels in each of its label columns."""
        for column in self.label_columns:
            for fields, label in zip(self.tokens, next(labels), strict=True):
                fields[column] = label
        return "".join(self.separator.join(fields) + "\n" for fields in self.lines)


@dataclass(frozen=True)
class SentenceFile(TableFile):
    """A file of sentences. `target` is the task's setting. Unless `labelled`, the file may lack its labels."""

    target: str | None = None
    with_heads: bool = False
    labelled: bool = True

    def header(self) -> Header:
        """Name the columns after the parts of the first example, and refuse a file that has none."""
        example = next((each for sentence in self._sentences() for each in sentence.examples), None)
        if example is None:
            raise InputError(f"{self} has no sentences. Give a file with a token on each line.")
        return Header(list(example), list(example))

    def blocks(self) -> Iterator[Rows]:
        return map(self._as_rows, in_lists(self._sentences(), _SENTENCES_PER_BLOCK))

    def written_with(self, predict: Callable[[Rows], list[list[str]]]) -> Iterator[str]:
        """Yield the file's text, with the predicted labels in its label columns."""
        for block in in_lists(self._sentences(), _SENTENCES_PER_BLOCK):
            rows = self._as_rows(block)
            labels = iter(predict(rows) if len(rows) else [])
            yield "".join(sentence.written_with(labels) for sentence in block)

    def _sentences(self) -> Iterator[Sentence]:
        """Yield each sentence, and each run of blank lines as a sentence with no tokens.

        A blank line is added at the end if the file lacks one.
        """
        is_blank = True
        for is_blank, lines in self._runs():
            first_line = lines[0][0]
            if is_blank:
                yield Sentence(first_line, [[] for _ in lines])
            else:
                self._check_length(first_line, len(lines))
                yield self._parse(lines)
        if not is_blank:
            yield Sentence(0, [[]])

    def _runs(self) -> Iterator[tuple[bool, NumberedLines]]:
        """Yield (is blank, numbered lines) for each run of blank or of other lines. An overlong run comes in parts."""
        with self.open_text() as text:
            lines = ((number, line.strip(BLANK)) for number, line in enumerate(text, start=1))
            for is_blank, run in groupby(lines, key=lambda numbered: not numbered[1]):
                yield from ((is_blank, part) for part in in_lists(run, LONGEST_SENTENCE + 1))

    def _check_length(self, line: int, tokens: int) -> None:
        """Refuse a sentence with more tokens than the limit."""
        if tokens > LONGEST_SENTENCE:
            raise InputError(
                f"{self}, line {line}: the sentence is longer than the limit of {LONGEST_SENTENCE:,} tokens. "
                "Split it, and check that the file marks where each sentence ends."
            )

    def _parse(self, lines: NumberedLines) -> Sentence:
        """Parse the lines of one sentence. Each format with a token on each line implements it."""
        raise NotImplementedError

    def _as_rows(self, sentences: list[Sentence]) -> Rows:
        """Make a block with a row for each example, whose position is its sentence's first line."""
        examples = [example for sentence in sentences for example in sentence.examples]
        lines = [sentence.first_line for sentence in sentences for _ in sentence.examples]
        return Rows(pa.Table.from_pylist(examples), str(self), "line", np.array(lines, dtype=np.int64))

    def _head(self, line: int, value: str, length: int, *, first: int) -> int:
        """Parse a head as an index from 0, or ROOT. `first` is the format's number for a sentence's first token."""
        if not re.fullmatch(r"-?[0-9]{1,18}", value) or int(value) - first >= length:
            raise InputError(
                f"{self}, line {line}: the head {value!r} is no token of its sentence. "
                f"Use {first} to {length - 1 + first}, or {first - 1} for the root."
            )
        return max(int(value) - first, ROOT)
