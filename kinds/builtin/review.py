"""Before a retrain: find the champion's rows among tonight's, check the data, and score it on the new rows."""

import gzip
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from shardfit.configs.retraining import RetrainConfig
from shardfit.core.errors import DamageError, InputError, listed
from shardfit.data.columns.data_warnings import DataWarnings
from shardfit.data.columns.free_text import is_read_as_text
from shardfit.data.columns.id_names import may_name_a_group
from shardfit.data.columns.type_inference import ColumnSummary, survey
from shardfit.data.datasets.holdout import Past
from shardfit.data.datasets.known_rows import KnownRows, Recognised
from shardfit.data.datasets.prepared import Prepared
from shardfit.data.datasets.row_matching import Matrix
from shardfit.data.datasets.spill import TableSpill
from shardfit.data.datasets.task_files import TaskFiles
from shardfit.data.values.cells import read_cells
from shardfit.data.values.rows import Rows, counted
from shardfit.kinds.builtin.champion import Reader, for_the_champion, tally_rows
from shardfit.learning.inputs.number_matrix import as_column, number_matrix, with_named_numbers
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.profiles.named_rows import score_rows
from shardfit.learning.profiles.profiles import TARGET, Profile, Profiler
from shardfit.learning.profiles.row_sample import RowSample
from shardfit.learning.targets.row_weights import WEIGHT
from shardfit.promotion.column_changes import FEWEST_ROWS, Fault
from shardfit.promotion.data_checks import DataChecks
from shardfit.promotion.data_review import AS_NUMBER, AS_TEXT, DataReview
from shardfit.promotion.label_checks import LabelChecks
from shardfit.serving.trained_model import ModelAddress

_DIFFERS, _ROWS = " differs", " rows"
_LONGEST_VALUE = 60
_MOSTLY_OLD = 0.8


@dataclass(frozen=True)
class ReviewJob:
    """`task` is the champion's name for the task of `files`. `earlier` is its prepared data, if that is still there.

    It had `rows` rows in its training files, and held out the newest of them if `was_by_time`. `champion` is None if
    today's code cannot build it.
    """

    champion: ModelAddress | None
    before_refit: ModelAddress | None
    task: str
    schema: TaskSchema
    files: TaskFiles
    earlier: Prepared | None
    profile: Profile
    promised: TaskEvaluation
    rows: int
    was_by_time: bool
    limits: RetrainConfig

    def __str__(self) -> str:
        return self.files.name


@dataclass(frozen=True)
class Review:
    """`pasts` has, for train and dev, a byte of `Past` for each labelled row, gzipped, if that is known."""

    pasts: dict[str, bytes]
    faults: list[str]
    new_rows: int
    on_new_rows: TaskEvaluation | None
    on_earlier_rows: TaskEvaluation | None
    # Those that a model from scratch would learn from, and the champion lacks.
    further_columns: list[str]
    # The share of the champion's rows that were found again.
    kept_share: float


def review_data(job: ReviewJob, device: torch.device) -> Review:
    try:
        return _review(job, device, job.earlier)
    except DamageError as damage:
        if not job.earlier or damage.folder != str(job.earlier.folder):
            raise
        return _review(job, device, None)


def _review(job: ReviewJob, device: torch.device, earlier: Prepared | None) -> Review:
    with TableSpill() as converted, TableSpill() as signatures:
        return _Reviewer(job, device, earlier, converted, signatures).review()


@dataclass
class _Samples:
    whole: RowSample = field(default_factory=RowSample)
    new: RowSample = field(default_factory=RowSample)
    old: RowSample = field(default_factory=RowSample)

    def add(self, table: pa.Table, found: Recognised) -> None:
        self.whole.add(table)
        self.new.add(table.filter(found.has_arrived))
        self.old.add(table.filter(~found.has_arrived))


