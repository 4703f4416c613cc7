"""Before a built-in challenger trains: check the data against the champion's, and score it on the new rows."""

import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError, InputError, MisfitError, listed
from shardfit.data.datasets.task_files import TaskFiles, require_columns
from shardfit.data.rows.disk_array import Places
from shardfit.data.rows.keyed_rows import KeyedRows, with_their_marks
from shardfit.data.rows.marks import RowMark, count_marked, has
from shardfit.data.rows.spill import TableSpill
from shardfit.data.tables.table_file import TableFile
from shardfit.data.values.rows import counted
from shardfit.kinds.ancestors import Champion, for_the_champion
from shardfit.kinds.builtin.dev_scores import inferred
from shardfit.kinds.builtin.model_view import ModelInputs
from shardfit.kinds.builtin.typed_rows import TypedRows
from shardfit.kinds.builtin.warm_start import obstacle_to_a_warm_start
from shardfit.kinds.protocol import Kind, Night, Review
from shardfit.learning.inputs.number_matrix import with_named_numbers
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.profiles.named_rows import score_rows
from shardfit.learning.profiles.profiles import TARGET, Distribution, Profile, Profiler, described_columns
from shardfit.learning.profiles.row_sample import RowSample
from shardfit.learning.targets.row_weights import WEIGHT
from shardfit.promotion.data_checks import DataChecks
from shardfit.promotion.data_review import DataReview, Finding, has_lost_its_skill
from shardfit.promotion.folds import FoldScores
from shardfit.promotion.groups import PlannedTallies, fold_numbers
from shardfit.promotion.jackknife import Jackknife
from shardfit.promotion.limits import FEWEST_COMPARED_ROWS, FEWEST_ROWS, KEPT_VARIETY, REWRITTEN_SHARE, SAME_LOSS
from shardfit.serving.addresses import trusted_address
from shardfit.storage.models.model_folder import before_refit

_ROWS = " rows"
_DIFFERENT = RowMark.NEW | RowMark.CHANGED


def review_tasks(night: Night, files: Mapping[str, TaskFiles], device: torch.device) -> Review:
    """Check each task's rows against the champion's, and find what rules a warm start out.

    The review also has the champion's scores on the new rows. Files that lack one of its input columns are refused.
    """
    champion = night.champion
    assert champion is not None
    config = night.kind.config
    inputs = {task: ModelInputs(champion.stored.tasks[old.task], files[task]) for task, old in champion.tasks.items()}
    with for_the_champion():
        for task, each in inputs.items():
            if files[task].inputs:
                first = str(files[task].splits["train"][0])
                require_columns(first, files[task].columns, each.wanted_columns, "Add it to the file")
    can_run = _factory_still_builds(champion, night.kind, device)
    review = Review(can_run_champion=can_run)
    if not can_run:
        review.notes.append(
            f"model.factory has been edited, and no longer builds version {champion.version.number} as it was. "
            "That version opens only with its own code."
        )
    for task, rows in night.rows.items():
        if task not in inputs:
            continue
        with TableSpill() as converted:
            reviewer = _Reviewer(champion, task, inputs[task], rows, config, converted, device if can_run else None)
            review.findings.extend(reviewer.findings())
        if reviewer.new_profile:
            review.new_profiles[task] = reviewer.new_profile
        if reviewer.on_new_rows:
            _add_new_row_scores(review, champion, task, reviewer.on_new_rows)
        if removed := inputs[task].removed_columns:
            review.notes.append(f"{task}: the column {listed(removed)} is gone, so both models are scored without it.")
    return replace(review, obstacle=obstacle_to_a_warm_start(night, inputs, review))


def _add_new_row_scores(review: Review, champion: Champion, task: str, tallies: PlannedTallies) -> None:
    """Record how the champion did on a task's new rows, if there are any."""
    folds = tallies.in_order()
    if not folds:
        return
    found = TaskEvaluation.of(reduce(operator.add, folds))
    count = tallies.rows.total()
    errors = Jackknife.of(folds).standard_errors() if count >= FEWEST_COMPARED_ROWS else {}
    review.on_new_rows[task] = champion.new_rows(task, count, found.metrics, errors, found.rows)
    if has_lost_its_skill(found, champion.dev_scores_at_promotion[task]):
        review.fails_on_new_rows.append(task)


