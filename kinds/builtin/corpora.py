"""The part of preparation that differs between tables, texts and sentences."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from shardfit.configs.reading import DateOrder
from shardfit.configs.schema import Config
from shardfit.configs.training import UpdateConfig
from shardfit.core.errors import InputError, listed
from shardfit.core.seeds import derive_seed
from shardfit.data.columns.free_text import is_read_as_text
from shardfit.data.columns.layout import Layout, layout_of
from shardfit.data.columns.number_inference import with_number_forms
from shardfit.data.columns.type_inference import ColumnSummary, dotted_order
from shardfit.data.datasets.task_files import TaskFiles, require_columns
from shardfit.data.formats.word_vectors import VectorFile
from shardfit.data.values.rows import Rows, rows_per_block
from shardfit.kinds.builtin.id_columns import (
    holds_id_codes,
    looks_for_a_group,
    possible_group_columns,
    possible_key_columns,
)
from shardfit.kinds.builtin.typed_rows import Parsed
from shardfit.learning.inputs.pretrained import SubwordFeatures
from shardfit.learning.inputs.readings import DateColumn, Readings
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.table_fitting import FeatureFitter
from shardfit.learning.inputs.text_columns import NgramFitter, TextColumn, TextTableFeatures
from shardfit.learning.inputs.text_features import WordFeatures, WordFitter
from shardfit.learning.networks.task_schema import AnyFeatures, TaskSchema, TaskSettings
from shardfit.learning.targets.base import Target


class Corpus:
    """Decides how a task's files are read, and fits its features. This base class is for sentences.

    `inherited` is the task's schema in the model that training starts from. `champions_ids` are the columns that the
    champion ignored as ids.
    """

    # Small, so that even a small dev set is scored on several workers.
    block_rows = 512

    def __init__(
        self, config: Config, files: TaskFiles, inherited: TaskSchema | None, champions_ids: Sequence[str] = ()
    ) -> None:
        """Lay the task's columns out, and list those that may be ids. A warm start has `inherited` features."""
        self._config = config
        self._files = files
        self._inherited = inherited.features if inherited else None
        self.layout: Layout = files.config.kind.inputs.load("layout")(TaskSettings.of(files.config))
        self.notices: list[str] = []
        # The columns that may tell which rows belong together, and the layout of the time column alone.
        self.id_columns = possible_group_columns(files)
        self.time_layout: Layout | None = None
        # The columns that may be a key, in order of preference.
        self.key_columns = possible_key_columns(files)
        # Those that are ignored as ids. Their values are not stored, not even in a summary.
        self.ignored_ids: list[str] = []
        # Those of them that only the champion's rows showed to be ids.
        self.former_ids: list[str] = []
        self._champions_ids = champions_ids

    @property
    def hashed_columns(self) -> list[str]:
        """The columns that may be a group or a key. The stored rows carry a hash of each."""
        return sorted({*self.id_columns, *self.key_columns})

    @property
    def columns_to_survey(self) -> list[str]:
        """The columns whose values must be summarized before `settle` can decide how they are read."""
        return []

    def needed(self, rows: Rows) -> Rows:
        """Keep the columns of the training rows that are needed later. For sentences, that is all of them."""
        return rows

    def settle(self, summary: dict[str, ColumnSummary]) -> None:
        """Decide how the columns are read, from a summary of their values. Sentences leave nothing to decide."""

    def completed(self, target: Target, parsed: Parsed) -> Target:
        """Return the fitted target. A subclass may add what only the parsed files tell."""
        return target

    def fit(self, blocks: Iterable[pa.Table], rows: int) -> AnyFeatures:
        """Build the vocabulary from the training rows, or take that of a pretrained encoder.

        `rows` is the number of rows in all `blocks`.
        """
        encoder = self._config.model.encoder
        if encoder.pretrained:
            return SubwordFeatures.of(encoder.pretrained)
        fitter = WordFitter(encoder, self._inherited if isinstance(self._inherited, WordFeatures) else None)
        for block in blocks:
            fitter.add(block)
        sizes = {}
        if encoder.vectors:
            found = VectorFile.at(encoder.vectors).vectors(fitter.words, encoder.vector_words)
            sizes = {word: len(vector) for word, vector in found}
        return fitter.features(list(sizes), max(sizes.values(), default=0))


