"""Whether some rows are broken, judged column by column against the profile of a model's training data.

Distances between distributions, as drift monitors use, cannot tell a new season from a new unit. So each check looks
for one way in which exports break, and asks for more evidence where the training rows showed a season or a trend.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.configs.retraining import RetrainConfig
from shardfit.core.errors import listed
from shardfit.data.columns.id_names import names_an_id
from shardfit.learning.inputs.spelling import canonical
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.text_columns import text_names
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.profiles.profiles import (
    LENGTH,
    TARGET,
    WORDS,
    Distribution,
    Profile,
    described_columns,
    text_aspects,
)
from shardfit.learning.targets.label_sets import LabelSetTarget
from shardfit.learning.targets.row_weights import WEIGHT
from shardfit.promotion.column_changes import Column, Fault, is_beyond, is_clear_rise
from shardfit.promotion.limits import (
    BLOCKWISE,
    COMMON_WORDS,
    COUNTER_POWER,
    FEWEST_ROWS,
    KEPT_VARIETY,
    LEAST_DATE_ROOM,
    LONG_RUN,
    MANY_ROWS,
    MOST,
    MOST_PAIRED_COLUMNS,
    NOTABLE_SHARE,
    NOTABLE_SHIFT,
    SWAPPED_NEARNESS,
    VARIED_SHARE,
)

_PLACEHOLDERS = {"unknown", "null", "none", "nan", "na", "n/a", "#n/a", "undefined", "missing", "?", "-", "\\n"}
_LABEL_SEPARATORS = re.compile(r"\s*[,;|]\s*")


@dataclass(frozen=True)
class DataChecks:
    """The checks for one task of a model. They need no labels, so a batch to predict takes them too."""

    schema: TaskSchema
    profile: Profile
    limits: RetrainConfig

    def columns(self, rows: pa.Table, rewritten: Collection[str] = ()) -> dict[str, Column]:
        """Pair each column that is to be checked with its profile from training, by name.

        `rows` are converted as the model reads them. In the `rewritten` columns they are the training rows themselves,
        with new values.
        """
        features = self.schema.features
        settings = self.schema.settings
        dates = features.readings.dates if isinstance(features, Features) else ()
        # A date is read as several numbers, of which only the first, its day, is checked.
        days = {each.parts[0]: each.name for each in dates}
        other_parts = {part for each in dates for part in each.parts[1:]}
        # For a converted column, the user's column that it comes from. A text gives two: its length and its words.
        sources = {TARGET: settings.target or "labels", WEIGHT: settings.row_weight or "", **days}
        texts = {name: text_aspects(name) for name in text_names(features)}
        if not isinstance(features, Features):
            texts = {settings.text or "tokens": {LENGTH: LENGTH, WORDS: WORDS}}
        sources |= {name: source for source, each in texts.items() for name in each}
        aspects = {name: aspect for each in texts.values() for name, aspect in each.items()}
        found = {}
        before = self.profile.columns
        for name, values in described_columns(rows, is_text=not isinstance(features, Features)).items():
            source = sources.get(name, name)
            if name not in before or name in other_parts or source in self.limits.unchecked:
                continue
            aspect = aspects.get(name)
            title = f"the target {source!r}" if name == TARGET else f"the column {source!r}"
            if aspect == LENGTH:
                title = f"the length of {title}"
            is_rewritten = name in rewritten or (aspect == LENGTH and source in rewritten)
            found[name] = Column(
                name, title, before[name], values, is_date=name in days, is_rewritten=is_rewritten, aspect=aspect
            )
        return found

    def faults(self, columns: Mapping[str, Column]) -> Iterator[Fault]:
        """Yield at most one fault for a column. The scale of a target is left to the checks that have predictions."""
        swapped = set[str]()
        for first, second in self._swaps(columns):
            swapped |= {first.name, second.name}
            yield swap_fault(first, second)
        for column in columns.values():
            if column.name not in swapped and (fault := self._fault_of(column, columns.get(TARGET))):
                yield fault

    def _fault_of(self, column: Column, target: Column | None) -> Fault | None:
        """Give the first fault that the checks for this kind of column find.

        The words of a text, the row weights and a column that is named like an id each get only one check. Any other
        column goes through the list in order.
        """
        if column.aspect == WORDS:
            if target and _unseen_share(target) > MOST:
                # A new label brings its own words.
                return None
            return self._other_words(column)
        if column.name == WEIGHT:
            # Weights that favour recent rows are high and alike in all new ones.
            return self._wild_values(column)
        if names_an_id(column.name):
            return self._emptied(column)
        checks = (
            self._emptied,
            _misdated,
            self._rescaled,
            self._wild_values,
            _gone_constant,
            self._joined_labels,
            self._recoded,
        )
        for check in checks:
            if fault := check(column):
                return fault
        return None

    def _emptied(self, column: Column) -> Fault | None:
        """Find a clear rise in missing values, counting new placeholders such as NULL."""
        before = column.before.missing
        now = column.now.missing
        stand_ins = {level for level in column.now.shares if level.casefold() in _PLACEHOLDERS}
        stand_ins -= column.now.shares.keys() if column.name == TARGET else column.before.shares.keys()
        now += sum(column.now.shares[level] for level in stand_ins)
        # Where gaps come in runs, the rows count as fewer independent ones.
        rows = len(column.values) * (1 - column.order.gaps) ** 2
        if now - before > self.limits.max_missing_rise and is_clear_rise(before, now, rows):
            empty = f"empty or {listed(sorted(stand_ins))}" if stand_ins else "empty"
            subject = replace(column, title=column.title.removeprefix("the length of "))
            return subject.fault(f"was {empty} in {before:.0%} of the rows, and now is in {now:.0%}")
        return None

    def _rescaled(self, column: Column) -> Fault | None:
        """Find a change of unit: a common factor, or an offset that takes most values out of their range.

        A column with a season or a trend, or a text's length, is allowed a larger factor. Its distribution must also
        have shifted by more than chance. The target, row counters, dates and the like, and columns that were constant
        in training are not checked.
        """
        values = column.numbers
        limits = self.limits
        if len(values) < FEWEST_ROWS or column.name == TARGET or column.order.counts_rows or _is_calendar(column):
            return None
        low, high = column.extremes
        margin = (high - low) / 2
        share_outside = np.mean((values < low - margin) | (values > high + margin))
        # No season takes most values that far, but an offset does, as from Celsius to Fahrenheit.
        has_left = share_outside > MOST and is_beyond(
            column.now.median / (column.before.median or 1e-300), limits.max_scale_change
        )
        limit = limits.max_seasonal_change if column.trends or column.aspect == LENGTH else limits.max_scale_change
        has_moved = is_beyond(column.factor, limit) or (has_left and len(np.unique(values)) >= FEWEST_ROWS / 2)
        if has_moved and high > low and column.shift > 0:
            return column.fault(f"has changed its scale: {column.medians}")
        return None

    def _wild_values(self, column: Column) -> Fault | None:
        """Find a notable share of values that are many times the largest of training.

        A column that counts the rows grows by nature, so it is allowed far more. One that was constant is not checked.
        """
        if not len(column.numbers):
            return None
        extremes = column.extremes
        if extremes[0] == extremes[1]:
            return None
        room = self.limits.max_seasonal_change ** (COUNTER_POWER if column.order.counts_rows else 1)
        wild = column.numbers[np.abs(column.numbers) > room * max(map(abs, extremes))]
        if len(wild) >= NOTABLE_SHARE * len(column.numbers):
            return column.fault(
                f"lay between {extremes[0]:,.4g} and {extremes[1]:,.4g}, and now has values such as "
                f"{np.median(wild):,.6g} in {len(wild) / len(column.values):.0%} of the rows"
            )
        return None

    def _joined_labels(self, column: Column) -> Fault | None:
        """Find labels that are joined by a new separator, with which each set of them would become a new label."""
        target = self.schema.target
        if column.name != TARGET or not isinstance(target, LabelSetTarget):
            return None
        known = set(target.keys.to_pylist())
        joined = {
            level: share
            for level, share in column.now.shares.items()
            if level not in known and known.issuperset(canonical(pa.array(_LABEL_SEPARATORS.split(level))).to_pylist())
        }
        if sum(joined.values()) > NOTABLE_SHARE:
            return column.fault(f"has another separator between its labels, as in {listed(list(joined)[:3])}")
        return None

    def _recoded(self, column: Column) -> Fault | None:
        """Find categories that were renamed. One new value is no fault: it may be a new shop, with its own file.

        It takes several unseen values that fill a large share of the rows, in a column whose training values are nearly
        all known. A column that keeps one value for many rows on end, as a month does, is not checked.
        """
        unseen = [level for level in column.now.shares if level not in column.before.shares]
        # The profile lists only the commonest categories, so an unlisted one is new only if those cover the column.
        is_closed = (
            sum(column.before.shares.values()) + column.before.missing > 1 - NOTABLE_SHARE
            and len(column.before.shares) > 1
        )
        is_odd = is_closed and len(unseen) > 1 and len(column.values) >= FEWEST_ROWS
        if is_odd and column.order.repeats < BLOCKWISE and _unseen_share(column) > self.limits.max_unseen_share:
            return column.fault(
                f"had values such as {listed(list(column.before.shares)[:3])}, and now has others in "
                f"{_unseen_share(column):.0%} of the rows, such as {listed(unseen[:3])}"
            )
        return None

    def _other_words(self, column: Column) -> Fault | None:
        """Find texts that have lost the commonest words of training, as in another language or encoding."""
        usual = [word for word in column.before.shares if word]
        before = sum(column.before.shares[word] for word in usual)
        words = canonical(column.values.combine_chunks())
        words = words.filter(pc.not_equal(words, ""))
        now = pc.mean(pc.is_in(words, pa.array(usual, pa.string()))).as_py()
        if before > COMMON_WORDS and len(words) >= 3 * FEWEST_ROWS and 1 - now / before > self.limits.max_unseen_share:
            return column.fault(
                f"has other words: those such as {listed(usual[:3])} made up {before:.0%} of it, and now make up "
                f"{now:.0%}. Its commonest are {listed(list(column.now.shares)[:3])}"
            )
        return None

    def _swaps(self, columns: Mapping[str, Column]) -> Iterator[tuple[Column, Column]]:
        """Yield pairs of columns that seem to have traded places: each is far from its past, and near the other's."""
        moved = [each for each in most_shifted(columns) if each.shift > NOTABLE_SHIFT]
        for first, second in combinations(moved, 2):
            pairs = ((first, second), (second, first))
            # Two columns that each hold for a day or a month can look swapped by chance.
            is_varied = len(first.values) >= MANY_ROWS and not (_is_calendar(first) or _is_calendar(second))
            is_plain = is_varied or not (first.trends and second.trends)
            if is_plain and all(
                own.now.shift_from(other.before) - own.noise < own.shift * SWAPPED_NEARNESS for own, other in pairs
            ):
                yield first, second


