"""Files with a sentence in each row: plain lines, JSON Lines and Parquet."""

from collections.abc import Iterator
from typing import Any, ClassVar

from shardfit.core.errors import InputError
from shardfit.core.limits import LONGEST_SENTENCE
from shardfit.data.formats.json_tables import JsonFile
from shardfit.data.formats.parquet_tables import ParquetFile
from shardfit.data.formats.sentence_files import Sentence, SentenceFile


class LinesFile(SentenceFile):
    """A sentence on each line, with spaces between its tokens. It is written back as two columns."""

    format = "lines"

    def _sentences(self) -> Iterator[Sentence]:
        """Yield each line's words as a sentence, with _ for each label. Refuse a use that needs labels or heads."""
        if self.labelled or self.with_heads:
            raise InputError(
                f"{self} is plain text, which has no {'heads' if self.with_heads else 'labels'}. Give a CoNLL file."
            )
        for _, lines in self._runs():
            for number, line in lines:
                words = line.split(maxsplit=LONGEST_SENTENCE)
                self._check_length(number, len(words))
                if tokens := [[word, "_"] for word in words]:
                    sentence = Sentence(number, [*tokens, []], tokens=tokens)
                    sentence.add_example(word=0, pos=None, entity=None, label=1, heads=None)
                    yield sentence


class JsonSentences(SentenceFile):
    """A sentence in each row, as `predict` writes them. Each key holds a list, or a string with spaces."""

    format = "jsonl"
    unit: ClassVar[str] = "line"

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each of the file's objects, after its line number."""
        return ((entry.number, entry.record) for entry in JsonFile(self.source, self.read).records())

    def _sentences(self) -> Iterator[Sentence]:
        """Yield each record as a sentence, laid out as CoNLL columns so that it can be written with predictions."""
        labels = self.target if self.target and not self.target.isdecimal() else "labels"
        needed = ["tokens"]
        if self.with_heads:
            needed.append("heads")
        if self.labelled:
            needed.append(labels)
        for number, record in self._records():
            words, pos, entities, heads, tags = (
                self._per_token(number, record, key, is_needed=key in needed)
                for key in ("tokens", "pos", "entities", "heads", labels)
            )
            self._check_length(number, len(words))
            if self.labelled and set(tags) == {"_"}:
                raise InputError(f"{self}, {self.unit} {number} has only _ for {labels}. Use a labelled file.")
            columns = [words, pos, entities, tags]
            if self.with_heads:
                columns.append(heads)
            tokens = [list(fields) for fields in zip(*columns, strict=True)]
            sentence = Sentence(number, [*tokens, []], tokens=tokens)
            places = [self._head(number, head, len(words), first=0) for head in heads] if self.with_heads else None
            sentence.add_example(word=0, pos=1, entity=2, label=3, heads=places)
            # As columns it is written without the tags that it lacks, or with _ where a later one needs the place.
            if any(entities) or self.with_heads:
                kept = 3
            elif any(pos):
                kept = 2
            else:
                kept = 1
            for fields in tokens:
                fields[:3] = [each or "_" for each in fields[:kept]]
            sentence.label_columns = [kept]
            yield sentence

    def _per_token(self, number: int, record: dict[str, Any], key: str, *, is_needed: bool) -> list[str]:
        """Return the record's list under `key`, which must have an entry for each token.

        A string is split at spaces. Unless the list `is_needed`, placeholders stand in for one that is absent or
        malformed. But malformed pos or entities are always refused, since they may be inputs.
        """
        values = record.get(key)
        if isinstance(values, str):
            values = values.split()
        tokens = record.get("tokens")
        if isinstance(tokens, str):
            tokens = tokens.split()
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
