"""Streaming readers for CoNLL columns, CoNLL-U, plain lines and rows of tokens, which can also write labels back.

Each gives a row per example, with a list for each of `tokens`, `pos`, `entities`, `labels` and, for a dual
task, `heads`. A tag that the file lacks is "", and the root's index is -1.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby, islice, pairwise
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from shardfit.configs.reading import ReadConfig
from shardfit.core.errors import InputError, listed
from shardfit.core.limits import LONGEST_SENTENCE
from shardfit.storage.formats.json_tables import JsonFile
from shardfit.storage.formats.parquet_tables import ParquetFile
from shardfit.storage.formats.readers import format_of
from shardfit.storage.fs.sources import Source, format_suffix
from shardfit.storage.tables.headers import Header
from shardfit.storage.tables.table_file import TableFile, in_lists
from shardfit.storage.values.rows import Rows

ROOT = -1

_SENTENCES_PER_BLOCK = 2_000
_OPENING_SENTENCES = 50
_BLANK = " \t\r\n"
_CONLLU_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_CONLLU_TARGETS = ("upos", "xpos", "deprel", "feats", "lemma")

NumberedLines = list[tuple[int, str]]


@dataclass
class _Sentence:
    """A run of lines. Comments and blank lines are kept too, so that the file can be written back."""

    first_line: int
    lines: list[list[str]]
    separator: str = "\t"
    # The lines that are tokens: the same lists as in `lines`.
    tokens: list[list[str]] = field(default_factory=list)
    examples: list[dict[str, Sequence[object]]] = field(default_factory=list)
    label_columns: list[int] = field(default_factory=list)

    def add_example(self, word: int, pos: int | None, entity: int | None, label: int, heads: list[int] | None) -> None:
        """The arguments are columns, counted from 0."""
        columns = {"tokens": word, "pos": pos, "entities": entity, "labels": label}
        example: dict[str, Sequence[object]] = {
            # The label must never double as an input.
            name: ["" if at is None or (at == label and name != "labels") else fields[at] for fields in self.tokens]
            for name, at in columns.items()
        }
        self.examples.append(example | ({} if heads is None else {"heads": heads}))
        self.label_columns.append(label)

    def written_with(self, labels: Iterator[list[str]]) -> str:
        for column in self.label_columns:
            for fields, label in zip(self.tokens, next(labels), strict=True):
                fields[column] = label
        return "".join(self.separator.join(fields) + "\n" for fields in self.lines)


@dataclass(frozen=True)
class SentenceFile(TableFile):
    """`target` is the task's setting. Unless `labelled`, the file is for prediction and may lack its labels."""

    target: str | None = None
    with_heads: bool = False
    labelled: bool = True

    def header(self) -> Header:
        example = next((each for sentence in self._sentences() for each in sentence.examples), None)
        if example is None:
            raise InputError(f"{self} has no sentences. Give a file with a token on each line.")
        return Header(list(example), list(example))

    def blocks(self) -> Iterator[Rows]:
        return map(self._as_rows, in_lists(self._sentences(), _SENTENCES_PER_BLOCK))

    def written_with(self, predict: Callable[[Rows], list[list[str]]]) -> Iterator[str]:
        """The file's text, with the predicted labels in its label columns."""
        for block in in_lists(self._sentences(), _SENTENCES_PER_BLOCK):
            rows = self._as_rows(block)
            labels = iter(predict(rows) if len(rows) else [])
            yield "".join(sentence.written_with(labels) for sentence in block)

    def _sentences(self) -> Iterator[_Sentence]:
        ends_blank = True
        for ends_blank, lines in self._runs():
            self._check_length(lines[0][0], 0 if ends_blank else len(lines))
            yield _Sentence(lines[0][0], [[] for _ in lines]) if ends_blank else self._parse(lines)
        if not ends_blank:
            yield _Sentence(0, [[]])

    def _runs(self) -> Iterator[tuple[bool, NumberedLines]]:
        """Runs of blank lines and of other lines, in turn. A run that is too long for a sentence comes in parts."""
        with self.open_text() as text:
            lines = ((number, line.strip(_BLANK)) for number, line in enumerate(text, start=1))
            for is_blank, run in groupby(lines, key=lambda numbered: not numbered[1]):
                yield from ((is_blank, part) for part in in_lists(run, LONGEST_SENTENCE + 1))

    def _check_length(self, line: int, tokens: int) -> None:
        if tokens > LONGEST_SENTENCE:
            raise InputError(
                f"{self}, line {line}: the sentence is longer than the limit of {LONGEST_SENTENCE:,} tokens. "
                "Split it, and check that the file marks where each sentence ends."
            )

    def _parse(self, lines: NumberedLines) -> _Sentence:
        raise NotImplementedError

    def _as_rows(self, sentences: list[_Sentence]) -> Rows:
        examples = [example for sentence in sentences for example in sentence.examples]
        lines = [sentence.first_line for sentence in sentences for _ in sentence.examples]
        return Rows(pa.Table.from_pylist(examples), str(self), "line", np.array(lines, dtype=np.int64))

    def _head(self, line: int, value: str, length: int, *, first: int) -> int:
        """`first` is the number that the format gives a sentence's first token."""
        if not re.fullmatch(r"-?[0-9]{1,18}", value) or int(value) - first >= length:
            raise InputError(
                f"{self}, line {line}: the head {value!r} is no token of its sentence. "
                f"Use {first} to {length - 1 + first}, or {first - 1} for the root."
            )
        return max(int(value) - first, ROOT)


