"""How old each row is, and what a task's window and half-life make of that."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardfit.configs.task import TaskConfig
from shardfit.core.errors import InputError
from shardfit.core.limits import FEWEST_COMPARED_ROWS
from shardfit.core.spans import Length, Unit
from shardfit.data.rows.disk_array import DiskArray, count_rows, count_true, mapped_rows
from shardfit.data.rows.values import rehashed, salt_of, uniform
from shardfit.data.values.rows import counted
from shardfit.learning.inputs.readings import SECONDS_PER_DAY
from shardfit.learning.metrics.tallies import Mass

# Ages are stored in half-lives. So rounded, they compress well, and no weight is off by more than 0.04%.
_STEPS_PER_HALF_LIFE = 1024
# A float64 holds the weight of a row this old.
_MOST_HALF_LIVES = 1000
# So few rows do not move the present if they lie far past all others, as a mistyped year does.
_MOST_STRAY_ROWS = 10
# Far is twice the longest pause among so many of the newest rows.
_RECENT_ROWS = 1000
_MINUTES = "The unit m is minutes, so write 6 months as 180d."
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class AgeError(InputError):
    """A window or a half-life does not suit the rows."""


@dataclass(frozen=True)
class Timeline:
    """When each row of the training files is from. `moments` has a number for each, larger for a newer row.

    They come from the `column`, or else from the order of arrival. A row with no time has minus infinity.
    """

    moments: DiskArray
    column: str | None = None
    # Whether they are days since 1970.
    are_dates: bool = False

    @classmethod
    def by_arrival(cls, nights: DiskArray, order: DiskArray) -> Self:
        """Order rows by the night on which each came, and within a night by their place in `order`."""
        count = len(order)
        return cls(mapped_rows(lambda night, place: night * float(count) + place, nights.head(count), order))

    def ages(self, length: Length, rows: int) -> DiskArray:
        """Compute each row's age as a multiple of `length`.

        For a length of time, the age is the time before `present`. For a number of rows, or a percentage of `rows`, it
        is the number of newer rows.
        """
        if length.unit is Unit.SECONDS:
            return mapped_rows(lambda seconds: seconds / length.amount, self._seconds_before_the_present())
        amount = length.amount * rows / 100 if length.unit is Unit.PERCENT else length.amount
        return mapped_rows(lambda newer: newer / amount, self._newer_rows())

    def half_lives(self, length: Length, rows: int) -> DiskArray:
        """Compute each row's age in half-lives. A row with no time is as old as the oldest.

        `length` is the half-life, and `rows` the count that a percentage refers to. The ages are capped, and rounded so
        that they compress well.
        """
        ages = self.ages(length, rows)
        oldest = max(block[np.isfinite(block)].max(initial=0) for block in ages.blocks())
        oldest = min(oldest, _MOST_HALF_LIVES)

        def rounded(block: NDArray[np.float64]) -> NDArray[np.float32]:
            steps = np.round(block.clip(max=oldest) * _STEPS_PER_HALF_LIFE)
            return np.asarray(steps / _STEPS_PER_HALF_LIFE, np.float32)

        return mapped_rows(rounded, ages)

    @property
    def newest(self) -> float:
        return float(max(block.max() for block in self.moments.blocks()))

    @cached_property
    def present(self) -> float:
        """The moment from which ages are measured: the newest, ignoring a few outliers such as a mistyped year.

        Outliers are the last few rows after a gap of more than twice the longest among the other recent rows.
        """
        tails = [np.sort(block[np.isfinite(block)])[-_RECENT_ROWS:] for block in self.moments.blocks()]
        recent = np.sort(np.concatenate(tails))[-_RECENT_ROWS:]
        pauses = np.diff(recent)
        longest = pauses[:-_MOST_STRAY_ROWS].max(initial=0)
        far = np.flatnonzero(pauses > 2 * longest)
        return float(recent[far[0]]) if longest and len(far) else self.newest

    def shortest_step(self) -> float:
        """Find the shortest time between two distinct dates, in seconds. Only dates of the same block are compared."""
        distinct = (np.unique(block[np.isfinite(block)]) for block in self._seconds_before_the_present().blocks())
        return float(min(np.diff(each).min(initial=np.inf) for each in distinct))

    def _seconds_before_the_present(self) -> DiskArray:
        """Compute each row's age in whole seconds. A row dated after `present` has the age 0."""
        present = self.present
        return mapped_rows(lambda days: np.round((present - days).clip(min=0) * SECONDS_PER_DAY), self.moments)

    def _newer_rows(self) -> DiskArray:
        """Count the rows that are newer than each. Rows of one time have one age."""
        counts = DiskArray(len(self.moments), np.int64)
        for block in self.moments.blocks():
            ordered = np.sort(block)
            for span in counts.spans():
                counts[span] = counts[span] + len(ordered) - ordered.searchsorted(self.moments[span], "right")
        return counts


@dataclass(frozen=True)
class Ageing:
    """Which rows of the training files are forgotten, and each one's age in half-lives if the rest are weighted."""

    is_forgotten: DiskArray
    half_lives: DiskArray | None = None
    notices: tuple[str, ...] = ()


def weights_of(half_lives: DiskArray) -> DiskArray:
    """Turn ages in half-lives into weights."""
    return mapped_rows(lambda ages: np.exp2(-ages.astype(np.float64)), half_lives)


