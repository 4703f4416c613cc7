"""From rows as they were read to the plain columns that features and targets are fitted on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.core.errors import InputError
from shardfit.core.limits import LONGEST_SENTENCE, LONGEST_TEXT
from shardfit.data.columns.memo import Memo
from shardfit.data.columns.number_columns import NumberColumns
from shardfit.data.values.cells import SHEET_ERRORS, are_numbers, plain_text, read_cells
from shardfit.data.values.number_forms import TRUTHS, are_truths, matches
from shardfit.data.values.rows import Rows
from shardfit.learning.inputs.number_matrix import as_column
from shardfit.learning.inputs.readings import Readings
from shardfit.learning.inputs.spelling import composed, respelt, spelt_as
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.text_columns import FREE_TEXT, text_names
from shardfit.learning.inputs.text_features import WordFeatures
from shardfit.learning.networks.task_schema import TaskSchema, TaskSettings
from shardfit.learning.profiles.profiles import TARGET
from shardfit.learning.targets.row_weights import WEIGHT
from shardfit.storage.models.migrations import with_durations_as_learnt


@dataclass(frozen=True)
class Layout:
    """A table's columns by kind, and how to convert rows that have them."""

    settings: TaskSettings
    numbers: Sequence[str] = ()
    categories: Sequence[str] = ()
    readings: Readings = field(default_factory=Readings)
    # Among classes such as 0 and 1, NA is a gap and not a third class.
    labels_are_numbers: bool = False
    # The labels for false and true, which then stand for every spelling of them.
    truth_labels: tuple[str, str] | None = None
    # A fitted model's categories by column, and its labels under TARGET. Other spellings of them are read as these.
    known: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # False for a model whose words have their accents apart.
    composes_tokens: bool = True
    # Where a fitted model clips each number.
    limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    texts: Sequence[str] = ()
    # Until a model knows its values: by column, the code that each number stands for, as 01001 for 1001.
    codes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    _memo: Memo = field(default_factory=Memo, init=False, compare=False, repr=False)

    @property
    def input_columns(self) -> list[str]:
        """The columns that a file must have for the model's inputs."""
        return [*self.readings.sources(self.numbers), *self.categories, *self.texts]

    @property
    def text_columns(self) -> Sequence[str]:
        """The columns of a file whose values may be long."""
        return self.texts

    @property
    def converted_texts(self) -> Sequence[str]:
        """The converted columns whose values may be long."""
        return self.texts

    @property
    def target_column(self) -> str:
        assert self.settings.target is not None
        return self.settings.target

    def inputs(self, rows: Rows, infinite: Counter[str] | None = None) -> pa.Table:
        """Convert the inputs: numbers to one column of vectors with NaN for missing, and categories to canonical text.

        An infinite value is missing too, and is counted by column in `infinite`.
        """
        rows = self._as_learnt(rows)
        columns = self._number_columns(rows)
        numbers = as_column(columns.matrix(self.numbers))
        if infinite is not None:
            infinite.update(columns.infinite)
        categories = {name: self._category(rows, name) for name in self.categories}
        texts = {name: self._free_text(rows, name).cast(FREE_TEXT) for name in self.texts}
        return pa.table(numbers | categories | texts)

    def labelled(self, rows: Rows, infinite: Counter[str] | None = None) -> pa.Table:
        """Convert the inputs, the target and any weights."""
        table = self.inputs(rows, infinite).append_column(TARGET, self._target(self._as_learnt(rows)))
        if (name := self.settings.row_weight) is None:
            return table
        return table.append_column(WEIGHT, pa.array(self._number_columns(rows).weights(name)))

    @property
    def identifying_columns(self) -> list[str]:
        """The converted columns whose values identify a row, and so decide whether it is held out for dev."""
        return [*self.numbers, *self.categories, *self.converted_texts]

    def with_labels(self, rows: Rows) -> Rows:
        """Return the rows that have a target. A row without one is an error, unless the task sets drop_unlabelled.

        Where the labels are numbers, a word such as NA counts as no target. Among named classes it may be a class.
        """
        cells = read_cells(rows, self.target_column, self.settings.read, self.known.get(TARGET, ()))
        blank = cells.is_gap if self.labels_are_numbers else cells.is_blank
        if blank.any() and not self.settings.drop_unlabelled:
            raise InputError(
                f"{rows.place(int(blank.argmax()))}: the target {self.target_column!r} has no value. Fill it in, "
                "remove the row, or train with the task's drop_unlabelled set to true."
            )
        return rows.where(~blank) if blank.any() else rows

    def _as_learnt(self, rows: Rows) -> Rows:
        """Turn typed durations into plain counts if the model is of stored format 1, which learnt them that way."""
        return rows.holding(with_durations_as_learnt(rows.table, self.readings))

    def _number_columns(self, rows: Rows) -> NumberColumns:
        """Make a reader of the block's numbers, which goes by the notation that the model learnt.

        Categories, texts and classes hold no numbers, so they get no say in the decimal mark.
        """
        classes = [] if self.settings.kind.predicts_numbers else [self.target_column]
        notation = rows.notation.for_model(self.readings, {*self.categories, *self.texts, *classes})
        return NumberColumns(replace(rows, notation=notation), self.settings.read, self.limits, self._memo)

    def _category(self, rows: Rows, name: str) -> pa.Array:
        """Read a column of categories, each spelt as the model knows it."""

        def read() -> pa.Array:
            return spelt_as(self._text(rows, name, name), pa.array(self.known.get(name, ()), pa.string()))

        if name in self.readings.forms_by_name:
            # Its values depend on their file's notation, so they cannot be remembered.
            return read()
        return self._memo.converted(name, rows.table[name], read)

    def _free_text(self, rows: Rows, name: str) -> pa.Array:
        """Read a column of free text, with "" for a missing value, and refuse a text that is too long."""
        texts = read_cells(rows, name, self.settings.read, SHEET_ERRORS).text.fill_null("")
        too_long = np.asarray(pc.utf8_length(texts)) > LONGEST_TEXT
        if too_long.any():
            raise InputError(
                f"{rows.place(int(too_long.argmax()))}: the text is longer than the limit of {LONGEST_TEXT:,} "
                "characters. Shorten it, or split it into several rows.",
                column=name,
            )
        return texts

    def _text(self, rows: Rows, name: str, known_as: str) -> pa.Array:
        """Read a column of categories or labels as text. `known_as` is the key of its values in `known`.

        Values stay as they are written, except that a code gets back its leading zeros. A column in `forms_by_name`
        holds numbers that training met in several notations, such as 1,5 and 1.5, so those are parsed and written in
        one.
        """
        known = self.known.get(known_as, ())
        if name not in self.readings.forms_by_name:
            text = read_cells(rows, name, self.settings.read, known).text
            codes = self.codes.get(name)
            return respelt(text, lambda written, usual: codes.get(usual, written)) if codes else text
        notation = rows.notation.for_model(self.readings, rows.notation.marks.keys() - {name})
        cells = read_cells(replace(rows, notation=notation), name, self.settings.read, known)
        return pc.coalesce(plain_text(pa.array(cells.numbers, from_pandas=True)), cells.text)

    def _target(self, rows: Rows) -> pa.Array:
        """Convert the target: to numbers, or to labels with read.labels applied."""
        if self.settings.kind.predicts_numbers:
            return pa.array(self._number_columns(rows).target(self.target_column))
        labels = self._text(rows, self.target_column, TARGET)
        return respelt(labels, self._renamed) if self.settings.read.labels or self.truth_labels else labels

    def _renamed(self, written: str, usual: str) -> str:
        """Rename a label by read.labels, and spell any form of true or false as the model does.

        `written` is the label as the file has it, and `usual` its canonical form. read.labels may list either, and the
        written one wins.
        """
        renames = self.settings.read.labels
        label = renames.get(written, renames.get(usual, written))
        truth = TRUTHS.get((usual if label == written else label).lower())
        return self.truth_labels[truth] if self.truth_labels and truth is not None else label