class ConlluFile(SentenceFile):
    format = "conllu"

    def _parse(self, lines: NumberedLines) -> _Sentence:
        label, sentence = self._label_column(), _Sentence(lines[0][0], [line.split("\t") for _, line in lines])
        numbers: list[int] = []
        for (number, line), fields in zip(lines, sentence.lines, strict=True):
            if not line.startswith("#") and self._is_word(number, fields, expected=len(numbers) + 1):
                sentence.tokens.append(fields)
                numbers.append(number)
                if self.labelled and fields[label] == "_" and _CONLLU_FIELDS[label] in ("upos", "deprel"):
                    raise InputError(f"{self}, line {number} has no {self.target}. Fill it in, or use a labelled file.")
        if numbers:
            pairs = zip(numbers, sentence.tokens, strict=True)
            heads = [self._head(at, each[6], len(numbers), first=1) for at, each in pairs] if self.with_heads else None
            sentence.add_example(word=1, pos=3, entity=None, label=label, heads=heads)
        return sentence

    def _label_column(self) -> int:
        target = (self.target or "").lower()
        if target not in _CONLLU_TARGETS:
            raise InputError(
                f"{self} is CoNLL-U, so the task's target must be one of {listed(_CONLLU_TARGETS)}, "
                f"but it is {self.target!r}."
            )
        return _CONLLU_FIELDS.index(target)

    def _is_word(self, line: int, fields: list[str], expected: int) -> bool:
        """Ranges such as 2-3 and empty nodes such as 5.1 are no words."""
        if len(fields) != len(_CONLLU_FIELDS):
            raise InputError(f"{self}, line {line} has {len(fields)} fields. CoNLL-U has 10, with tabs between them.")
        if fields[0] != str(expected) and not re.fullmatch(r"[0-9]+[-.][0-9]+", fields[0]):
            raise InputError(
                f"{self}, line {line} has the id {fields[0]!r} where {expected} is due. "
                "Number the words from 1, and put a blank line between sentences."
            )
        return fields[0] == str(expected)


