"""What workers do for any kind of model, before and after training."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch

from shardfit.core.errors import DamageError, InputError, RequestError
from shardfit.data.datasets.prepared import TaskData
from shardfit.data.rows.keyed_rows import NIGHTLY, KeyedRows
from shardfit.data.rows.keying import EarlierRows, FoundRows, Keying
from shardfit.data.rows.updates import store_for_update
from shardfit.data.rows.variants import store_for_refit, store_for_warm_start
from shardfit.kinds.ancestors import Ancestor, starting_tasks
from shardfit.kinds.protocol import Challenger, Kind, Night, Review
from shardfit.promotion.evidence import Comparison
from shardfit.storage.fs.json_records import RELEASE, digest
from shardfit.storage.fs.store import Store

# Each attempt repairs the block that it finds damaged.
_MOST_ATTEMPTS = 5
_CPU = torch.device("cpu")


class RowsJob(Protocol):
    """A job that makes one task's keyed rows."""

    @property
    def rows(self) -> KeyedRows:
        """Where the rows are, or will be."""

    def store(self) -> None:
        """Make the rows and store them."""

    def withdraw(self) -> None:
        """Make the job's rows, and those that they come from, count as not stored, so that they are made again."""


@dataclass(frozen=True)
class ReadJob:
    """Reads a task's files into keyed rows.

    Rows keep the keys that they have for the `champion`, and their sides unless it `is_ignored`. `start` is the task of
    model.init_from.
    """

    kind: Kind
    task: str
    start: Ancestor | None = None
    is_nightly: bool = False
    champion: Ancestor | None = None
    is_ignored: bool = False

    def __str__(self) -> str:
        return self.task

    @cached_property
    def rows(self) -> KeyedRows:
        """Where the rows are stored, under a hash of all that decides them."""
        config = self.kind.config
        earlier = [each.name if each else None for each in (self.start, self.champion)]
        described = [RELEASE, self.kind.describe_rows(self.task), earlier, self.is_ignored]
        task = config.tasks[self.task]
        if task.window or task.fixed_half_life:
            described.append([task.window, task.fixed_half_life, task.can_weigh_rows])
        if self._champion_to_update:
            described.append({"is_refit": self._champion_to_update.is_refit})
        name = digest(described)
        return KeyedRows(Store(config.store) / config.name, NIGHTLY + name if self.is_nightly else name)

    @property
    def _champion_to_update(self) -> Ancestor | None:
        """The champion, if tonight may train it further by an incremental update."""
        return self.champion if self.kind.config.retrain.incremental and not self.is_ignored else None

    def store(self) -> None:
        """Read, key and store the rows, and try again if a block of theirs turns out to be damaged."""
        for _ in range(_MOST_ATTEMPTS - 1):
            try:
                return self._store()
            except DamageError as damage:
                if not self.rows.owns(damage):
                    raise
        return self._store()

    def withdraw(self) -> None:
        """Make the rows count as not stored, so that they are read again."""
        self.rows.withdraw()

    def _store(self) -> None:
        """Read tonight's rows, pair them with the earlier models', and store their keys and which are held out.

        A row keeps the key and the split that it had for the champion, or else for model.init_from. With
        --ignore-champion it keeps only the key. For an incremental update, the rows that the champion has learnt are
        marked.
        """
        found = self.kind.find_rows(self.task, None if self.is_ignored else self.champion)
        champion = self._open(self.champion, found)
        start = self._open(self.start, found)
        if self.start and not start:
            notice = (
                "The rows of model.init_from are not in its store. If it was trained on the dev rows, their scores "
                "are too good."
            )
            found = replace(found, notices=[*found.notices, notice])
        learnt = None
        if champion and self._champion_to_update:
            learnt = champion.lineage.learnt_keys(is_refit=self._champion_to_update.is_refit)
        keying = Keying(
            task=self.kind.config.tasks[self.task],
            key=f"tasks.{self.task}",
            earlier=champion if self.champion else start,
            keeps_sides=not self.is_ignored,
            start=start,
            keeps_reference_rows=self.is_nightly,
            learnt=learnt,
        )
        keying.store(found, self.rows)

    def _open(self, ancestor: Ancestor | None, found: FoundRows) -> EarlierRows | None:
        """Open an earlier model's rows, or return None if they are lost or damaged.

        A champion that is to be ignored also gives None if it cannot take tonight's data.
        """
        if ancestor is None:
            return None
        try:
            if earlier := self.kind.earlier_rows(self.task, ancestor, found):
                # Damage must show now, while it can still be told from damage to tonight's rows.
                for _ in earlier.values.blocks():
                    pass
            return earlier
        except DamageError as damage:
            if ancestor.owns(damage):
                return None
            raise
        except InputError:
            if self.is_ignored and ancestor is self.champion:
                return None
            raise