class TextLayout(Layout):
    """The layout of a task whose one input is a text."""

    @property
    def input_columns(self) -> list[str]:
        assert self.settings.text is not None
        return [self.settings.text]

    @property
    def text_columns(self) -> Sequence[str]:
        return self.input_columns

    @property
    def converted_texts(self) -> Sequence[str]:
        return ["text"]

    def inputs(self, rows: Rows, infinite: Counter[str] | None = None) -> pa.Table:
        return pa.table({"text": self._free_text(rows, self.input_columns[0])})


class SentenceLayout(Layout):
    """The layout of a task on sentences. Its `categories` are those of `pos` and `entities` that are inputs."""

    @property
    def input_columns(self) -> list[str]:
        columns = ["tokens", *self.categories]
        if self.settings.kind.inputs.has_heads:
            columns.append("heads")
        return columns

    @property
    def target_column(self) -> str:
        return "labels"

    def inputs(self, rows: Rows, infinite: Counter[str] | None = None) -> pa.Table:
        """Convert the tokens, tags and heads to lists, and refuse rows that lack a tag which the model takes."""
        names = [name for name in ("tokens", "pos", "entities", "heads") if name in rows.table.column_names]
        table = pa.table({name: self._per_token(rows, name) for name in names})
        for name in self.categories:
            # In a file of word and label, the labels stand where the tags are due.
            stand_ins = {"_", *self.known.get(TARGET, ())} - set(self.known.get(name, ()))
            absent = stand_ins | {""}
            if len(rows) and absent.issuperset(pc.list_flatten(table[name]).unique().to_pylist()):
                raise InputError(
                    f"{rows.origin} has no {name} column, which the model takes as input. Add it.", column=name
                )
        return table

    @property
    def identifying_columns(self) -> list[str]:
        """The tokens alone, so that tasks on the same sentences hold out the same ones."""
        return ["tokens"]

    def with_labels(self, rows: Rows) -> Rows:
        """Keep all rows, since the reader has already refused a sentence with no labels."""
        return rows

    def _target(self, rows: Rows) -> pa.Array:
        return self._per_token(rows, "labels")

    def _per_token(self, rows: Rows, name: str) -> pa.Array:
        """Convert a column with an entry for each token, and check it, since a frame has not been through a reader."""
        column = _as_lists(rows.table[name])
        tokens = _as_lists(rows.table["tokens"])
        lengths = np.asarray(pc.list_value_length(tokens).fill_null(0))
        wrong = (np.asarray(pc.list_value_length(column).fill_null(0)) != lengths) | (lengths == 0)
        if name == "heads" and not wrong.any():
            text = column.flatten().cast(pa.string())
            heads = pc.if_else(matches(text, r"^-?\d{1,9}$"), text, str(LONGEST_SENTENCE)).cast(pa.int64())
            is_outside = np.asarray(heads) >= lengths.repeat(lengths)
            row_of_token = np.arange(len(rows)).repeat(lengths)
            wrong[row_of_token[is_outside]] = True
        wrong |= lengths > LONGEST_SENTENCE
        if wrong.any():
            raise InputError(
                f"{rows.place(int(wrong.argmax()))}: {name} must have one entry for each token, a sentence at least "
                f"one token and at most {LONGEST_SENTENCE:,}, and a head must be a token's index or -1.",
                column=name,
            )
        if name == "heads":
            return column.cast(pa.list_(pa.int64()))
        words = pc.dictionary_encode(column.flatten().cast(pa.string()))
        spellings = composed(words.dictionary) if self.composes_tokens else words.dictionary
        return pa.ListArray.from_arrays([0, *lengths.cumsum().tolist()], spellings.take(words.indices))