def _factory_still_builds(champion: Champion, kind: Kind, device: torch.device) -> bool:
    """Whether model.factory, which may have been edited since, still builds the champion as it was.

    After an edit, the champion must load, and repeat the dev loss that it was promoted with.
    """
    then = champion.identity
    now = kind.describe_model()
    if not (champion.stored.network.factory and then):
        return True
    if (then["code"], then.get("files")) == (now["code"], now.get("files")):
        return True
    try:
        network = trusted_address(before_refit(champion.folder), kind.config).open().network.to(device)
    except MisfitError:
        return False
    for old in champion.tasks.values():
        if old.prepared:
            chunks = old.prepared.stream("dev")
            tallies = (network.tally(old.task, network.infer(old.task, examples), examples) for examples in chunks)
            loss = reduce(operator.add, tallies).metrics()["loss"]
            at_promotion = champion.version.result.metrics[old.task]["dev"]["loss"]
            if not math.isclose(loss, at_promotion, rel_tol=SAME_LOSS, abs_tol=SAME_LOSS**2):
                return False
    return True


@dataclass
class _Samples:
    """A sample of all rows, a sample of the new ones, and a count of the changed ones."""

    all_rows: RowSample = field(default_factory=RowSample)
    new: RowSample = field(default_factory=RowSample)
    changed: int = 0

    def add(self, table: pa.Table, marks: NDArray[Any]) -> None:
        """Add a block of rows, whose `marks` tell which are new or changed."""
        self.all_rows.add(table)
        self.new.add(table.filter(has(marks, RowMark.NEW)))
        self.changed += int(has(marks, RowMark.CHANGED).sum())