def most_shifted(columns: Mapping[str, Column]) -> list[Column]:
    """List the few columns whose distributions have moved furthest from training.

    Those whose values changed in the training rows themselves come first. Dates, row weights and columns with too few
    values are left out.
    """
    others = (each for each in columns.values() if each.name != WEIGHT)
    plain = (each for each in others if not each.is_date and len(each.values) >= FEWEST_ROWS)
    return sorted(plain, key=lambda each: (not each.is_rewritten, -each.shift))[:MOST_PAIRED_COLUMNS]


def swap_fault(first: Column, second: Column) -> Fault:
    """Make the fault of two columns that have traded places, with their typical values then and now."""

    def typical(distribution: Distribution) -> str:
        """Write a column's median, or else its commonest category."""
        return f"{distribution.median:,.4g}" if distribution.quantiles else listed(list(distribution.shares)[:1])

    then = f"{typical(first.before)} and {typical(second.before)}"
    now = f"{typical(first.now)} and {typical(second.now)}"
    return first.fault(f"has traded places with {second.title}: typical values were {then}, and are now {now}")


def _misdated(column: Column) -> Fault | None:
    """Find dates far outside those of training. Unparsed ones often become 1970, and a wrong year is in the future."""
    if not (column.is_date and len(column.numbers)):
        return None
    low, high = column.extremes
    room = max(high - low, LEAST_DATE_ROOM)
    if np.mean((column.numbers < low - 2 * room) | (column.numbers > high + room)) > MOST:
        first, last, now = (np.datetime64(int(day), "D") for day in (low, high, column.now.median))
        return column.fault(f"lay between {first} and {last}, and now has dates such as {now}")
    return None