class TextCorpus(Corpus):
    """The corpus of a task that reads one column of text."""

    @property
    def columns_to_survey(self) -> list[str]:
        """The columns whose values decide how they are read: the target, and any time and row weight."""
        task = self._files.config
        optional = [name for name in (task.time_column, task.row_weight) if name]
        return [self.layout.target_column, *optional]

    def needed(self, rows: Rows) -> Rows:
        """Keep only the inputs, the ids, the target, the time and the row weight, to save scratch space."""
        ids = [name for name in self.hashed_columns if name in rows.table.column_names]
        columns = [*self.layout.input_columns, *ids, *self.columns_to_survey, self.layout.target_column]
        return replace(rows, table=rows.table.select(list(dict.fromkeys(columns))))

    def settle(self, summary: dict[str, ColumnSummary]) -> None:
        """Decide how the target and any time column are read, from a summary of their values.

        The labels may be numbers, words for yes and no, or plain text.
        """
        task = self._files.config
        target = summary[self.layout.target_column]
        # Beside yes and no, a label such as None is a third class.
        may_be_yes_or_no = not task.read.labels and not target.holds_missing_words
        truths = self.layout.truth_labels or (target.truth_words if may_be_yes_or_no else None)
        numbered = task.kind.predicts_numbers or target.holds_only_numbers
        # A label that read.labels names is left for it to rename.
        codes = {target.name: {number: code for number, code in target.codes.items() if number not in task.read.labels}}
        self.layout = replace(self.layout, labels_are_numbers=numbered, truth_labels=truths, codes=codes)
        if task.time_column:
            self.time_layout = _time_layout(
                summary[task.time_column], self.layout.settings, dotted_order(summary.values())
            )


@dataclass
class _InputColumns:
    """A table's inputs by how they are read. `numbers` includes booleans, durations and the parts of dates."""

    numbers: list[str] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    booleans: list[str] = field(default_factory=list)
    dates: list[DateColumn] = field(default_factory=list)
    durations: list[str] = field(default_factory=list)
    # They are no inputs, but may be the group.
    repeated_ids: list[str] = field(default_factory=list)