class _Reviewer:
    """Runs the data checks on one task.

    `converted` is a scratch file for the rows as the champion reads them. With no device, the champion cannot be run.
    """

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
        """Gather the champion's profile and row count, and load its network if there is a `device` to score on.

        The count includes rows that it had but did not train on, since they were too old or learnt by an ancestor.
        """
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
        if self._old.rows and self._changes:
            counts = self._old.rows.index().counts
            self._old_rows += counts.inherited + counts.forgotten
        self._network = trusted_address(champion.folder, config).open().network.to(device) if device else None
        self.new_profile: Profile | None = None
        self.on_new_rows = None
        if self._network and self._changes:
            folds = fold_numbers(count_marked(self._marks, RowMark.NEW))
            self.on_new_rows = PlannedTallies(self._network, self._old.task, folds)

    def findings(self) -> list[Finding]:
        """Run the data checks on the new and changed rows of each file, and list the faults.

        A file with many changed rows is checked as a whole. A column whose values have changed in old rows, such as a
        tenure, is not checked in the new rows of an old file, and then nor are the class labels. New rows are also
        checked for a placeholder in the target, such as 0 for a late label. If no file shows a fault, all new rows are
        checked together. It also sets `new_profile`, and scanning the rows records the champion's scores on new ones.
        """
        overall = self._scan_rows()
        if self._changes and overall.new.count:
            self.new_profile = self._profile_of(overall.new)
        review = self._data_review()
        found = list(self._check_for_lost_rows(overall.all_rows.count))
        rewritten = self._rewritten_inputs()
        # Where each export updates old rows, new ones differ by nature: a new customer has a short tenure, and stays.
        spared = list(rewritten)
        if rewritten and self._inputs.schema.target.labels:
            spared.append(TARGET)
        # If old targets have changed too, comparing the two models on old rows measures the harm.
        has_old_targets = self._files.config.target not in self._rewritten_columns()
        for file, samples in self._changed_files():
            name = str(file.source)
            if samples.changed >= REWRITTEN_SHARE * samples.all_rows.count:
                found += review.findings(str(file), name, self._named_rows(samples.all_rows), rewritten)
            if samples.new.count == samples.all_rows.count:
                found += review.findings(str(file), name, self._named_rows(samples.new))
            elif samples.new.count:
                place = f"{file}, in its {counted(samples.new.count, 'new row')}"
                found += review.findings(place, name, self._named_rows(samples.new), spared=spared)
            is_blamed_already = any(each.file == name and each.is_harmful for each in found)
            if samples.new.count and has_old_targets and not is_blamed_already:
                found += review.placeholder_in_target(f"{file}, in its new rows", name, self._named_rows(samples.new))
        together = overall.new if self._changes else overall.all_rows
        if together.count and not found:
            found += review.findings(self._all_files, None, self._named_rows(together), spared=spared)
        return found

    def _data_review(self) -> DataReview:
        """Set up the data checks. If the champion can be run, they may also score it, on rows and on its dev sample."""
        checks = DataChecks(self._inputs.schema, self._checked_profile(), self._config.retrain)
        if not (self._network and self._device):
            return DataReview(checks, None, None, None)
        network = self._network
        task = self._old.task
        own_rows = None
        with suppress(DamageError):
            own_rows = self._old.prepared.dev_sample() if self._old.prepared else None
        judge = network
        if own_rows:
            own_rows = own_rows.drop_columns(self._inputs.ignored_inputs & set(own_rows.column_names))
            if self._champion.stored.is_refit:
                # A refit has trained on those rows.
                folder = before_refit(self._champion.folder)
                judge = trusted_address(folder, self._config).open().network.to(self._device)
        return DataReview(checks, partial(FoldScores.of, judge, task), partial(score_rows, network, task), own_rows)

    def _scan_rows(self) -> _Samples:
        """Pass once over the rows as the champion reads them, and return samples of those of the training files.

        The pass also keeps them in the scratch file, and scores the champion on the new ones.
        """
        overall = _Samples()
        splits = self._typed.keyed_splits
        with for_the_champion():
            for start, table, marks in with_their_marks(self._inputs.tables(self._typed, *splits), self._marks):
                self._refuse_respelled_labels(table, start)
                new = table.filter(has(marks, RowMark.NEW))
                if self._network and self.on_new_rows and len(new):
                    for outputs, examples in inferred(self._network, self._old.task, new):
                        self.on_new_rows.add(outputs, examples)
                self._converted.append(table)
                if start < self._typed.count("train"):
                    overall.add(table, marks)
        return overall

    def _refuse_respelled_labels(self, table: pa.Table, start: int) -> None:
        """Refuse a new label that is one of the champion's in another spelling.

        The champion misses every row of a label that it lacks, so a mere change of spelling would beat it.
        """
        target = self._inputs.schema.target
        spellings = {_loosely_spelt(label): label for label in target.labels}
        _, unseen = target.unseen(table[TARGET])
        for label in sorted(set(unseen)):
            if twin := spellings.get(_loosely_spelt(label)):
                cells = (each if isinstance(each, list) else [each] for each in table[TARGET].to_pylist())
                row = next((row for row, labels in enumerate(cells) if label in labels), 0)
                file = self._keyed_files[int(self._file_ends.searchsorted(start + row, "right"))]
                raise InputError(f"{file} has the label {label!r}, which it spells {twin!r}. Use that.")

    @cached_property
    def _keyed_files(self) -> list[TableFile]:
        """The training files and then any dev files, in the order of the rows."""
        return [file for split in self._typed.keyed_splits for file in self._files.splits[split]]

    @cached_property
    def _file_ends(self) -> Places:
        """For each training or dev file, the position just past its last row."""
        return np.asarray(self._typed.counts_by_file()["rows"].cumsum())

    def _changed_files(self) -> Iterator[tuple[TableFile, _Samples]]:
        """Yield each file that has new or changed rows, with samples of its rows."""
        if self._changes is None:
            return
        ends = self._file_ends
        changed: set[int] = set()
        for span in self._marks.spans():
            places = np.flatnonzero(has(self._marks[span], _DIFFERENT)) + span.start
            changed.update(np.unique(ends.searchsorted(places, "right")).tolist())

        def pieces() -> Iterator[tuple[int, pa.Table, NDArray[Any]]]:
            """Cut the blocks at the files' ends, and yield a changed file's number, rows and marks for each piece."""
            for start, table, marks in with_their_marks(self._converted, self._marks):
                numbers = ends.searchsorted(np.arange(start, start + len(table)), "right")
                for number in sorted(changed.intersection(np.unique(numbers).tolist())):
                    first, stop = numbers.searchsorted([number, number + 1])
                    yield number, table[first:stop], marks[first:stop]

        for number, pieces_of_the_file in groupby(pieces(), key=lambda piece: piece[0]):
            samples = _Samples()
            for _, table, marks in pieces_of_the_file:
                samples.add(table, marks)
            yield self._keyed_files[number], samples

    def _rewritten_columns(self) -> set[str]:
        """Name the files' columns whose values have changed in many of the rows that the champion also had.

        There are none if tonight's rows could not be compared with the champion's.
        """
        if self._changes is None:
            return set()
        least = REWRITTEN_SHARE * (self._changes.changed + self._changes.unchanged)
        return {name for name, count in self._changes.columns.items() if count >= least}

    def _rewritten_inputs(self) -> list[str]:
        """List the champion's inputs whose column has changed in many of the rows that the champion also had.

        A date column gives several inputs, such as its month and its weekday, and a change to it counts for them all.
        """
        sources = self._rewritten_columns()
        layout = self._inputs.layout
        titles = {part: column.name for column in layout.readings.dates for part in column.parts}
        inputs = [*layout.numbers, *layout.categories, *layout.texts]
        return [name for name in inputs if titles.get(name, name) in sources]

    @property
    def _all_files(self) -> str:
        """The training files, as a message names them."""
        names = [file.source.path.partition("?")[0].rpartition("/")[2] for file in self._files.splits["train"]]
        return f"{self._files.key}.train ({listed(names, 3)})"

    def _check_for_lost_rows(self, rows: int) -> Iterator[Finding]:
        """Report it if most rows are gone, or if a file has lost many of its labels."""
        limits = self._config.retrain
        target = self._files.config.target
        if rows < limits.min_kept_rows * self._old_rows:
            text = f"most rows are gone: the champion was trained on {self._old_rows:,}, and now there are {rows:,}."
            yield Finding(self._all_files, None, _ROWS, text)
        if target in limits.unchecked:
            return
        counts = self._typed.counts_by_file()
        for file, labelled, count in zip(self._keyed_files, counts["rows"], counts["unlabelled"], strict=True):
            # Where labels come late, the champion's data had such rows too.
            if count >= max(FEWEST_ROWS, 2 * self._profile.unlabelled, labelled / KEPT_VARIETY):
                text = (
                    f"the target {target!r} was empty in {counted(self._profile.unlabelled)} of all files, "
                    f"and now is in {count:,} of this one's {count + labelled:,}."
                )
                yield Finding(str(file), str(file.source), TARGET, text)

    def _checked_profile(self) -> Profile:
        """Return the champion's profile, the statistics of its training rows, without the columns that are not checked.

        Those are the ignored columns, the group, and the row weights if their column has changed. A profile of format 1
        does not tell how its rows were ordered, so that is taken from tonight's old rows.
        """
        profile = self._profile
        task = self._files.config
        schema = self._inputs.schema
        ignored = self._inputs.ignored_inputs | {task.group}
        if profile.target.order is None:
            is_text = not isinstance(schema.features, Features)
            profiler = Profiler(self._typed.count("train"), self._inputs.layout.numbers, 0, is_text=is_text)
            for _, table, marks in with_their_marks(self._converted, self._marks):
                old = table.filter(~has(marks, RowMark.NEW))
                if len(old):
                    profiler.add(old)
            if profiler.has_rows:
                profile = profile.in_the_order_of(profiler.profile())
        if task.row_weight != schema.settings.row_weight:
            ignored.add(WEIGHT)
        inputs = {name: each for name, each in profile.inputs.items() if name not in ignored}
        return profile.model_copy(update={"inputs": inputs})

    def _profile_of(self, sample: RowSample) -> Profile:
        """Describe how the inputs and the target are distributed in a sample."""
        columns = described_columns(
            self._named_rows(sample), is_text=not isinstance(self._inputs.schema.features, Features)
        )
        inputs = {name: Distribution.of(column) for name, column in columns.items()}
        return Profile(rows=sample.count, target=inputs.pop(TARGET), inputs=inputs)

    def _named_rows(self, sample: RowSample) -> pa.Table:
        """Return a sample's rows, with a named column for each number."""
        return with_named_numbers(sample.rows, self._inputs.layout.numbers)


def _loosely_spelt(label: str) -> str:
    """Spell a label so that case, final dots, and a space for an underscore make no difference."""
    return label.casefold().rstrip(".").replace(" ", "_")