class _Reviewer:
    """The files are read once, into two scratch files that have a block for each of `_origins`."""

    def __init__(
        self,
        job: ReviewJob,
        device: torch.device,
        earlier: Prepared | None,
        converted: TableSpill,
        signatures: TableSpill,
    ) -> None:
        self._job, self._device, self._converted, self._signatures = job, device, converted, signatures
        self._network = job.champion.open().network.to(device) if job.champion else None
        self._task, self._schema = job.files.config, job.schema
        self._reader = Reader(self._schema, job.files)
        self._earlier, self._known = earlier, earlier and KnownRows(earlier, self._reader.ignored_inputs)
        inputs = self._reader.layout.input_columns
        self._further = {name: ColumnSummary(name) for name in job.files.inputs if name not in inputs}
        self._origins: list[tuple[str, str]] = []
        self._labelled, self._unlabelled = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        self._new_rows, self._on_new_rows = 0, list[Tally]()

    def review(self) -> Review:
        for split in sorted(self._job.files.splits.keys() - {"test"}, reverse=True):
            self._read(split)
        if self._known:
            self._known.settle(lambda: (_signature(each.filter(each[_DIFFERS])) for each in self._signatures))
            if self._task.dev:
                self._find_dev_rows_in_train(self._known)
        whole, pasts = self._take_stock()
        on_earlier = self._on_earlier_rows()
        return Review(
            pasts=pasts if self._known else {},
            kept_share=min(whole.old.count / self._job.rows, 1.0),
            faults=self._faults(whole, on_earlier or self._job.promised),
            new_rows=self._new_rows,
            on_new_rows=next((TaskEvaluation.of(each).in_brief() for each in self._on_new_rows), None),
            on_earlier_rows=on_earlier.in_brief() if on_earlier else None,
            further_columns=self._further_columns(),
        )

    def _on_earlier_rows(self) -> TaskEvaluation | None:
        """Its own dev rows, by a model that has not trained on them."""
        if not (self._network and self._earlier and (rows := self._earlier.dev_sample())):
            return None
        network = self._job.before_refit.open().network.to(self._device) if self._job.before_refit else self._network
        return score_rows(
            network, self._job.task, rows.drop_columns(self._reader.ignored_inputs & {*rows.column_names})
        )

    def _further_columns(self) -> list[str]:
        task, layout = self._task, self._reader.layout
        new = [
            name for name, each in self._further.items() if is_read_as_text(each, task) or not each.reason_to_ignore()
        ]
        return new + [name for name in task.text_columns or () if name not in (*new, *layout.texts)]

    def _read(self, split: str) -> None:
        layout, warnings = self._reader.layout, DataWarnings()
        for every_row in warnings.rows(self._job.files.splits[split]):
            rows, origin = layout.with_labels(every_row), (split, every_row.origin)
            self._labelled[origin] += len(rows)
            self._unlabelled[origin] += len(every_row) - len(rows)
            if len(rows):
                table = self._reader.convert(rows)
                self._refuse_respelled_labels(table, rows)
                self._origins.append(origin)
                self._signatures.append(self._signed(table))
                self._converted.append(
                    pa.table(dict(zip(table.column_names, table.columns, strict=True)) | self._further_values(rows))
                )

    def _signed(self, table: pa.Table) -> pa.Table:
        if not (self._earlier and self._known):
            return pa.table({_DIFFERS: np.zeros(len(table), dtype=bool)})
        examples = DataWarnings().encode_for_scoring(self._earlier.index().task, table)
        return pa.table(as_column(self._known.signature(examples)) | {_DIFFERS: self._known.compare(examples)})

    def _further_values(self, rows: Rows) -> dict[str, pa.Array]:
        survey(rows, self._further, self._task.read)
        found = {}
        for name in self._further:
            cells = read_cells(rows, name, self._task.read)
            # An id that repeats tells its customer's label, but is no leak. Only whether it is filled in counts.
            is_id = may_name_a_group(name)
            found[AS_TEXT + name] = pc.utf8_slice_codeunits(cells.text, 0, 0 if is_id else _LONGEST_VALUE)
            found[AS_NUMBER + name] = pa.array(np.where(is_id, np.nan, cells.numbers))
        return found

    def _refuse_respelled_labels(self, table: pa.Table, rows: Rows) -> None:
        """The champion misses every row of a label that it lacks, so a mere change of spelling would beat it."""
        spellings = {_bare(label): label for label in self._schema.target.labels}
        with for_the_champion():
            for label in sorted(set(self._schema.target.unseen(table[TARGET])[1])):
                if twin := spellings.get(_bare(label)):
                    raise InputError(f"{rows.origin} has the label {label!r}, which it spells {twin!r}. Use that.")

    def _find_dev_rows_in_train(self, known: KnownRows) -> None:
        def signatures(split: str) -> Iterator[Matrix]:
            blocks = zip(self._origins, self._signatures, strict=True)
            return (_signature(signed) for origin, signed in blocks if origin[0] == split)

        self._is_in_train = known.copies_among(signatures("train"))
        if all(self._is_in_train(rows).all() for rows in signatures("dev")):
            key = self._job.files.key
            raise InputError(
                f"Every row of {key}.dev is in {key}.train too, so a challenger cannot be judged on them. Take those "
                f"rows out of train, or remove {key}.dev."
            )

    def _blocks(self) -> Iterator[tuple[tuple[str, str], pa.Table, Recognised]]:
        task = self._task
        for origin, table, signed in zip(self._origins, self._converted, self._signatures, strict=True):
            differs = signed[_DIFFERS].to_numpy()
            if self._known:
                by_values = not (task.dev or task.time or task.group)
                found = self._known.recognise(_signature(signed), differs, by_values=by_values)
                if origin[0] == "dev":
                    # The challenger must not be scored on its own training rows either.
                    is_copy = self._is_in_train(_signature(signed))
                    found = replace(
                        found,
                        past=np.where(is_copy, np.int8(Past.TRAINED), found.past),
                        has_arrived=found.has_arrived & ~is_copy,
                    )
                yield origin, table, found
            else:
                yield origin, table, Recognised(differs.astype(np.int8), differs, ~differs)

    def _take_stock(self) -> tuple[_Samples, dict[str, bytes]]:
        """Sample the training files, score the champion on the new rows, and write down each row's past."""
        whole, pasts = _Samples(), {}
        # Rows that were held out at random lie among the champion's own, and the newest ones are to be trained on now.
        held = Past.HELD_OUT if bool(self._task.time) == self._job.was_by_time else Past.TRAINED * bool(self._task.time)
        for split, blocks in groupby(self._blocks(), key=lambda block: block[0][0]):
            with gzip.GzipFile(fileobj=(packed := io.BytesIO()), mode="wb", compresslevel=1, mtime=0) as file:
                for _, table, found in blocks:
                    file.write(np.where(found.past == Past.HELD_OUT, held, found.past).astype(np.int8).tobytes())
                    if split == "train":
                        whole.add(table, found)
                    if self._network and len(new := table.filter(found.has_arrived)):
                        tally = tally_rows(self._network, self._job.task, new)
                        self._new_rows += len(new)
                        self._on_new_rows = [self._on_new_rows[0] + tally if self._on_new_rows else tally]
            pasts[split] = packed.getvalue()
        return whole, pasts

    def _faults(self, whole: _Samples, promised: TaskEvaluation) -> list[str]:
        job, features, key = self._job, self._schema.features, f"{self._job.files.key}.train"
        unlearnt = (
            [each.name for each in features.numbers if not each.deviation] if isinstance(features, Features) else []
        )
        review = DataReview(
            DataChecks(self._schema, self._profile(whole.whole.count), job.limits),
            LabelChecks(self._score, promised, job.limits) if self._network else None,
            unlearnt,
        )
        self._check_row_counts(review, whole.whole.count)
        if not whole.whole.count:
            return review.sentences()
        rewritten = self._known.rewritten if self._known else []
        is_mostly_old = self._known and whole.whole.count - whole.new.count > _MOSTLY_OLD * max(
            whole.whole.count, job.rows
        )
        if is_mostly_old:
            review.check_old_rows(self._all_files, self._named(whole.old), rewritten)
        # In a snapshot, the new rows are the new customers: none has left yet, and their tenures are short.
        spared = [*rewritten, *[TARGET] * bool(rewritten and self._schema.target.labels)]
        for (_, origin), blocks in groupby(self._blocks(), key=lambda block: block[0]):
            samples, has_changed = _Samples(), False
            for _, table, found in blocks:
                samples.add(table, found)
                has_changed |= bool(found.differs.any())
            place = f"{origin}, in its {counted(samples.new.count, 'new row')}"
            has_a_tail = 0 < samples.new.count < 0.9 * samples.whole.count
            if has_changed and (not has_a_tail or review.check(place, self._named(samples.new), spared=spared)):
                review.check(origin, self._named(samples.whole))
        if whole.new.count and not review.sentences():
            review.check(f"The new rows of {key}", self._named(whole.new), spared=spared)
        review.check_whole(self._all_files, self._named(whole.whole), [*rewritten, TARGET] if is_mostly_old else [])
        return review.sentences()

    @property
    def _all_files(self) -> str:
        names = [str(file).rpartition("/")[2] for file in self._job.files.splits["train"]]
        return f"{self._job.files.key}.train ({listed(names, 3)})"

    def _check_row_counts(self, review: DataReview, rows: int) -> None:
        job = self._job
        if rows < job.limits.min_kept_rows * job.rows:
            text = f"most rows are gone: the champion was trained on {job.rows:,}, and now there are {rows:,}."
            review.note(self._all_files, [Fault(_ROWS, text)])
        for origin, count in self._unlabelled.items():
            # Where labels come late, the champion's data had such rows too.
            if count >= max(FEWEST_ROWS, 2 * job.profile.unlabelled, 9 * self._labelled[origin]):
                text = (
                    f"the target {self._task.target!r} was empty in {counted(job.profile.unlabelled)} of all files, "
                    f"and now is in {count:,} of this one's {count + self._labelled[origin]:,}."
                )
                review.note(origin[1], [Fault(TARGET, text)] * (self._task.target not in job.limits.unchecked))

    def _profile(self, rows: int) -> Profile:
        """One of format 1 does not tell how its rows were ordered, but tonight's old rows do."""
        profile, ignored = self._job.profile, self._reader.ignored_inputs | {self._task.group}
        if profile.target.order is None and rows:
            profiler = Profiler(
                rows, self._reader.layout.numbers, 0, is_text=not isinstance(self._schema.features, Features)
            )
            for _, table, found in self._blocks():
                if len(old := table.filter(~found.has_arrived)):
                    profiler.add(old)
            profile = profile.in_the_order_of(profiler.profile()) if profiler.has_rows else profile
        if self._task.row_weight != self._schema.settings.row_weight:
            ignored.add(WEIGHT)
        inputs = {name: each for name, each in profile.inputs.items() if name not in ignored}
        return profile.model_copy(update={"inputs": inputs})

    def _named(self, sample: RowSample) -> pa.Table:
        return with_named_numbers(sample.rows, self._reader.layout.numbers)

    def _score(self, rows: pa.Table) -> TaskEvaluation:
        assert self._network is not None
        return score_rows(self._network, self._job.task, rows)


def _signature(signed: pa.Table) -> Matrix:
    return number_matrix(signed).astype(np.float32, copy=False)


def _bare(label: str) -> str:
    return label.casefold().rstrip(".").replace(" ", "_")