class ColumnsFile(SentenceFile):
    """Word and label; word, POS and label; word, POS, NE and label; or word, POS, NE and (label, head) pairs.

    A column before these may number the tokens. Such a file may have comments, since none of its lines starts with #.
    """

    format = "conll"

    @cached_property
    def _word_column(self) -> int:
        runs = islice((lines for is_blank, lines in self._runs() if not is_blank), _OPENING_SENTENCES)
        opening = [[line.split() for _, line in run if not line.startswith(("#", "-DOCSTART-"))] for run in runs]
        pairs = [(before[0], after[0]) for sentence in opening for before, after in pairwise(sentence)]
        counting = sum(
            bool(re.fullmatch("[0-9]{1,9}", before)) and after == str(int(before) + 1) for before, after in pairs
        )
        # Numbers that have only a label beside them are the words.
        return int(counting > len(pairs) / 2 and all(len(each) > 1 + self.labelled for each in chain(*opening)))

    def _sentences(self) -> Iterator[_Sentence]:
        # A lone line with the wrong fields would pass for a sentence of another layout.
        usual = None
        for sentence in super()._sentences():
            if sentence.tokens and self.labelled:
                width = len(sentence.tokens[0])
                usual = usual or width
                if min(width, 5) != min(usual, 5):
                    raise self._ragged(sentence.first_line, width, usual)
            yield sentence

    def _parse(self, lines: NumberedLines) -> _Sentence:
        separator = "\t" if "\t" in lines[-1][1] or " " not in lines[-1][1] else " "
        split = [re.split(r" *\t[ \t]*" if "\t" in line else " +", line) for _, line in lines]
        word = self._word_column
        numbered = [(at, fields) for (at, _), fields in zip(lines, split, strict=True) if fields[0] != "-DOCSTART-"]
        numbered = [(at, fields) for at, fields in numbered if not (word and fields[0].startswith("#"))]
        sentence = _Sentence(lines[0][0], split, separator, [fields for _, fields in numbered])
        if not numbered:
            return sentence
        width = len(sentence.tokens[0])
        for number, fields in numbered:
            if len(fields) != width:
                raise self._ragged(number, len(fields), width)
            if word and (width < 2 or not fields[0].isdecimal()):
                raise InputError(
                    f"{self}, line {number} has no token's number and word, though the first column numbers the "
                    "tokens before it. Fix the line."
                )
        for label in self._label_columns(sentence, width):
            heads = (
                [self._head(at, each[label + 1], len(numbered), first=0) for at, each in numbered]
                if self.with_heads
                else None
            )
            now = len(sentence.tokens[0]) - word
            sentence.add_example(word, word + 1 if now > 2 else None, word + 2 if now > 3 else None, label, heads)
        return sentence

    def _label_columns(self, sentence: _Sentence, width: int) -> Sequence[int]:
        """Where the labels are. In a file for prediction that has no such column, one is made."""
        place = f"{self}, line {sentence.first_line} has {width} column{'s' * (width > 1)}"
        word = self._word_column
        own = width - word
        has_pairs = own >= 5 and own % 2 == 1 and width != len(_CONLLU_FIELDS)
        if word and self.with_heads:
            raise InputError(
                f"{self}: the first column numbers the tokens, which leaves open where heads count from. Remove that "
                "column and count heads from 0, or set read.format to conllu."
            )
        if self.target is not None:
            if self.with_heads or not re.fullmatch("[2-9]|[1-9][0-9]+", self.target):
                raise InputError(
                    f"{self} is read as CoNLL columns, but the task's target is {self.target!r}. Leave it out, give a "
                    "tagging task a column's number from 2 on, or set read.format to conllu."
                )
            column, present = int(self.target) - 1, int(self.target) <= width
        elif has_pairs:
            return range(word + 3, width, 2)
        elif self.with_heads:
            if self.labelled or width != 4:
                raise InputError(f"{place}, but a dual task needs word, POS, NE and then pairs of label and head.")
            column, present = 3, False
        elif own > 4:
            raise InputError(f"{place}. Set the task's target to the label's column, or read.format to conllu.")
        else:
            # Three columns with no labels are word, POS and NE, and two are word and POS if the model takes that.
            present = own > 1 and (self.labelled or own not in (3, 2 * ("pos" in self.wanted)))
            column = width - present
        if not present and self.labelled:
            raise InputError(
                f"{place}, so it has no label in column {column + 1}. Add it, or correct the task's target."
            )
        if not present:
            for fields in sentence.tokens:
                fields.insert(column, "_")
        return [min(column, len(sentence.tokens[0]) - 1)]

    def _ragged(self, line: int, width: int, usual: int) -> InputError:
        return InputError(
            f"{self}, line {line} has {width} field{'s' * (width > 1)}, but the lines before it have {usual}. "
            "Fix the line, or put tabs between fields that hold spaces."
        )


class LinesFile(SentenceFile):
    """A sentence on each line, with spaces between its tokens. It is written back as two columns."""

    format = "lines"

    def _sentences(self) -> Iterator[_Sentence]:
        if self.labelled or self.with_heads:
            raise InputError(
                f"{self} is plain text, which has no {'heads' if self.with_heads else 'labels'}. Give a CoNLL file."
            )
        for _, lines in self._runs():
            for number, line in lines:
                self._check_length(number, len(words := line.split(maxsplit=LONGEST_SENTENCE)))
                if tokens := [[word, "_"] for word in words]:
                    sentence = _Sentence(number, [*tokens, []], tokens=tokens)
                    sentence.add_example(word=0, pos=None, entity=None, label=1, heads=None)
                    yield sentence