def _gone_constant(column: Column) -> Fault | None:
    """Find a column in which one value has taken over, further than chance or its past explains.

    A value has taken over if nearly all other values are gone, or if it fills most rows of a numeric column that was
    varied. A category that training lacked is no fault here. Nor is a column that was constant before, for good or for
    long runs, or a date, unless old rows were rewritten with it.
    """
    before = column.before
    filled = round(len(column.values) * (1 - column.now.missing))
    if filled < FEWEST_ROWS or not (before.quantiles or before.shares):
        return None
    if before.quantiles:
        value, share_now, share_before = column.commonest_number
        largest_share_before = np.unique(before.quantiles, return_counts=True)[1].max() / len(before.quantiles)
        shown = str(np.datetime64(int(value), "D")) if column.is_date else f"{value:,.6g}"
    else:
        level = next(iter(column.now.shares))
        if level not in before.shares:
            return None
        share_now = column.now.shares[level] / (1 - column.now.missing)
        share_before = before.shares[level] / (1 - before.missing)
        largest_share_before = 1.0
        shown = listed([level])
    # On a foggy day, most hours have one humidity.
    has_taken_half = (
        largest_share_before < VARIED_SHARE and share_now > MOST and (filled >= MANY_ROWS or not column.trends)
    )
    has_taken_over = 1 - share_now < (1 - share_before) * KEPT_VARIETY or has_taken_half
    # Quantiles give a share only to within their spacing.
    spacing = 1 / len(before.quantiles) if before.quantiles else 0
    is_clear = is_clear_rise(share_before + spacing, share_now, filled * (1 - column.order.repeats) ** 2)
    # A flag for a season may have been off for months before, and an export's date is the same in all of its rows.
    has_been_so = (before.quantiles and largest_share_before == 1) or (
        share_before > MOST and column.order.longest_run > filled * LONG_RUN
    )
    may_be_constant = has_been_so or (column.is_date and not column.is_rewritten)
    if has_taken_over and not may_be_constant and is_clear:
        return column.fault(
            f"has gone constant: {shown} was in {share_before:.0%} of the rows, and now is in {share_now:.0%}"
        )
    return None


def _is_calendar(column: Column) -> bool:
    """Whether a column has dates, or whole numbers that stay the same for many rows. Those have no scale."""
    return column.is_date or (column.order.repeats > BLOCKWISE and not (column.numbers % 1).any())


def _unseen_share(column: Column) -> float:
    """Give the share of rows whose category training did not have."""
    seen = sum(share for level, share in column.now.shares.items() if level in column.before.shares)
    return 1 - column.now.missing - seen if column.before.shares else 0.0
