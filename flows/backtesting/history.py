"""A history as a series of nights, each with the files that it trains on and the rows that came next."""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta
from typing import Protocol

import numpy as np

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.data.values.rows import counted
from shardfit.flows.backtesting.arrivals import ArrivalOrder
from shardfit.flows.backtesting.cut_files import write_cut_files
from shardfit.flows.backtesting.options import BacktestOptions, Span
from shardfit.flows.backtesting.timed_rows import TimedRows, Times
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.learning.inputs.readings import SECONDS_PER_DAY
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.store import Store

Files = dict[str, tuple[str, ...]]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class History(Protocol):
    """The data of each night of a backtest.

    A step is a file or a period. `steps` are those after which there are labelled rows, and rows to come.
    """

    steps: list[int]

    def title(self, step: int) -> str:
        """Say how far the data has come after a step."""

    def training_files(self, step: int, folder: Store) -> Files:
        """Give each task's files on that night. Those that must be cut are written in the folder."""

    def next_files(self, step: int, folder: Store) -> Files:
        """Give the rows of the next step, for the tasks that have any."""


def history_of(
    config: Config, arrivals: Mapping[str, ArrivalOrder], options: BacktestOptions, queried: Collection[str]
) -> History:
    """Cut the training data into a backtest's nights: one for each period of --every, or else for each file.

    A label delay between files is a length of time if it has a unit, and else a number of files. The `queried` tasks
    have their rows from a database, so their order says nothing of time.
    """
    delay = options.label_delay

    def timed_rows(span: Span) -> dict[str, TimedRows]:
        """Read each task's rows with their times. `span` is the option that needs those, for error messages."""
        return {name: _read_timed_rows(config, name, arrivals[name], span, name in queried) for name in config.tasks}

    if options.every:
        return _ByTime(timed_rows(options.every), options.every, delay)
    _require_equal_steps(arrivals)
    if delay and delay.has_unit:
        return _ByFileWithLateLabels(arrivals, timed_rows(delay), delay)
    return _ByFile(arrivals, delay)


class _ByFile:
    """A night for each file. A task with one file has it on every night, and is not scored."""

    def __init__(self, arrivals: Mapping[str, ArrivalOrder], delay: Span | None) -> None:
        """List in `steps` the files after which to retrain: not the last, nor those whose labels are `delay` late."""
        if delay and not delay.amount.is_integer():
            raise InputError(f"{delay}. Give a whole number of files, or a length of time such as 30d.")
        self._arrivals = arrivals
        self._growing = {name: each for name, each in arrivals.items() if len(each.steps) > 1}
        # All growing tasks have as many steps, so the first one names them.
        self._first_growing = next(iter(self._growing.values()))
        self._late_files = int(delay.amount) if delay else 0
        self.steps = list(range(self._late_files, len(self._first_growing.steps) - 1))

    def title(self, step: int) -> str:
        """Name a step by the file that arrived in it."""
        return self._first_growing.title(step)

    def training_files(self, step: int, folder: Store) -> Files:
        """Give each task's files up to this step, less the newest ones whose labels are still to come."""
        return {name: each.locations(0, step + 1 - self._late_files) for name, each in self._arrivals.items()}

    def next_files(self, step: int, folder: Store) -> Files:
        """Give the files that arrive after this step, for the tasks that have several."""
        return {name: each.locations(step + 1, step + 2) for name, each in self._growing.items()}


class _ByFileWithLateLabels(_ByFile):
    """A night for each file, without the rows that lie within the delay of the newest one so far."""

    def __init__(self, arrivals: Mapping[str, ArrivalOrder], rows: Mapping[str, TimedRows], delay: Span) -> None:
        """Plan a night for each file, where a row's label comes `delay` after the row's time.

        Early steps are dropped while any task with several files has no row old enough to have its label.
        """
        super().__init__(arrivals, None)
        self._rows = rows
        self._delay = delay.amount
        for name, each in rows.items():
            each.require_unit_of(delay, name)
        self.steps = [step for step in self.steps if all(self._has_labels(name, step) for name in self._growing)]

    def training_files(self, step: int, folder: Store) -> Files:
        """Give each task's files up to this step, as copies in `folder` without the rows that have no label yet."""
        files = super().training_files(step, folder)
        for name, arrivals in self._growing.items():
            last_labelled = self._times(name, step).max() - self._delay
            # The end is exclusive, and a row at that very time has its label.
            end = np.nextafter(last_labelled, np.inf)
            place = _cut_folder(folder, "train", name)
            files[name] = tuple(write_cut_files(self._rows[name], arrivals.positions(0, step + 1), -np.inf, end, place))
        return files

    def _times(self, task: str, step: int) -> Times:
        """Return the times of all rows that have arrived by this step."""
        return np.concatenate([self._rows[task].times[each] for each in self._arrivals[task].positions(0, step + 1)])

    def _has_labels(self, task: str, step: int) -> bool:
        """Tell whether any row is old enough at this step to have its label."""
        times = self._times(task, step)
        known = times[np.isfinite(times)]
        return bool(len(known) and known.min() <= known.max() - self._delay)