def _as_lists(column: pa.ChunkedArray) -> pa.Array:
    """Return a column of lists as it is, and split any other at its spaces."""
    values = column.combine_chunks()
    if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        return values
    return pc.utf8_split_whitespace(pc.utf8_trim_whitespace(values.cast(pa.string())))


def layout_of(schema: TaskSchema, settings: TaskSettings) -> Layout:
    """Build the `Layout` that converts a trained task's rows: which columns are numbers, categories or text.

    The columns, levels and limits come from `schema`. The reading `settings` may differ from those of training. If the
    two labels are words such as no and yes, `truths` has them as (false, true), so that other spellings are read as
    these.
    """
    features = schema.features
    numbers = []
    categories = []
    readings = Readings()
    known = {TARGET: schema.target.labels}
    composes = True
    limits = {}
    if isinstance(features, Features):
        numbers = [column.name for column in features.numbers]
        categories = [column.name for column in features.categories]
        readings = features.readings
        limits = {column.name: column.limits for column in features.numbers if column.limits}
        known |= {column.name: column.levels for column in features.categories}
    if isinstance(features, WordFeatures):
        categories = sorted(features.vocabularies.keys() & {"pos", "entities"})
        known |= {name: features.vocabularies[name] for name in categories}
        composes = features.has_composed_words
    labels = schema.target.labels
    truths = None
    if len(labels) == 2 and are_truths(labels):
        truths = (labels[1], labels[0]) if TRUTHS[labels[0].lower()] else (labels[0], labels[1])
    layout: type[Layout] = settings.kind.inputs.load("layout")
    return layout(
        settings,
        numbers=numbers,
        categories=categories,
        readings=readings,
        labels_are_numbers=are_numbers(labels),
        truth_labels=truths,
        known=known,
        composes_tokens=composes,
        limits=limits,
        texts=text_names(features),
    )