class TableCorpus(TextCorpus):
    """The corpus of a table, whose columns' types are inferred unless an inherited model fixes them."""

    def __init__(
        self, config: Config, files: TaskFiles, inherited: TaskSchema | None, champions_ids: Sequence[str] = ()
    ) -> None:
        """Size the blocks by the table's width, and take over the layout of any model in model.init_from.

        `inherited` is that model's schema, whose inputs the files must have. `champions_ids` are the columns that the
        champion ignored as ids.
        """
        super().__init__(config, files, inherited, champions_ids)
        self.block_rows = rows_per_block(len(files.inputs))
        if inherited:
            self.layout = layout_of(inherited, self.layout.settings)
            fix = "The model in model.init_from takes it as input, so add it or stop ignoring it"
            require_columns(f"{files.key}.train", files.inputs, self.layout.input_columns, fix)

    def fit(self, blocks: Iterable[pa.Table], rows: int) -> AnyFeatures:
        """Fit the scaling of numbers, the levels of categories and any texts' vocabularies to the training rows."""
        config = self._config
        layout = self.layout
        times = [date.parts[0] for date in layout.readings.dates]
        if self._files.config.time_column:
            times.append(self._files.config.time_column)
        seed = derive_seed(config.seed, "sample")
        # With bins for the day of the month, a model would learn single days by heart.
        days = [date.day_of_month for date in layout.readings.dates]
        fitter = FeatureFitter(
            layout.numbers, layout.categories, config.model, rows=rows, seed=seed, times=times, unbinned=days
        )
        pretrained = config.model.encoder.pretrained
        ngrams = NgramFitter(() if pretrained else layout.texts)
        for block in blocks:
            fitter.add(block)
            ngrams.add(block)
        features = fitter.grown(self._inherited) if isinstance(self._inherited, Features) else fitter.features()
        features = features.model_copy(update={"readings": layout.readings})
        if not layout.texts:
            return features
        kept: Sequence[TextColumn] = ()
        if isinstance(config.training, UpdateConfig) and isinstance(self._inherited, TextTableFeatures):
            # An update sees only a sample of the old texts.
            kept = self._inherited.texts
        return TextTableFeatures(
            **{key: value for key, value in features if key != "kind"},
            texts=ngrams.columns(kept) or [TextColumn(name=name) for name in layout.texts],
            subwords=SubwordFeatures.of(pretrained) if pretrained else None,
        )

    @property
    def columns_to_survey(self) -> list[str]:
        """The columns whose values decide how they are read. The inputs are among them unless a model fixes that."""
        if self._inherited:
            return super().columns_to_survey
        return [*self._files.inputs, *super().columns_to_survey]

    def settle(self, summary: dict[str, ColumnSummary]) -> None:
        """Decide for each column whether it is a number, a category, a text or ignored, from its summary.

        If training starts from an earlier model, the inputs are read as that model reads them. Otherwise, columns that
        look like ids are also noted in `id_columns`, as candidates for holding rows out together.
        """
        super().settle(summary)
        if self._inherited:
            self._check_texts(self.layout.texts, has_others=bool(self.layout.numbers or self.layout.categories))
            unused = sorted(set(self._files.inputs) - set(self.layout.input_columns))
            self.notices += [f"The column {name!r} is ignored: the model in init_from lacks it." for name in unused]
            return
        inputs = _InputColumns()
        for name in self._files.inputs:
            self._place_column(summary[name], inputs)
        if looks_for_a_group(self._files):
            self.id_columns += [name for name in inputs.repeated_ids if name not in self.id_columns]
            free = set(inputs.categories) - {*self._files.config.categorical, *self.id_columns}
            self.id_columns += [name for name in sorted(free) if holds_id_codes(summary[name])]
        has_others = bool(inputs.numbers or inputs.categories)
        if not has_others and not inputs.texts:
            raise InputError(
                f"{self._files.key}.train has no column to learn from, only ids or one value: "
                f"{listed(self._files.inputs)}. Add columns, or list these under {self._files.key}.categorical or "
                f"{self._files.key}.text."
            )
        self._check_texts(inputs.texts, has_others=has_others)
        self.layout = replace(
            self.layout,
            numbers=inputs.numbers,
            categories=inputs.categories,
            readings=self._readings(inputs, summary),
            texts=inputs.texts,
            codes={**self.layout.codes, **{name: summary[name].codes for name in inputs.categories}},
        )

    def _place_column(self, column: ColumnSummary, inputs: _InputColumns) -> None:
        """Decide how a column is read and add it to `inputs`, or note why it is ignored."""
        task = self._files.config
        name = column.name
        if name in task.categorical:
            inputs.categories.append(name)
        elif is_read_as_text(column, task):
            inputs.texts.append(name)
            if not task.text_columns:
                self.notices.append(f"The column {name!r} is read as free text.")
        elif reason := column.reason_to_ignore():
            self.notices.append(f"The column {name!r} is ignored: {reason}.")
            if column.may_be_an_id:
                self._ignore_as_an_id(name)
        elif column.identifies_people:
            self.notices.append(
                f"The column {name!r} is ignored: it identifies people. To learn from it, and so store its values, "
                f"list it under {self._files.key}.categorical."
            )
            self._ignore_as_an_id(name)
            inputs.repeated_ids.append(name)
        elif name in self._champions_ids and not column.holds_amounts:
            self.notices.append(
                f"The column {name!r} is ignored: it is an id for the champion, though its values now repeat. To "
                f"learn from it, list it under {self._files.key}.categorical."
            )
            self._ignore_as_an_id(name)
            self.former_ids.append(name)
            inputs.repeated_ids.append(name)
        elif column.truth_words:
            inputs.numbers.append(name)
            inputs.booleans.append(name)
        elif column.holds_dates:
            date = column.date_column
            self._check_part_names(date.parts)
            inputs.dates.append(date)
            inputs.numbers += date.parts
            self._note_doubt(column)
        elif column.holds_durations:
            inputs.numbers.append(name)
            inputs.durations.append(name)
        elif column.holds_numbers:
            inputs.numbers.append(name)
            self._note_doubt(column)
        else:
            inputs.categories.append(name)
            self._note_doubt(column)

    def _readings(self, inputs: _InputColumns, summary: dict[str, ColumnSummary]) -> Readings:
        """Work out how to parse the inputs, the target and the row weights: the formats of their dates and numbers."""
        task = self._files.config
        target = self.layout.target_column
        numbers = list(inputs.numbers)
        categories = list(inputs.categories)
        durations = list(inputs.durations)
        if task.kind.predicts_numbers:
            numbers.append(target)
            if summary[target].holds_durations:
                durations.append(target)
        else:
            categories.append(target)
        if task.row_weight:
            numbers.append(task.row_weight)
        # Whether the day or the month comes first in a date such as 01.02.2024.
        dotted = dotted_order(summary[each.name] for each in inputs.dates)
        return with_number_forms(
            Readings(booleans=inputs.booleans, dates=inputs.dates, dotted=dotted, durations=durations),
            # The parts of a date have no summary.
            [summary[name] for name in numbers if name in summary],
            [summary[name] for name in categories],
        )

    def _ignore_as_an_id(self, name: str) -> None:
        """Record a column as an id, which may be the rows' key unless the task names one."""
        self.ignored_ids.append(name)
        if not self._files.config.key and name not in self.key_columns:
            self.key_columns.append(name)

    def _check_texts(self, texts: Sequence[str], *, has_others: bool) -> None:
        """Refuse settings that do not fit the columns that are read as text."""
        model = self._config.model
        key = self._files.key
        named = self._files.config.text_columns
        if named is not None and set(named) != set(texts):
            raise InputError(
                f"{key}.text is {listed(named) or 'empty'}, but the model in model.init_from reads "
                f"{listed(texts) or 'no column'} as text. Make them agree, or remove model.init_from."
            )
        if model.encoder.pretrained and not texts and len(self._config.tasks) == 1:
            raise InputError(
                f"model.encoder.pretrained does nothing, since no column of {key}.train is read as text. Name some in "
                f"{key}.text, or remove it."
            )
        if model.factory and not has_others:
            raise InputError(
                f"model.factory takes a table's numbers and categories, but {key}.train has only the text "
                f"{listed(texts)}. Remove it, or set {key}.type to text."
            )

    def _note_doubt(self, column: ColumnSummary) -> None:
        """Tell the user if the column may have been read in another way than was meant."""
        if doubt := column.doubt(self._files.config.read.first_year):
            self.notices.append(f"The column {column.name!r} {doubt}.")

    def _check_part_names(self, parts: list[str]) -> None:
        """Refuse a column that has the name of a date's part."""
        if taken := [name for name in parts if name in self._files.inputs]:
            raise InputError(
                f"{self._files.key}.train has the column {listed(taken)}, which is also the name for a part of a "
                f"date. Rename it, or list it under {self._files.key}.ignore."
            )