@dataclass(frozen=True)
class _Variant:
    """A job that gives the rows of its `base` other marks."""

    base: RowsJob

    def __str__(self) -> str:
        return str(self.base)

    @property
    def rows(self) -> KeyedRows:
        """Where the base job's rows are stored with another split into train and dev. Each subclass names a place."""
        raise NotImplementedError

    def withdraw(self) -> None:
        """Make these rows and those of the base job count as not stored, so that both are made again."""
        self.rows.withdraw()
        self.base.withdraw()


@dataclass(frozen=True)
class RefitJob(_Variant):
    """Marks the dev rows for training too."""

    @property
    def rows(self) -> KeyedRows:
        """Where the rows for a refit, which trains on the dev rows too, are stored."""
        return self.base.rows.variant("refit")

    def store(self) -> None:
        """Store the base job's rows if need be, and then a variant in which the dev rows are trained on."""
        store_rows(self.base)
        store_for_refit(self.base.rows, self.rows)


@dataclass(frozen=True)
class WarmStartJob(_Variant):
    """Marks the rows for a warm start from the champion."""

    champion: Ancestor

    @property
    def rows(self) -> KeyedRows:
        """Where the rows for training that starts from the champion's weights are stored."""
        return self.base.rows.variant("warm")

    def store(self) -> None:
        """Store the base job's rows if need be, and then a variant for starting from the champion's weights.

        In that variant, the rows that the champion trained on are no longer held out.
        """
        store_rows(self.base)
        store_for_warm_start(self.base.rows, self.champion.rows, self.rows)


@dataclass(frozen=True)
class UpdateJob(_Variant):
    """Marks the rows for an incremental update of the champion."""

    champion: Ancestor
    seed: int

    @property
    def rows(self) -> KeyedRows:
        """Where the rows for an incremental update under this seed are stored."""
        return self.base.rows.variant(f"update-{self.seed}")

    def store(self) -> None:
        """Store the base job's rows if need be, and then the split for an incremental update of the champion.

        An update trains on the rows that the champion has not learnt, and on a sample of those that it has. If the
        champion was refitted, it has learnt its dev rows too.
        """
        store_rows(self.base)
        earlier = self.champion.rows
        assert earlier is not None
        learnt = earlier.lineage().learnt_keys(is_refit=self.champion.is_refit)
        store_for_update(self.base.rows, earlier, learnt, self.seed, self.rows)


def rows_for_training(kind: Kind) -> dict[str, RowsJob]:
    """Make the job that reads each task's rows, for a run that has no champion.

    With model.init_from, each job is given the matching task of that model, so that shared rows keep their split.
    """
    starts = starting_tasks(kind.config)
    return {task: ReadJob(kind, task, starts.get(task)) for task in kind.config.tasks}


def has_rows(job: RowsJob) -> bool:
    """Whether the job's rows are stored, with an undamaged index."""
    with suppress(DamageError):
        return bool(job.rows.index())
    return False


def store_rows(job: RowsJob, device: torch.device | None = None) -> None:
    """Run the job, unless its rows are stored already. `device` is unused, but workers pass one to every job."""
    if not has_rows(job):
        job.store()


@dataclass(frozen=True)
class PrepareJob:
    """Makes one task's prepared data from the rows of `source`."""

    kind: Kind
    task: str
    source: RowsJob

    def __str__(self) -> str:
        return self.task

    def data(self) -> TaskData:
        """Locate the task's prepared data, whether or not it exists yet.

        The location depends on `past`, a hash of which rows are train and which dev, if earlier models had a part in
        that split. So it may change once the rows are stored.
        """
        split = self.source.rows.index().past if has_rows(self.source) else None
        return self.kind.locate(self.task, split)


def prepare(job: PrepareJob, device: torch.device = _CPU) -> None:
    """Store the rows and then their prepared data, as far as either is missing. Damaged rows are made again."""
    try:
        _prepare(job, device)
    except DamageError as damage:
        if not job.source.rows.owns(damage):
            raise
        job.source.withdraw()
        _prepare(job, device)


def _prepare(job: PrepareJob, device: torch.device) -> None:
    """Prepare the data unless it is whole, and leave none half written after bad input or a failing store."""
    store_rows(job.source)
    data = job.data()
    with suppress(DamageError):
        if data.is_whole():
            return
    try:
        job.kind.prepare(job.task, job.source.rows, data, device)
    except (InputError, RequestError, OSError):
        if not data.exists():
            data.delete()
        raise


def review_night(night: Night, device: torch.device) -> Review:
    """Run the data checks on tonight's rows."""
    return night.kind.review(night, device)


@dataclass(frozen=True)
class CompareJob:
    """Scores the challenger and the champion for the gate."""

    night: Night
    review: Review
    challenger: Challenger

    def __str__(self) -> str:
        return f"{self.night}, for the gate"


def compare_models(job: CompareJob, device: torch.device) -> Comparison:
    """On a worker, score the challenger and the champion for the gate."""
    return job.night.kind.compare(job.night, job.review, job.challenger, device)


def keep_reference_rows(night: Night, device: torch.device) -> None:
    """Store the rows of each task that no run trains on, to compare later challengers with this one."""
    for task, rows in night.rows.items():
        night.kind.keep_reference_rows(task, rows)
