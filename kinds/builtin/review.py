"""Before a built-in challenger trains: check the data against the champion's, and score it on the new rows."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError, InputError, MisfitError, listed
from shardfit.data.columns.id_names import may_name_a_group
from shardfit.data.datasets.identity import shape_misfit
from shardfit.data.datasets.task_files import TaskFiles, require_columns
from shardfit.data.rows.disk_array import Places
from shardfit.data.rows.keyed_rows import KeyedRows, with_their_marks
from shardfit.data.rows.marks import RowMark, has
from shardfit.data.rows.spill import TableSpill
from shardfit.data.tables.table_file import TableFile
from shardfit.data.values.rows import counted
from shardfit.kinds.ancestors import Champion, for_the_champion
from shardfit.kinds.builtin.comparison import tally_rows
from shardfit.kinds.builtin.model_view import Cursor, ModelInputs
from shardfit.kinds.builtin.typed_rows import TypedRows
from shardfit.kinds.protocol import Kind, Night, Review
from shardfit.learning.inputs.number_matrix import with_named_numbers
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.profiles.named_rows import score_rows
from shardfit.learning.profiles.profiles import TARGET, Profile, Profiler
from shardfit.learning.profiles.row_sample import RowSample
from shardfit.learning.targets.row_weights import WEIGHT
from shardfit.promotion.column_changes import FEWEST_ROWS, Fault
from shardfit.promotion.data_checks import DataChecks
from shardfit.promotion.data_review import FURTHER, DataReview
from shardfit.promotion.label_checks import LabelChecks
from shardfit.serving.addresses import vouched_for
from shardfit.storage.models.model_folder import before_refit

_ROWS = " rows"
_LONGEST_VALUE = 60
_MOSTLY_OLD = 0.8
# A file whose new rows are fewer than this share has had them appended.
_MOSTLY_NEW = 0.9
# A column that differs in this share of the old rows was rewritten, and not just corrected.
_REWRITTEN_SHARE = 0.05
# A file has lost its targets if it has this many rows without one for each row with one.
_UNLABELLED_PER_LABELLED = 9
_DIFFERENT = RowMark.NEW | RowMark.CHANGED | RowMark.REPEATED


def review_tasks(night: Night, files: Mapping[str, TaskFiles], device: torch.device) -> Review:
    champion = night.champion
    assert champion is not None
    config = night.kind.config
    inputs = {task: ModelInputs(champion.stored.tasks[old.task], files[task]) for task, old in champion.tasks.items()}
    with for_the_champion():
        for task, each in inputs.items():
            if files[task].inputs:
                first = str(files[task].splits["train"][0])
                require_columns(first, files[task].columns, each.wanted_columns, "Add it to the file")
    can_run = _survives_edits(champion, night.kind, device)
    review = Review(can_run_champion=can_run)
    obstacles = []
    if misfit := shape_misfit(config, champion.stored):
        obstacles.append(f"{misfit} in the champion")
    if not can_run:
        review.notes.append(
            f"model.factory has been edited, and no longer builds version {champion.version.number} as it was. "
            "That version opens only with its own code."
        )
        obstacles.append("the factory has changed")
    for task, rows in night.rows.items():
        if task not in inputs:
            continue
        with TableSpill() as converted:
            reviewer = _Reviewer(champion, task, inputs[task], rows, config, converted, device if can_run else None)
            review.faults.extend(reviewer.faults())
        if reviewer.on_new_rows:
            metrics = TaskEvaluation.of(reviewer.on_new_rows).metrics
            review.on_new_rows[task] = champion.new_rows(task, reviewer.new_rows, metrics)
        for column in inputs[task].retired_columns:
            obstacles.append(f"the column {column!r} is now ignored, but is an input in the champion")
        for column in inputs[task].further_columns(TypedRows.of(rows)):
            obstacles.append(f"the champion does not take the column {column!r}")
    if review.faults:
        obstacles.append("the data has changed too much for the champion's scaling")
    return replace(review, obstacle=next(iter(obstacles), None))


def _survives_edits(champion: Champion, kind: Kind, device: torch.device) -> bool:
    """Whether its factory, which may have been edited since, still builds the same model."""
    then = champion.identity
    now = kind.describe_model()
    if not (champion.stored.network.factory and then):
        return True
    if (then["code"], then.get("files")) == (now["code"], now.get("files")):
        return True
    try:
        network = vouched_for(before_refit(champion.folder), kind.config).open().network.to(device)
    except MisfitError:
        return False
    for old in champion.tasks.values():
        if old.prepared:
            chunks = old.prepared.stream("dev")
            tallies = (network.tally(old.task, network.infer(old.task, examples), examples) for examples in chunks)
            loss = reduce(operator.add, tallies).metrics()["loss"]
            promised = champion.version.result.metrics[old.task]["dev"]["loss"]
            if not math.isclose(loss, promised, rel_tol=1e-3, abs_tol=1e-6):
                return False
    return True


@dataclass
class _Samples:
    whole: RowSample = field(default_factory=RowSample)
    new: RowSample = field(default_factory=RowSample)
    old: RowSample = field(default_factory=RowSample)

    def add(self, table: pa.Table, marks: NDArray[Any]) -> None:
        is_new = has(marks, RowMark.NEW)
        self.whole.add(table)
        self.new.add(table.filter(is_new))
        self.old.add(table.filter(~is_new))


class _Reviewer:
    """One task's rows, as the champion reads them, go into `converted`. With no device, the champion cannot be run."""

    def __init__(
        self,
        champion: Champion,
        task: str,
        inputs: ModelInputs,
        rows: KeyedRows,
        config: Config,
        converted: TableSpill,
        device: torch.device | None,
    ) -> None:
        self._champion = champion
        self._old = champion.tasks[task]
        self._profile = champion.profiles()[task]
        self._inputs = inputs
        self._files = inputs.files
        self._config = config
        self._converted = converted
        self._device = device
        self._typed = TypedRows.of(rows)
        self._marks = rows.marks()
        self._changes = rows.index().changes
        self._old_rows = champion.version.result.rows[self._old.task]
        self._network = vouched_for(champion.folder, config).open().network.to(device) if device else None
        self.new_rows = 0
        self.on_new_rows: Tally | None = None

    def faults(self) -> list[str]:
        whole = self._take_stock()
        schema = self._inputs.schema
        limits = self._config.retrain
        unlearnt = []
        if isinstance(schema.features, Features):
            unlearnt = [each.name for each in schema.features.numbers if not each.deviation]
        labels = LabelChecks(self._score, self._on_its_dev_rows(), limits) if self._network else None
        review = DataReview(DataChecks(schema, self._checked_profile(), limits), labels, unlearnt)
        self._check_row_counts(review, whole.whole.count)
        rewritten = self._rewritten()
        is_mostly_old = whole.old.count > _MOSTLY_OLD * max(whole.whole.count, self._old_rows)
        if is_mostly_old:
            review.check_old_rows(self._all_files, self._named(whole.old), rewritten)
        # In a snapshot, the new rows are the new customers: none has left yet, and their tenures are short.
        spared = [*rewritten, TARGET] if rewritten and schema.target.labels else rewritten
        for origin, samples in self._changed_files():
            place = f"{origin}, in its {counted(samples.new.count, 'new row')}"
            has_a_tail = 0 < samples.new.count < _MOSTLY_NEW * samples.whole.count
            if not has_a_tail or review.check(place, self._named(samples.new), spared=spared):
                review.check(origin, self._named(samples.whole))
        if whole.new.count and not review.sentences():
            review.check(f"The new rows of {self._files.key}.train", self._named(whole.new), spared=spared)
        review.check_whole(self._all_files, self._named(whole.whole), [*rewritten, TARGET] if is_mostly_old else [])
        return review.sentences()

    def _take_stock(self) -> _Samples:
        """Fill the scratch file, sample the training files, and score the champion on the new rows."""
        whole = _Samples()
        splits = self._typed.keyed_splits
        further = self._inputs.further_columns(self._typed)
        typed = Cursor(self._typed.tables(*splits)) if further else None
        with for_the_champion():
            for start, table, marks in with_their_marks(self._inputs.tables(self._typed, *splits), self._marks):
                self._refuse_respelled_labels(table, start)
                if self._network and self._changes and len(new := table.filter(has(marks, RowMark.NEW))):
                    tally = tally_rows(self._network, self._old.task, new)
                    self.new_rows += len(new)
                    self.on_new_rows = self.on_new_rows + tally if self.on_new_rows else tally
                if typed:
                    for name, column in self._further_values(typed.take(len(table)), further).items():
                        table = table.append_column(name, column)
                self._converted.append(table)
                if start < self._typed.count("train"):
                    whole.add(table, marks)
        return whole

    def _further_values(self, typed: pa.Table, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        """The columns that the champion lacks. Of a date, its days."""
        columns = self._typed.parsed.columns
        named = with_named_numbers(typed, columns.numbers)
        days = {column.name: column.parts[0] for column in columns.readings.dates}
        found = {}
        for name in names:
            values = named[days.get(name, name)]
            if may_name_a_group(name):
                # An id that repeats tells its customer's label, but is no leak. Only whether it is filled in counts.
                values = pc.if_else(values.is_null(nan_is_null=True), pa.scalar(None, pa.string()), "")
            elif not pa.types.is_floating(values.type):
                values = pc.utf8_slice_codeunits(values.cast(pa.string()), 0, _LONGEST_VALUE)
            found[FURTHER + name] = values
        return found

    def _refuse_respelled_labels(self, table: pa.Table, start: int) -> None:
        """The champion misses every row of a label that it lacks, so a mere change of spelling would beat it."""
        target = self._inputs.schema.target
        spellings = {_bare(label): label for label in target.labels}
        for label in sorted(set(target.unseen(table[TARGET])[1])):
            if twin := spellings.get(_bare(label)):
                cells = (each if isinstance(each, list) else [each] for each in table[TARGET].to_pylist())
                row = next((row for row, labels in enumerate(cells) if label in labels), 0)
                file = self._keyed_files[int(self._file_ends.searchsorted(start + row, "right"))]
                raise InputError(f"{file} has the label {label!r}, which it spells {twin!r}. Use that.")

    @cached_property
    def _keyed_files(self) -> list[TableFile]:
        return [file for split in self._typed.keyed_splits for file in self._files.splits[split]]

    @cached_property
    def _file_ends(self) -> Places:
        return np.asarray(self._typed.counts_by_file()["rows"].cumsum())

    def _changed_files(self) -> Iterator[tuple[str, _Samples]]:
        """Sample each file that has a row which the champion did not have as it is."""
        if self._changes is None:
            return
        ends = self._file_ends
        changed: set[int] = set()
        for span in self._marks.spans():
            places = np.flatnonzero(has(self._marks[span], _DIFFERENT)) + span.start
            changed.update(np.unique(ends.searchsorted(places, "right")).tolist())

        def pieces() -> Iterator[tuple[int, pa.Table, NDArray[Any]]]:
            for start, table, marks in with_their_marks(self._converted, self._marks):
                numbers = ends.searchsorted(np.arange(start, start + len(table)), "right")
                for number in sorted(changed.intersection(np.unique(numbers).tolist())):
                    first, stop = numbers.searchsorted([number, number + 1])
                    yield number, table[first:stop], marks[first:stop]

        for number, own in groupby(pieces(), key=lambda piece: piece[0]):
            samples = _Samples()
            for _, table, marks in own:
                samples.add(table, marks)
            yield str(self._keyed_files[number]), samples

    def _rewritten(self) -> list[str]:
        """The champion's inputs that have other values in many old rows."""
        if self._changes is None:
            return []
        least = _REWRITTEN_SHARE * (self._changes.changed + self._changes.unchanged)
        sources = {name for name, count in self._changes.columns.items() if count >= least}
        layout = self._inputs.layout
        titles = {part: column.name for column in layout.readings.dates for part in column.parts}
        return [
            name for name in (*layout.numbers, *layout.categories, *layout.texts) if titles.get(name, name) in sources
        ]

    def _on_its_dev_rows(self) -> TaskEvaluation:
        """Its own dev rows, by a model that has not trained on them."""
        rows = None
        with suppress(DamageError):
            rows = self._old.prepared and self._old.prepared.dev_sample()
        if not (rows and self._network and self._device):
            return self._champion.promised[self._files.name]
        network = self._network
        if self._champion.stored.is_refit:
            network = vouched_for(before_refit(self._champion.folder), self._config).open().network.to(self._device)
        return score_rows(
            network, self._old.task, rows.drop_columns(self._inputs.ignored_inputs & {*rows.column_names})
        )

    @property
    def _all_files(self) -> str:
        names = [file.source.path.partition("?")[0].rpartition("/")[2] for file in self._files.splits["train"]]
        return f"{self._files.key}.train ({listed(names, 3)})"

    def _check_row_counts(self, review: DataReview, rows: int) -> None:
        limits = self._config.retrain
        target = self._files.config.target
        if rows < limits.min_kept_rows * self._old_rows:
            text = f"most rows are gone: the champion was trained on {self._old_rows:,}, and now there are {rows:,}."
            review.note(self._all_files, [Fault(_ROWS, text)])
        if target in limits.unchecked:
            return
        counts = self._typed.counts_by_file()
        for file, labelled, count in zip(self._keyed_files, counts["rows"], counts["unlabelled"], strict=True):
            # Where labels come late, the champion's data had such rows too.
            if count >= max(FEWEST_ROWS, 2 * self._profile.unlabelled, _UNLABELLED_PER_LABELLED * labelled):
                text = (
                    f"the target {target!r} was empty in {counted(self._profile.unlabelled)} of all files, "
                    f"and now is in {count:,} of this one's {count + labelled:,}."
                )
                review.note(str(file), [Fault(TARGET, text)])

    def _checked_profile(self) -> Profile:
        """One of format 1 does not tell how its rows were ordered, but tonight's old rows do."""
        profile = self._profile
        task = self._files.config
        schema = self._inputs.schema
        ignored = self._inputs.ignored_inputs | {task.group}
        if profile.target.order is None:
            is_text = not isinstance(schema.features, Features)
            profiler = Profiler(self._typed.count("train"), self._inputs.layout.numbers, 0, is_text=is_text)
            for _, table, marks in with_their_marks(self._converted, self._marks):
                if len(old := table.filter(~has(marks, RowMark.NEW))):
                    profiler.add(old)
            if profiler.has_rows:
                profile = profile.in_the_order_of(profiler.profile())
        if task.row_weight != schema.settings.row_weight:
            ignored.add(WEIGHT)
        inputs = {name: each for name, each in profile.inputs.items() if name not in ignored}
        return profile.model_copy(update={"inputs": inputs})

    def _named(self, sample: RowSample) -> pa.Table:
        return with_named_numbers(sample.rows, self._inputs.layout.numbers)

    def _score(self, rows: pa.Table) -> TaskEvaluation:
        assert self._network is not None
        return score_rows(self._network, self._old.task, rows)


def _bare(label: str) -> str:
    return label.casefold().rstrip(".").replace(" ", "_")
