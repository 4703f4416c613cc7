"""The part of preparation that differs between tables, texts and sentences."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import pyarrow as pa

from shardfit.configs.reading import DateOrder
from shardfit.configs.schema import Config
from shardfit.configs.training import UpdateConfig
from shardfit.core.errors import InputError, listed
from shardfit.core.seeds import derive_seed
from shardfit.data.columns.free_text import is_read_as_text
from shardfit.data.columns.id_names import may_name_a_group, names_an_id
from shardfit.data.columns.layout import Layout, layout_of
from shardfit.data.columns.number_inference import with_number_forms
from shardfit.data.columns.type_inference import ColumnSummary, dotted_order
from shardfit.data.datasets.task_files import TaskFiles, require_columns
from shardfit.data.formats.word_vectors import VectorFile
from shardfit.data.values.rows import Rows, rows_per_block
from shardfit.kinds.builtin.typed_rows import Parsed
from shardfit.learning.inputs.pretrained import SubwordFeatures
from shardfit.learning.inputs.readings import Readings
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.table_fitting import FeatureFitter
from shardfit.learning.inputs.text_columns import NgramFitter, TextColumn, TextTableFeatures
from shardfit.learning.inputs.text_features import WordFeatures, WordFitter
from shardfit.learning.networks.task_schema import AnyFeatures, TaskSchema, TaskSettings
from shardfit.learning.targets.base import Target

# An id such as L-00123 or 7590-VHVEG, whatever its column is called.
_CODE = re.compile(r"(?=.*\d{3})[\w-]{4,}")


class Corpus:
    """Sentences.

    `inherited` is the task's schema in the model that training starts from. `champions_ids` are the columns that the
    champion ignored as ids.
    """

    # Small, so that even a small dev set is scored on several workers.
    block_rows = 512

    def __init__(
        self, config: Config, files: TaskFiles, inherited: TaskSchema | None, champions_ids: Sequence[str] = ()
    ) -> None:
        self._config = config
        self._files = files
        self._inherited = inherited.features if inherited else None
        self.layout: Layout = files.config.kind.inputs.load("layout")(TaskSettings.of(files.config))
        self.notices: list[str] = []
        # The columns that may tell which rows belong together, and the layout of the time column alone.
        self.id_columns = _id_columns(files)
        self.clock: Layout | None = None
        # The columns that may be a key, in order of preference.
        self.key_columns = _key_columns(files)
        # Those that are ignored as ids. Their values are not stored, not even in a summary.
        self.ignored_ids: list[str] = []
        # Those of them that only the champion's rows showed to be ids.
        self.former_ids: list[str] = []
        self._champions_ids = champions_ids

    @property
    def hashed_columns(self) -> list[str]:
        return sorted({*self.id_columns, *self.key_columns})

    @property
    def columns_to_survey(self) -> list[str]:
        return []

    def needed(self, rows: Rows) -> Rows:
        """The same training rows, with the columns that may be used."""
        return rows

    def settle(self, summary: dict[str, ColumnSummary]) -> None:
        """Complete the layout from what the columns hold."""

    def completed(self, target: Target, parsed: Parsed) -> Target:
        """The fitted target, with what only the files tell."""
        return target

    def fit(self, blocks: Iterable[pa.Table], rows: int) -> AnyFeatures:
        encoder = self._config.model.encoder
        if encoder.pretrained:
            return SubwordFeatures.of(encoder.pretrained)
        fitter = WordFitter(encoder, self._inherited if isinstance(self._inherited, WordFeatures) else None)
        for block in blocks:
            fitter.add(block)
        found = VectorFile.at(encoder.vectors).vectors(fitter.words, encoder.vector_words) if encoder.vectors else ()
        sizes = {word: len(vector) for word, vector in found}
        return fitter.features(list(sizes), max(sizes.values(), default=0))


class TextCorpus(Corpus):
    @property
    def columns_to_survey(self) -> list[str]:
        return [
            self.layout.target_column,
            *filter(None, [self._files.config.time_column, self._files.config.row_weight]),
        ]

    def needed(self, rows: Rows) -> Rows:
        ids = [name for name in self.hashed_columns if name in rows.table.column_names]
        columns = [*self.layout.input_columns, *ids, *self.columns_to_survey, self.layout.target_column]
        return replace(rows, table=rows.table.select(list(dict.fromkeys(columns))))

    def settle(self, summary: dict[str, ColumnSummary]) -> None:
        task = self._files.config
        target = summary[self.layout.target_column]
        # Beside yes and no, a label such as None is a third class.
        is_pair = not task.read.labels and not target.holds_missing_words
        truths = self.layout.truth_labels or (target.truth_words if is_pair else None)
        numbered = task.kind.predicts_numbers or target.holds_only_numbers
        # A label that read.labels names is left for it to rename.
        codes = {target.name: {number: code for number, code in target.codes.items() if number not in task.read.labels}}
        self.layout = replace(self.layout, labels_are_numbers=numbered, truth_labels=truths, codes=codes)
        self.clock = (
            _clock(summary[task.time_column], self.layout.settings, dotted_order(summary.values()))
            if task.time_column
            else None
        )


class TableCorpus(TextCorpus):
    def __init__(
        self, config: Config, files: TaskFiles, inherited: TaskSchema | None, champions_ids: Sequence[str] = ()
    ) -> None:
        super().__init__(config, files, inherited, champions_ids)
        self.block_rows = rows_per_block(len(files.inputs))
        if inherited:
            self.layout = layout_of(inherited, self.layout.settings)
            fix = "The model in model.init_from takes it as input, so add it or stop ignoring it"
            require_columns(f"{files.key}.train", files.inputs, self.layout.input_columns, fix)

    def fit(self, blocks: Iterable[pa.Table], rows: int) -> AnyFeatures:
        config = self._config
        layout = self.layout
        times = [*(date.parts[0] for date in layout.readings.dates), *filter(None, [self._files.config.time_column])]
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
        return [*([] if self._inherited else self._files.inputs), *super().columns_to_survey]

    def settle(self, summary: dict[str, ColumnSummary]) -> None:
        super().settle(summary)
        if self._inherited:
            self._check_texts(self.layout.texts, has_others=bool(self.layout.numbers or self.layout.categories))
            unused = sorted(set(self._files.inputs) - set(self.layout.input_columns))
            self.notices += [f"The column {name!r} is ignored: the model in init_from lacks it." for name in unused]
            return
        numbers: list[str] = []
        categories: list[str] = []
        booleans = []
        dates = []
        durations = []
        texts = []
        for name in self._files.inputs:
            if name in self._files.config.categorical:
                categories.append(name)
            elif is_read_as_text(summary[name], self._files.config):
                texts.append(name)
                self.notices += [f"The column {name!r} is read as free text."] * (not self._files.config.text_columns)
            elif reason := summary[name].reason_to_ignore():
                self.notices.append(f"The column {name!r} is ignored: {reason}.")
                if summary[name].may_be_an_id:
                    self._ignore_as_an_id(name)
            elif name in self._champions_ids and not summary[name].holds_amounts:
                self.notices.append(
                    f"The column {name!r} is ignored: it is an id for the champion, though its values now repeat. To "
                    f"learn from it, list it under {self._files.key}.categorical."
                )
                self._ignore_as_an_id(name)
                self.former_ids.append(name)
            elif summary[name].truth_words:
                numbers.append(name)
                booleans.append(name)
            elif summary[name].holds_dates:
                dates.append(summary[name].date_column)
                numbers += self._free(dates[-1].parts)
                self._note_doubt(summary[name])
            elif summary[name].holds_durations:
                numbers.append(name)
                durations.append(name)
            else:
                (numbers if summary[name].holds_numbers else categories).append(name)
                self._note_doubt(summary[name])
        if _looks_for_a_group(self._files):
            self.id_columns += [name for name in self.former_ids if name not in self.id_columns]
            free = set(categories) - {*self._files.config.categorical, *self.id_columns}
            self.id_columns += [name for name in sorted(free) if _holds_codes(summary[name])]
        if not numbers + categories + texts:
            raise InputError(
                f"{self._files.key}.train has no column to learn from, only ids or one value: "
                f"{listed(self._files.inputs)}. Add columns, or list these under {self._files.key}.categorical or "
                f"{self._files.key}.text."
            )
        self._check_texts(texts, has_others=bool(numbers + categories))
        target = self.layout.target_column
        is_regression = self._files.config.kind.predicts_numbers
        durations += [target] * (is_regression and summary[target].holds_durations)
        dotted = dotted_order(summary[each.name] for each in dates)
        weights = filter(None, [self._files.config.row_weight])
        readings = with_number_forms(
            Readings(booleans=booleans, dates=dates, dotted=dotted, durations=durations),
            [summary[name] for name in [*numbers, *[target] * is_regression, *weights] if name in summary],
            [summary[name] for name in [*categories, *[target] * (not is_regression)]],
        )
        codes = {**self.layout.codes, **{name: summary[name].codes for name in categories}}
        self.layout = replace(
            self.layout, numbers=numbers, categories=categories, readings=readings, texts=texts, codes=codes
        )

    def _ignore_as_an_id(self, name: str) -> None:
        self.ignored_ids.append(name)
        if not self._files.config.key and name not in self.key_columns:
            self.key_columns.append(name)

    def _check_texts(self, texts: Sequence[str], *, has_others: bool) -> None:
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
        if doubt := column.doubt(self._files.config.read.first_year):
            self.notices.append(f"The column {column.name!r} {doubt}.")

    def _free(self, parts: list[str]) -> list[str]:
        if taken := [name for name in parts if name in self._files.inputs]:
            raise InputError(
                f"{self._files.key}.train has the column {listed(taken)}, which is also the name for a part of a "
                f"date. Rename it, or list it under {self._files.key}.ignore."
            )
        return parts


class LabelListCorpus(TableCorpus):
    """The target is not surveyed, since a cell such as 4,27 is neither a number nor one word."""

    @property
    def columns_to_survey(self) -> list[str]:
        return [name for name in super().columns_to_survey if name != self.layout.target_column]

    def settle(self, summary: dict[str, ColumnSummary]) -> None:
        super().settle(summary | {self.layout.target_column: ColumnSummary(self.layout.target_column)})

    def completed(self, target: Target, parsed: Parsed) -> Target:
        """Predictions are written as the first rows are, unless that would split a label."""
        sign = self._files.config.read.label_separators[0]
        as_lists = parsed.writes_lists or any(sign in label for label in target.labels)
        return target.model_copy(update={"separator": None if as_lists else sign})


def _looks_for_a_group(files: TaskFiles) -> bool:
    """With `time`, the model is meant for later rows of the same customers."""
    return files.config.holds_rows_out and not (files.config.group or files.config.time_column)


def _id_columns(files: TaskFiles) -> list[str]:
    """A column that is listed as categorical is meant to be learnt."""
    task = files.config
    if not _looks_for_a_group(files):
        return [task.group] if task.group else []
    taken = {task.target, task.sole_text, *(task.text_columns or ()), task.row_weight, *task.categorical}
    return [name for name in files.columns if may_name_a_group(name) and name not in taken]


def _key_columns(files: TaskFiles) -> list[str]:
    """Those that the task names, or else those whose names say that they hold ids."""
    task = files.config
    if task.key:
        return list(task.key)
    taken = {task.target, task.sole_text, *(task.text_columns or ()), task.row_weight, *task.categorical}
    unused = [name for name in task.ignore if may_name_a_group(name)]
    return sorted(name for name in files.columns if (names_an_id(name) or name in unused) and name not in taken)


def _holds_codes(column: ColumnSummary) -> bool:
    return all(map(_CODE.fullmatch, column.words.commonest(20) or [""]))


def _clock(summary: ColumnSummary, settings: TaskSettings, dotted: DateOrder | None) -> Layout:
    if summary.holds_dates:
        dates = summary.date_column
        return Layout(settings, dates.parts[:1], readings=Readings(dates=[dates], dotted=dotted))
    readings = with_number_forms(Readings(durations=[summary.name] * summary.holds_durations), [summary], [])
    is_number = summary.holds_numbers or summary.holds_durations
    return Layout(settings, [summary.name], readings=readings) if is_number else Layout(settings, (), [summary.name])