class _ByTime:
    """A night at the end of each period that has rows. Periods of dates start at the first row's midnight."""

    def __init__(self, rows: Mapping[str, TimedRows], every: Span, delay: Span | None) -> None:
        """Cut the rows' times into periods of length `every`, and list in `steps` those that end with a retrain.

        A row's label comes `delay` after its time, and each task needs a labelled row. The last period has no retrain,
        since no rows follow to score it on.
        """
        for name, each in rows.items():
            for span in filter(None, [every, delay]):
                each.require_unit_of(span, name)
        self._rows = rows
        self._are_dates = every.has_unit
        self._delay = delay.amount if delay else 0.0
        times = np.unique(np.concatenate([each.known_times for each in rows.values()]))
        origin = times[0]
        if self._are_dates:
            origin = origin // SECONDS_PER_DAY * SECONDS_PER_DAY
        periods = np.unique((times - origin) // every.amount)
        self._ends: list[float] = (origin + (periods + 1) * every.amount).tolist()
        # Before this, some task has no row.
        start = max(each.known_times.min() for each in rows.values())
        self.steps = [step for step, end in enumerate(self._ends[:-1]) if start < end - self._delay]

    def title(self, step: int) -> str:
        """Write the time at which this step's period ends, as a date or a plain number."""
        if not self._are_dates:
            return f"{self._ends[step]:.15g}"
        end = _EPOCH + timedelta(seconds=self._ends[step])
        return f"{end:%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")

    def training_files(self, step: int, folder: Store) -> Files:
        """Write each task's rows that have a label by the end of this step's period, and give their files."""
        end = self._ends[step] - self._delay
        return {name: tuple(self._write(name, -np.inf, end, _cut_folder(folder, "train", name))) for name in self._rows}

    def next_files(self, step: int, folder: Store) -> Files:
        """Write the rows of the period after this step, and give their folder for each task that has any."""
        files: Files = {}
        for name in self._rows:
            place = _cut_folder(folder, "next", name)
            if self._write(name, self._ends[step], self._ends[step + 1], place):
                files[name] = (place.url,)
        return files

    def _write(self, task: str, start: float, end: float, folder: Store) -> list[str]:
        """Write a task's rows from `start` and before `end` into the folder, and return the files' locations."""
        rows = self._rows[task]
        return write_cut_files(rows, range(len(rows.files)), start, end, folder)


def _cut_folder(folder: Store, use: str, task: str) -> Store:
    """Give the folder for the partial copies of a task's files that a night trains on, or is scored on.

    `use` is train or next. The task's name is hashed, since it may hold any character.
    """
    return folder / use / digest(task)


def _read_timed_rows(config: Config, name: str, arrivals: ArrivalOrder, span: Span, is_queried: bool) -> TimedRows:
    """Read a task's rows with their times, and tell the user of a detected time column and of rows with no time."""
    task = config.tasks[name]
    rows = TimedRows.read(name, task, arrivals, span, has_order=not is_queried)
    if task.time_column is None:
        announce(Notice(f"{name}: the nights follow the column {rows.column!r}."))
    if rows.untimed:
        untimed = counted(rows.untimed)
        announce(Notice(f"{name}: every night has the {untimed} with no {rows.column!r}, and none is scored on them."))
    return rows


def _require_equal_steps(arrivals: Mapping[str, ArrivalOrder]) -> None:
    """Refuse a night for each file unless some task has several files, and all such tasks have as many."""
    counts = {name: len(each.steps) for name, each in arrivals.items() if len(each.steps) > 1}
    if not counts:
        raise InputError(
            f"tasks.{min(arrivals)}.train is one file or query, so there is no night for each file. Add --every, as "
            "in --every 14d, or give a file for each night."
        )
    if len(set(counts.values())) > 1:
        found = ", ".join(f"tasks.{name}.train has {count:,}" for name, count in counts.items())
        raise InputError(
            f"The tasks differ in their number of files: {found}. Give each a file for every night or just one file, "
            "or add --every."
        )