class LabelListCorpus(TableCorpus):
    """The corpus of a multilabel task. Its target is not surveyed, since a cell such as 4,27 is no one value."""

    @property
    def columns_to_survey(self) -> list[str]:
        """A table's columns to summarize, without the target, since a cell of it holds several labels."""
        return [name for name in super().columns_to_survey if name != self.layout.target_column]

    def settle(self, summary: dict[str, ColumnSummary]) -> None:
        """Decide how the columns are read as for any table, with an empty summary for the list of labels."""
        super().settle(summary | {self.layout.target_column: ColumnSummary(self.layout.target_column)})

    def completed(self, target: Target, parsed: Parsed) -> Target:
        """Choose how predicted labels are written: as lists, or joined by a separator, as the first rows are.

        They are lists too if a label contains the separator.
        """
        sign = self._files.config.read.label_separators[0]
        as_lists = parsed.writes_lists or any(sign in label for label in target.labels)
        return target.model_copy(update={"separator": None if as_lists else sign})


def _time_layout(summary: ColumnSummary, settings: TaskSettings, dotted: DateOrder | None) -> Layout:
    """Make the layout that reads the time column alone: as a date, a number or else a text."""
    if summary.holds_dates:
        dates = summary.date_column
        return Layout(settings, dates.parts[:1], readings=Readings(dates=[dates], dotted=dotted))
    if not (summary.holds_numbers or summary.holds_durations):
        return Layout(settings, (), [summary.name])
    durations = [summary.name] if summary.holds_durations else []
    readings = with_number_forms(Readings(durations=durations), [summary], [])
    return Layout(settings, [summary.name], readings=readings)