class JsonSentences(SentenceFile):
    """A sentence in each row, as `predict` writes them. Each key holds a list, or a string with spaces."""

    format = "jsonl"
    unit: ClassVar[str] = "line"

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return ((entry.number, entry.record) for entry in JsonFile(self.source, self.read).records())

    def _sentences(self) -> Iterator[_Sentence]:
        labels = self.target if self.target and not self.target.isdecimal() else "labels"
        needed = ["tokens", *["heads"] * self.with_heads, *[labels] * self.labelled]
        for number, record in self._records():
            words, pos, entities, heads, tags = (
                self._list(number, record, key, is_needed=key in needed)
                for key in ("tokens", "pos", "entities", "heads", labels)
            )
            self._check_length(number, len(words))
            if self.labelled and set(tags) == {"_"}:
                raise InputError(f"{self}, {self.unit} {number} has only _ for {labels}. Use a labelled file.")
            columns = [words, pos, entities, tags, *[heads] * self.with_heads]
            tokens = [list(fields) for fields in zip(*columns, strict=True)]
            sentence = _Sentence(number, [*tokens, []], tokens=tokens)
            places = [self._head(number, head, len(words), first=0) for head in heads] if self.with_heads else None
            sentence.add_example(word=0, pos=1, entity=2, label=3, heads=places)
            # As columns it is written without the tags that it lacks, or with _ where a later one needs the place.
            kept = 3 if any(entities) or self.with_heads else 1 + any(pos)
            for fields in tokens:
                fields[:3] = [each or "_" for each in fields[:kept]]
            sentence.label_columns = [kept]
            yield sentence

    def _list(self, number: int, record: dict[str, Any], key: str, *, is_needed: bool) -> list[str]:
        given = record.get(key), record.get("tokens") or []
        values, tokens = (each.split() if isinstance(each, str) else each for each in given)
        length = len(tokens) if isinstance(tokens, list) else 0
        if isinstance(values, list) and values and len(values) == length and None not in values:
            return list(map(str, values))
        if is_needed or (values is not None and key in ("pos", "entities")):
            raise InputError(
                f"{self}, {self.unit} {number} needs {key!r}: a list with an entry for each token. Add it, or give "
                "a CoNLL file."
            )
        return ["" if key in ("pos", "entities") else "_"] * length


class ParquetSentences(JsonSentences):
    format = "parquet"
    unit = "row"

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for rows in ParquetFile(self.source, self.read).blocks():
            yield from zip(rows.positions.tolist(), rows.table.to_pylist(), strict=True)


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
    """The reader that the extension, read.format or, for a .txt file to be tagged, its first lines call for."""
    suffix = format_suffix(source.path)
    table = format_of(source.path)
    name = "conllu" if suffix == ".conllu" else table if table in _READERS else read.format
    if name is None and suffix == ".txt" and not labelled:
        name = "conll" if _looks_like_columns(ColumnsFile(source, read)) else "lines"
    if name not in (None, *_READERS):
        raise InputError(f"read.format is {name!r}, but sentences are read as {listed(list(_READERS))}.")
    # A model trained on a field of CoNLL-U can still tag columns.
    is_field = not labelled and name != "conllu" and (target or "").lower() in _CONLLU_TARGETS
    return _READERS[name or "conll"](
        source, read, None, None if is_field else target, with_heads, labelled, wanted=tuple(inputs)
    )


def _looks_like_columns(file: SentenceFile) -> bool:
    """Whether it has tabs, or runs of several lines that all have as many fields and end in a blank line."""
    with file.open_text() as text:
        lines = [line.strip(_BLANK) for line in islice(text, 500)]
    widths = {len(line.split()) for line in lines if line and not line.startswith("-DOCSTART-")}
    has_runs = any(all(pair) for pair in pairwise(lines)) and ("" in lines or widths == {1})
    return any("\t" in line for line in lines) or (len(widths) == 1 and has_runs)