def apply_ages(task: TaskConfig, key: str, timeline: Timeline, draws: DiskArray, *, are_files: bool) -> Ageing:
    """Apply the task's window and half-life: find the rows that are too old to use, and the ages of the rest.

    Rows beyond the window are forgotten, and a row's weight halves with each half-life. Where the loss takes no
    weights, a row's weight is its chance to be kept, its hash in `draws` decides, and no ages are returned. A length
    that leaves too few rows is refused, but a few are enough if each is a whole file (`are_files`) and none is
    weighted.
    """
    count = len(timeline.moments)
    is_forgotten = DiskArray(count, bool)
    notices = _notices_on_stray_rows(task, key, timeline)
    if task.window:
        is_forgotten = _beyond_the_window(task, key, timeline)
        if not are_files:
            _require_rows(f"{key}.window", task.window, count, count_rows(np.invert, is_forgotten))
        if forgotten := count_true(is_forgotten):
            notices.append(f"{key}.window is {task.window}, which leaves out the oldest {counted(forgotten)}.")
    given = task.fixed_half_life
    if not given:
        return Ageing(is_forgotten, None, tuple(notices))
    length = _parse_length(f"{key}.half_life", given, key, timeline)
    if length.unit is Unit.SECONDS and length.amount < timeline.shortest_step() < np.inf:
        raise AgeError(
            f"{key}.half_life is {given!r}, which is less than the time between any two values of "
            f"{timeline.column!r}. Give a longer one. {_MINUTES}"
        )
    kept = count_rows(np.invert, is_forgotten)
    half_lives = timeline.half_lives(length, kept)
    if task.can_weigh_rows:
        _require_rows(f"{key}.half_life", given, kept, _effective_rows(half_lives, is_forgotten))
        return Ageing(is_forgotten, half_lives, tuple(notices))
    # A row's random number stays the same from night to night, so one that is left out never comes back.
    randoms = mapped_rows(lambda hashes: uniform(rehashed(hashes ^ salt_of("half-life"))), draws)
    is_forgotten = mapped_rows(
        lambda gone, random, weight: gone | (random >= weight), is_forgotten, randoms, weights_of(half_lives)
    )
    drawn = count_rows(np.invert, is_forgotten)
    if not are_files:
        _require_rows(f"{key}.half_life", given, kept, drawn)
    notices.append(
        f"{key}.half_life is {given}, and this task's loss takes no weights. So a row's weight is its chance to be "
        f"used, which leaves {drawn:,} of {counted(kept)}."
    )
    return Ageing(is_forgotten, None, tuple(notices))


def _effective_rows(half_lives: DiskArray, is_forgotten: DiskArray) -> int:
    """Count how many rows of equal weight would say as much as the weighted rows within the window."""
    weights = mapped_rows(lambda weight, gone: np.where(gone, 0.0, weight), weights_of(half_lives), is_forgotten)
    return round(sum(map(Mass.of, weights.blocks()), Mass(0.0, 0.0)).effective_rows)


def _require_rows(setting: str, given: object, before: int, after: int) -> None:
    """Refuse a window or a half-life that leaves too few rows, unless there were too few already.

    `before` and `after` count the rows without and with it. A value that ends in m gets a hint that m means minutes.
    """
    if after < FEWEST_COMPARED_ROWS <= before:
        hint = f" {_MINUTES}" if str(given).endswith("m") else ""
        raise AgeError(
            f"{setting} is {given!r}, so the {counted(before)} count for only {after}, and a model needs "
            f"{FEWEST_COMPARED_ROWS} at the very least. Give a longer one.{hint}"
        )


def _notices_on_stray_rows(task: TaskConfig, key: str, timeline: Timeline) -> list[str]:
    """List a notice if a few dates lie far past all others, and so do not count as the present."""
    lengths = [Length.of(each) for each in (task.window, task.fixed_half_life) if each]
    if not (timeline.are_dates and any(each.unit is Unit.SECONDS for each in lengths)):
        return []
    present = timeline.present
    strays = count_rows(lambda moments: moments > present, timeline.moments)
    if not strays:
        return []
    return [
        f"{key}: ages count from {_day(present)}, though {timeline.column!r} goes up to {_day(timeline.newest)} in "
        f"{counted(strays)}. Check that date."
    ]


def _day(moment: float) -> str:
    """Write a number of days since 1970 as a date."""
    return f"{_EPOCH + timedelta(days=moment):%Y-%m-%d}"


def _beyond_the_window(task: TaskConfig, key: str, timeline: Timeline) -> DiskArray:
    """Flag the rows that are older than the window, and refuse a window that leaves only the newest time."""
    count = len(timeline.moments)
    length = _parse_length(f"{key}.window", task.window, key, timeline)
    is_forgotten = mapped_rows(lambda ages: ages >= 1, timeline.ages(length, count))
    newest = timeline.present if length.unit is Unit.SECONDS else timeline.newest
    has_older_rows = count_rows(lambda gone, moments: ~gone & (moments < newest), is_forgotten, timeline.moments)
    if count_true(is_forgotten) and not has_older_rows:
        left = f"the newest {counted(count_rows(np.invert, is_forgotten))}"
        if timeline.are_dates:
            left += f", whose {timeline.column!r} is {_day(newest)}"
        hint = f" {_MINUTES}" if length.unit is Unit.SECONDS else ""
        raise AgeError(f"{key}.window is {task.window!r}, which leaves only {left}. Give a longer one.{hint}")
    return is_forgotten


def _parse_length(setting: str, given: object, key: str, timeline: Timeline) -> Length:
    """Parse a window or a half-life, and refuse a duration if the rows have no dates."""
    length = Length.of(given)
    if length.unit is Unit.SECONDS and not timeline.are_dates:
        fault = f"{timeline.column!r} holds no dates" if timeline.column else "the rows follow no column of dates"
        raise AgeError(
            f"{setting} is {given!r}, but {fault}. Name a column of dates in {key}.time, or give a number of rows."
        )
    return length
