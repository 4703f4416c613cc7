"""Counts of what a user should hear about their rows, kept while those rows are read and encoded."""

import json
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice

import pyarrow as pa

from shardfit.core.errors import InputError, NoRowsError, listed
from shardfit.core.records import Record
from shardfit.data.columns.layout import Layout
from shardfit.data.values.rows import Rows, Table, counted
from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.spelling import joined_labels
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.profiles.profiles import TARGET
from shardfit.learning.targets.label_sets import LabelSetTarget
from shardfit.learning.targets.row_weights import scoring_weights, total_weight

_MOST_NAMED = 5
# Not on the instance, which must pickle.
_counting = threading.Lock()


class FileRemarks(Record):
    """What converting one file showed. `rows` counts those that have a target."""

    rows: int
    unlabelled_rows: int
    empty_rows: int
    infinite: dict[str, int]
    notes: tuple[str, ...]
    # Whether its first rows write their labels as lists.
    writes_lists: bool


class DataWarnings:
    """A tally of what was odd about some rows. `sentences` words it for the user."""

    def __init__(self) -> None:
        self._empty_rows = 0
        self._unlabelled_rows = 0
        self._scored_rows = 0
        self._unseen_label_rows = 0
        self._unit = "row"
        self._scored_weight = 0.0
        # Each note, with the name of its file.
        self._notes: dict[str, str] = {}
        self._infinite: Counter[str] = Counter()
        self._has_rows = False
        self._has_labels = False
        self._first_file = ""
        self._last_origin = ""
        self._unseen_labels: list[str] = []
        self._typos: dict[str, str] = {}
        self._empty_files: list[str] = []
        self._unknown_categories: Counter[str] = Counter()

    @property
    def unlabelled_rows(self) -> int:
        return self._unlabelled_rows

    def rows(self, files: Sequence[Table]) -> Iterator[Rows]:
        """Yield every block that has rows, and raise NoRowsError at the end if no file had any."""
        yield from self.blocks(files)
        self.require_rows()

    def blocks(self, files: Sequence[Table]) -> Iterator[Rows]:
        """Yield the files' blocks that have rows, and keep their notes and counts for the warnings.

        The files may be only some of all, so the caller must call `require_rows` in the end.
        """
        for file in files:
            self._first_file = self._first_file or str(file)
            found = False
            for rows in file.blocks():
                self._empty_rows += rows.empty_rows
                self._notes |= {f"{_name_of(file)}: {note}": _name_of(file) for note in rows.notes}
                if len(rows):
                    found = True
                    self._has_rows = True
                    yield rows
            if not found:
                self._empty_files.append(_name_of(file))

    def require_rows(self) -> None:
        """Raise NoRowsError if none of the files that were read so far had a row."""
        if not self._has_rows:
            raise NoRowsError(f"{self._first_file} has no rows of data. Add some.")

    def add_file(self, file: Table, remarks: FileRemarks) -> None:
        """Add the counts and notes from a file's earlier conversion, as if its rows had been read here.

        `remarks.rows` counts only labelled rows, so a file is empty only if it has no unlabelled ones either.
        """
        self._first_file = self._first_file or str(file)
        if remarks.rows:
            self._has_rows = True
            self._has_labels = True
        elif remarks.unlabelled_rows:
            self._has_rows = True
            self._last_origin = str(file)
        else:
            self._empty_files.append(_name_of(file))
        self._empty_rows += remarks.empty_rows
        self._unlabelled_rows += remarks.unlabelled_rows
        self._notes |= {f"{_name_of(file)}: {note}": _name_of(file) for note in remarks.notes}
        self._infinite.update(remarks.infinite)

    def labelled(self, blocks: Iterable[Rows], layout: Layout) -> Iterator[pa.Table]:
        """Convert the rows that have a target to the model's columns, and count those that have none."""
        return (self.converted(layout.labelled, rows) for rows in self.with_labels(blocks, layout))

    def converted(self, convert: Callable[[Rows, Counter[str]], pa.Table], rows: Rows) -> pa.Table:
        """Convert rows, and count their infinite values. Any thread may call it."""
        infinite = Counter[str]()
        table = convert(rows, infinite)
        with _counting:
            self._infinite += infinite
        return table

    def with_labels(self, blocks: Iterable[Rows], layout: Layout) -> Iterator[Rows]:
        """Yield the rows that have a target, and raise InputError at the end if there were none."""
        yield from self.only_labelled(blocks, layout)
        self.require_labels()

    def only_labelled(self, blocks: Iterable[Rows], layout: Layout) -> Iterator[Rows]:
        """Yield the rows that have a target, and count the others.

        The blocks may be only some of all, so the caller must call `require_labels` in the end.
        """
        for rows in blocks:
            self._last_origin = rows.origin
            labelled = layout.with_labels(rows)
            self._unlabelled_rows += len(rows) - len(labelled)
            if len(labelled):
                self._has_labels = True
                yield labelled

    def require_labels(self) -> None:
        """Raise InputError if none of the rows that were read so far had a target."""
        if not self._has_labels:
            raise InputError(f"{self._last_origin} has no row with a value for the target. Fill it in.")

    def note_typos(self, meant: Mapping[str, str]) -> None:
        """Note each label that looks mistyped, with the one that it resembles."""
        self._typos = dict(meant)

    def encode(self, schema: TaskSchema, table: pa.Table) -> Examples:
        """Encode the inputs, and count the categories that training never saw."""
        examples = schema.features.encode(table)
        self._unknown_categories.update(schema.features.count_unknown(examples))
        return examples

    def encode_for_scoring(self, schema: TaskSchema, table: pa.Table) -> Examples:
        """Encode the inputs, targets and weights, and count the labels that training never saw."""
        targets = table[TARGET]
        count, unseen = schema.target.unseen(targets)
        self._unit = "row" if count == len(table) else "token"
        self._scored_rows += count
        self._scored_weight += total_weight(table)
        self._unseen_label_rows += len(unseen)
        self._unseen_labels = list(dict.fromkeys([*self._unseen_labels, *unseen]))[:_MOST_NAMED]
        return self.encode(schema, table) | schema.target.for_scoring(targets) | scoring_weights(table)

    def require_weight(self, schema: TaskSchema, origin: str) -> None:
        """Refuse scored rows whose weights are all 0."""
        if self._scored_rows and not self._scored_weight:
            raise weightless(origin, schema.settings.row_weight)

    def require_a_known_label(self, schema: TaskSchema, origin: str) -> None:
        """Refuse scored rows of which none has a training label, or whose labels look like unsplit lists."""
        is_multilabel = isinstance(schema.target, LabelSetTarget)
        if is_multilabel and (joined := joined_labels(self._unseen_labels, schema.target.labels)):
            raise InputError(
                f"{origin}: {joined[0]!r} seems to list several labels. Set read.label_separator to {joined[1]!r}, or "
                "to a list of the signs in use."
            )
        if self._unseen_label_rows == self._scored_rows:
            known = schema.target.labels
            fix = ""
            if not schema.settings.kind.inputs.is_sentence:
                nearest = {each: get_close_matches(each, known, 1, cutoff=0)[0] for each in self._unseen_labels}
                fix = f" Or map them with read.labels, as in {json.dumps(nearest, ensure_ascii=False)}."
            raise InputError(
                f"{origin}: the labels, such as {listed(self._unseen_labels)}, match no "
                f"training label. Spell them as training does: {listed(known)}.{fix}"
            )

    def sentences(self) -> Iterator[str]:
        """Yield the warnings. Each starts with a count or a file's name, so that it can follow other words."""
        yield from list(self._notes)[:_MOST_NAMED]
        if further := list(self._notes.values())[_MOST_NAMED:]:
            files = listed(list(dict.fromkeys(reversed(further))), _MOST_NAMED)
            yield f"{counted(len(further), 'further note')} of this kind had no room here, on {files}."
        if self._empty_files:
            yield f"{counted(len(self._empty_files), 'file')} had no rows: {listed(self._empty_files, _MOST_NAMED)}."
        if self._empty_rows:
            yield f"{counted(self._empty_rows)} held no value at all, and did not count as data."
        for column, count in sorted(self._infinite.items()):
            yield f"{counted(count)} had an infinite value of {column!r}. It is read as missing."
        if self._unlabelled_rows:
            yield f"{counted(self._unlabelled_rows)} had no target, and got dropped."
        if self._typos:
            fix = json.dumps(dict(islice(self._typos.items(), _MOST_NAMED)), ensure_ascii=False)
            yield (
                f"{counted(len(self._typos), 'label')} had nearly the spelling of another. Each is a class of its own. "
                f"If they mean the same, map them with read.labels, as in {fix}."
            )
        if self._unseen_label_rows:
            yield (
                f"{counted(self._unseen_label_rows, self._unit)} had a label that training never saw, such as "
                f"{listed(self._unseen_labels)}. Each counts as a miss, and is left out of the loss."
            )
        for column, count in self._unknown_categories.items():
            yield f"{counted(count)} had a value of {column!r} that training never saw. It is read as unknown."


def weightless(origin: str, column: str | None) -> InputError:
    """Build the error for data in which every row's weight is 0."""
    return InputError(f"{origin}: the row weight {column!r} is 0 in every row. Give some rows a weight above 0.")


def _name_of(file: Table) -> str:
    """Return a file's name without its folders."""
    return str(file).rpartition("/")[2]
