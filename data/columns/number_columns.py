"""The columns of a block that a model takes as numbers, or a message that names the rows which hold none."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.configs.reading import DateOrder, ReadConfig
from shardfit.core.errors import InputError
from shardfit.data.columns.memo import Memo
from shardfit.data.columns.row_notations import alike_rows
from shardfit.data.values.cells import Cells, Matrix, Texts, marks_for, read_cells, typed_numbers
from shardfit.data.values.dates import (
    COMPACT_DAYS,
    SET_YEAR_ORDER,
    DateTexts,
    counted_from_1970,
    end_with_years,
    numbered_days,
    on_clock_of,
)
from shardfit.data.values.durations import SHORT_CLOCK, parse_durations
from shardfit.data.values.number_forms import TRUTHS, Flags, Floats, cast_to_floats, matches
from shardfit.data.values.rows import Rows
from shardfit.learning.inputs.readings import MARKS, NO_ZONE, SECONDS_PER_DAY, DateColumn

# Its square, summed over any number of rows, is still finite.
_LARGEST_NUMBER = 1e100
_LARGEST_WEIGHT = 1e30
_MOST_NAMED = 5
_FEW_COLUMNS = 12
_NEAR_DAYS = 5 * 365
# Between reading 59:30 as minutes and as hours lies a factor of 60. This is halfway.
_HALFWAY_TO_HOURS = 60**0.5
_OTHER_WAYS = "add it to read.missing, or list the column under the task's categorical or ignore"


class NumberColumns:
    """A reader of a block's numbers. Its notation knows the model's readings, and `limits` are where that clips."""

    def __init__(self, rows: Rows, read: ReadConfig, limits: Mapping[str, tuple[float, float]], memo: Memo) -> None:
        self._rows = rows
        self._read = read
        # How the model learnt to read its columns, such as which are dates or durations.
        self._readings = rows.notation.knows
        self._limits = limits
        self._memo = memo
        self.infinite = Counter[str]()

    def matrix(self, names: Sequence[str]) -> Matrix:
        """Read these columns as a matrix of floats, with NaN for a value that is missing or infinite.

        Columns that are stored as numbers are copied in bulk. Dates, durations, percentages, booleans and text are read
        one by one. If the rows `stand_alone`, each one's decimal mark and date order is judged without the others.
        """
        if self._rows.stand_alone:
            return self._matrix_by_row(names)
        times = self._times(names)
        checked = times.keys() | {form.name for form in self._readings.forms if form.unit == "%"}
        plain = [position for position, name in enumerate(names) if name not in checked]
        matrix = np.empty((len(self._rows), len(names)))
        done = set[int]()
        for positions, values in self._stored_numbers(names, plain):
            if len(positions) == len(names):
                return values
            matrix[:, positions] = values
            done.update(positions)
        booleans = set(self._readings.booleans)
        for position, name in enumerate(names):
            if position in done:
                continue
            if name in times:
                matrix[:, position] = times[name]
            elif name in booleans:
                matrix[:, position] = self._truths(name)
            else:
                matrix[:, position] = self._number(name)
        return matrix

    def _times(self, names: Sequence[str]) -> dict[str, Floats]:
        """Read the parts of every date, and the durations among these columns."""
        times: dict[str, Floats] = {}
        for column in self._readings.dates:
            times |= column.split(self._date_seconds(column))
        return times | {name: self._duration(name) for name in self._readings.durations if name in names}

    def _stored_numbers(self, names: Sequence[str], positions: list[int]) -> Iterator[tuple[list[int], Matrix]]:
        """Yield the columns at `positions` that the file stores as numbers: (positions, matrix) for each type.

        That is quicker than a column at a time only for many columns, so with few it yields nothing.
        """
        if len(positions) <= _FEW_COLUMNS:
            return
        for found, values in typed_numbers(self._rows, [names[position] for position in positions], self._read):
            # A value that is too large is left to the slower way, which counts it.
            if not ((values > _LARGEST_NUMBER).any() or (values < -_LARGEST_NUMBER).any()):
                yield [positions[each] for each in found], values

    def _matrix_by_row(self, names: Sequence[str]) -> Matrix:
        """Read these columns when each row has a notation of its own. Rows with the same one are read together."""
        matrix = np.empty((len(self._rows), len(names)))
        for notation, where in alike_rows(self._rows, self._readings.sources(names), self._read):
            rows = replace(self._rows.where(where), notation=notation, stand_alone=False)
            alike = NumberColumns(rows, self._read, self._limits, self._memo)
            matrix[where] = alike.matrix(names)
            self.infinite += alike.infinite
        return matrix

    def target(self, name: str) -> Floats:
        """Read a target of numbers or durations, and refuse an infinite value."""
        if name in self._readings.durations:
            return self._duration(name)
        cells = read_cells(self._rows, name, self._read)
        advice = "or set the task's type to classification if the target is a class"
        self._require_numbers(name, cells, cells.is_word, advice)
        fix = "Correct the value, or add it to read.missing and set the task's drop_unlabelled to true"
        self._refuse(name, cells, np.abs(cells.numbers) > _LARGEST_NUMBER, "numbers", "infinite or too large", fix)
        return cells.numbers

    def weights(self, name: str) -> Floats:
        """Read the row weights, and refuse one that is missing, negative or infinite."""
        cells = read_cells(self._rows, name, self._read)
        needs = "row weights"
        self._require_numbers(name, cells, cells.is_word, "or name another column in the task's row_weight")
        if cells.is_gap.any():
            raise InputError(
                f"{self._rows.place(int(cells.is_gap.argmax()))}: the row weight {name!r} has no value. Fill it in, "
                "with 0 if the row is not to count."
            )
        self._refuse(name, cells, cells.numbers < 0, needs, "negative", "Give each row a weight of 0 or more")
        self._refuse(name, cells, cells.numbers > _LARGEST_WEIGHT, needs, "infinite or too large", "Correct the value")
        return cells.numbers

    def _number(self, name: str) -> Floats:
        """Read a column of numbers: by a quick cast where that is sure to be right, and else by parsing it.

        Text is cast only if a point is known to be the decimal mark, and the results lie within the model's limits.
        Percentages are always parsed, as is everything once read.missing is set.
        """
        if self._read.missing or self._readings.form_of(name).unit == "%":
            return self._parsed_numbers(name)
        column = self._rows.table[name]
        numbers: Floats | None = None
        low = -_LARGEST_NUMBER
        high = _LARGEST_NUMBER
        if column.type in (pa.int64(), pa.float64()):
            numbers = column.to_numpy().astype(np.float64, copy=False)
        elif column.type == pa.string():
            marks = marks_for(self._rows, name, self._read)
            if marks.decimal != "," and marks.settled.get(".") == ".":
                numbers = cast_to_floats(column)
            # Beyond the limits, a text may have been meant in the other notation.
            limits = self._limits.get(name, (low, high))
            low = max(low, limits[0])
            high = min(high, limits[1])
        if numbers is None or ((numbers < low) | (numbers > high)).any():
            return self._parsed_numbers(name)
        return numbers

    def _truths(self, name: str) -> Floats:
        """Read a column of true and false as 1 and 0."""

        def read() -> pa.Array:
            return pa.array(self._parsed_numbers(name, is_boolean=True))

        truths = self._memo.converted(name, self._rows.table[name], read, only=_is_truth_word)
        return np.asarray(truths.to_numpy(), np.float64)

    def _parsed_numbers(self, name: str, *, is_boolean: bool = False) -> Floats:
        """Parse a column of numbers in any notation, and refuse a value that is no number.

        An infinite or huge value becomes NaN, and is counted in `infinite`. With `is_boolean`, words such as yes and no
        are read as 1 and 0.
        """
        cells = read_cells(self._rows, name, self._read)
        numbers = cells.numbers
        unread = cells.is_word
        if is_boolean and unread.any():
            places = pc.index_in(pc.ascii_lower(cells.text), pa.array(list(TRUTHS)))
            numbers = np.where(unread, np.asarray(pa.array(map(float, TRUTHS.values())).take(places)), numbers)
            unread = unread & np.isnan(numbers)
            self._refuse(name, cells, unread, "true or false", "neither", f"Correct the value, {_OTHER_WAYS}")
        self._require_numbers(name, cells, unread, _OTHER_WAYS)
        huge = np.abs(numbers) > _LARGEST_NUMBER
        if huge.any():
            self.infinite[name] += int(huge.sum())
            return np.where(huge, np.nan, numbers)
        return numbers

    def _duration(self, name: str) -> Floats:
        """Read a column of durations or times of day, in seconds.

        Any other value that is not missing is refused. A value such as 59:30 is read as hours and minutes, but is
        refused if that makes it far longer than training's, since minutes and seconds may be meant.
        """
        cells = read_cells(self._rows, name, self._read)
        seconds = np.full(len(cells.numbers), np.nan)
        if cells.texts:
            seconds = parse_durations(cells.texts.distinct)[cells.texts.codes]
        # A sheet stores them as days. Round numbers could be in any unit, but not one such as 0.0069444.
        if self._rows.notation.is_sheet and (np.abs(cells.numbers - cells.numbers.round(4)) > 1e-9).any():
            seconds = np.where(np.isnan(seconds), (cells.numbers * SECONDS_PER_DAY).round(3), seconds)
        fix = f"Write it as 14:05:00, {_OTHER_WAYS}"
        self._refuse(name, cells, np.isnan(seconds) & ~cells.is_gap, "times or durations", "neither", fix)
        if cells.texts and name in self._limits:
            is_short = matches(cells.texts.distinct, SHORT_CLOCK)[cells.texts.codes]
            fault = "far longer than any in training if it is hours and minutes"
            fix = "Write all three parts, as in 0:59:30 or 59:30:00"
            is_too_long = seconds > self._longest_plausible_seconds(name)
            self._refuse(name, cells, is_short & is_too_long, "durations", fault, fix)
        return np.where(cells.is_gap, np.nan, seconds)

    def _longest_plausible_seconds(self, name: str) -> float:
        """Return the most seconds for which a value such as 59:30 may be read as hours and minutes.

        The other reading, minutes and seconds, is 60 times shorter. The bound lies halfway between the two on a log
        scale, starting from training's longest duration. It is at most a day, but never below where the model clips.
        """
        low, high = self._limits[name]
        longest = high - _training_width(low, high)
        return max(high, min(longest * _HALFWAY_TO_HOURS, SECONDS_PER_DAY))

    def _date_seconds(self, column: DateColumn) -> Floats:
        """Read a column of dates, as seconds since 1970 on the clock of its zone."""
        cells = read_cells(self._rows, column.name, self._read)
        seconds = self._seconds_of_numbers(column, cells.numbers)
        if cells.texts is not None:
            seconds = np.where(cells.is_word, self._seconds_of_texts(column, cells, cells.texts), seconds)
        unread = np.isnan(seconds) & ~cells.is_gap
        if unread.any():
            fault, fix = self._why_no_date(column, cells, int(unread.argmax()))
            self._refuse(column.name, cells, unread, "dates", fault, fix)
        return seconds

    def _seconds_of_numbers(self, column: DateColumn, numbers: Floats) -> Floats:
        """Convert the numbers in a column of dates to seconds since 1970, or NaN.

        A number may be a spreadsheet's day, a day such as 20240131, or a Unix time near training's dates.
        """
        seconds = numbered_days(numbers)
        limits = self._limits.get(column.parts[0])
        is_count = np.isnan(seconds) & np.isfinite(numbers)
        if limits and is_count.any():
            low, high = limits
            inwards = _training_width(low, high) - _NEAR_DAYS
            earliest = (low + inwards) * SECONDS_PER_DAY
            latest = (high - inwards) * SECONDS_PER_DAY
            instants = counted_from_1970(numbers[is_count], earliest, latest)
            seconds[is_count] = self._in_zone(column, instants, np.zeros(len(instants)))
        return seconds

    def _seconds_of_texts(self, column: DateColumn, cells: Cells, texts: Texts) -> Floats:
        """Convert written dates to seconds since 1970 in the column's time zone, with NaN for a text that is no date.

        The order of day and month comes from read.dates, or else from the file and training. Two kinds are refused: a
        date such as 24-01-31 that fits training better with its year first, and one with a UTC offset where the column
        has no zone.
        """
        read = self._read
        notation = self._rows.notation
        dates = DateTexts(texts.distinct)
        order = read.dates or notation.order_of(column)
        dotted = notation.dotted_order(read.dates)
        first_year = read.first_year or column.first_year
        clock = dates.clock(order, dotted, first_year)[texts.codes]
        if notation.is_by_row and not read.dates:
            # A date that has one reading shows its own order.
            clock = np.where(np.isnan(clock), dates.clock(None, dotted, first_year)[texts.codes], clock)
        if column.parts[0] in self._limits and not read.dates and dates.three_pairs:
            doubtful = self._may_start_with_years(column, texts, clock, dates) & cells.is_word
            fault = "nearer to those of training if its year is first"
            self._refuse(column.name, cells, doubtful, "dates", fault, SET_YEAR_ORDER)
        offsets = dates.offsets[texts.codes]
        if (read.timezone or column.zone) == NO_ZONE:
            fix = "Set read.timezone to the zone of the training data, or convert to that zone and leave it out"
            fault = "in a time zone, and the training data named none"
            self._refuse(column.name, cells, (np.abs(offsets) > 0) & cells.is_word, "dates", fault, fix)
        return self._in_zone(column, clock, offsets)

    def _why_no_date(self, column: DateColumn, cells: Cells, row: int) -> tuple[str, str]:
        """Word what is wrong with a value that was not read as a date, and the fix."""
        value = DateTexts(cells.text.slice(row, 1))

        def is_a_date(order: DateOrder | None) -> bool:
            return not np.isnan(value.clock(order, order)[0])

        if is_a_date("day_first") or is_a_date("month_first"):
            fault = "in another order than the rest" if is_a_date(None) else self._doubt_about_order(column)
            return fault, "Set read.dates to day_first or month_first, and write all of them that way"
        if is_a_date("year_first"):
            return "a date only if its year is first", SET_YEAR_ORDER
        fix = f"Write it as 2024-01-31, {_OTHER_WAYS}"
        if column.parts[0] in self._limits and abs(cells.numbers[row]) > COMPACT_DAYS[1]:
            return "in no unit that training's dates settle, if it counts from 1970", fix
        return "no date", fix

    def _may_start_with_years(self, column: DateColumn, texts: Texts, clock: Floats, dates: DateTexts) -> Flags:
        """Flag the dates such as 24-01-31 that fit training's range better with the year first.

        `clock` has their seconds as read with the year last, and `other` with it first. A date is flagged if only
        `other` lies within the model's limits. If nothing shows that years come last, it is also flagged if it has
        hyphens and `other` is nearer to the middle of the limits.
        """
        low, high = self._limits[column.parts[0]]
        other = dates.clock("year_first", "year_first", self._read.first_year or column.first_year)[texts.codes]
        middle = (low + high) / 2
        distance = np.abs(clock / SECONDS_PER_DAY - middle)
        other_distance = np.abs(other / SECONDS_PER_DAY - middle)
        is_year_last = column.had_short_years_last or end_with_years(dates.three_pairs)
        reach = (high - low) / 2
        # With a reason to take the year to be last, 24/01/25 is just a year after training.
        leeway = _NEAR_DAYS if is_year_last or column.order else 0
        only_other_fits = (other_distance <= reach) & (distance > reach + leeway)
        if is_year_last:
            return np.asarray(only_other_fits)
        # Hyphens are what a date that starts with its year usually has.
        has_hyphens = matches(texts.distinct, r"\d\d-\d\d-\d\d")[texts.codes]
        return np.asarray(only_other_fits | (has_hyphens & (other_distance < distance)))

    @staticmethod
    def _doubt_about_order(column: DateColumn) -> str:
        """Word, for an error, why a date such as 01/02/2024 cannot be read."""
        doubt = "a different date if the day or the month is first"
        return f"{doubt}, and some dates here are not {column.order}, as in training" if column.order else doubt

    def _in_zone(self, column: DateColumn, clock: Floats, offsets: Floats) -> Floats:
        """Move times that have an offset to the clock of the column's zone. The others are taken to be on it."""
        zone = self._read.timezone or column.zone
        has_zone = ~np.isnan(clock - offsets)
        if zone and zone != NO_ZONE and has_zone.any():
            clock[has_zone] = on_clock_of(zone, (clock - offsets)[has_zone])
        return clock

    def _require_numbers(self, name: str, cells: Cells, words: Flags, advice: str) -> None:
        """Refuse the cells that `words` flags as no numbers, and any number whose decimal mark or unit is in doubt."""
        needs = "numbers"
        fault = "not a plain number"
        if suffix := self._readings.form_of(name).suffix:
            needs = f"numbers in {suffix}"
            fault = "no number in that unit"
        self._refuse(name, cells, words, needs, fault, f"Correct the value, {advice}")
        fix = 'Set read.decimal to "," or ".", whichever comes before the fraction in all of them'
        unsure = cells.is_unsure | self._fits_only_the_other_mark(name, cells)
        self._refuse(name, cells, unsure, "numbers", "a number only once its decimal mark is settled", fix)
        self._require_unit(name, cells, f"Write all values in one unit, {advice}")

    def _fits_only_the_other_mark(self, name: str, cells: Cells) -> Flags:
        """Flag the numbers that fit training's range only with the other decimal mark, or whose mark is unsure.

        An example is 1.040 where training had 800 to 1100. The range counts only if nothing else settles the mark.
        """
        shown = self._rows.notation.marks_shown(name)
        texts = cells.texts
        is_settled = (shown and shown.rows) or self._read.decimal or self._readings.form_of(name).met
        if is_settled or not (texts and texts.numbers.in_doubt and name in self._limits):
            return cells.is_unsure
        low, high = self._limits[name]
        may_fit = np.any([(low <= each) & (each <= high) for each in map(texts.numbers.by, MARKS)], axis=0)
        return np.asarray(may_fit[texts.codes] & ((cells.numbers < low) | (cells.numbers > high)))

    def _require_unit(self, name: str, cells: Cells, fix: str) -> None:
        """Refuse a number in another unit than training's, or one that lacks its % sign in a column of percentages.

        If training had no unit, one currency is allowed, or any if rows are judged one by one (`is_by_row`). A number
        without % passes as a fraction if it is small enough. But among texts that have the sign, and are judged
        together, only 0 may lack it.
        """
        form = self._readings.form_of(name)
        texts = cells.texts
        units = {}
        if texts:
            units = {unit: where[texts.codes] for unit, where in texts.numbers.units.items() if where.any()}
        # A currency leaves a number as it is, but a model that learnt 12 would take 12% for 0.12.
        currencies = units.keys() - {"%"}
        unit = form.unit or min(currencies, default="")
        is_by_row = self._rows.notation.is_by_row
        allowed = currencies if is_by_row and not form.unit else {unit}
        for other in sorted(units.keys() - allowed):
            self._refuse(name, cells, units[other], f"numbers in {unit or 'no unit'}", f"in {other}", fix)
        if unit == "%":
            is_bare = np.abs(cells.numbers) > form.largest_fraction
            if cells.is_percentage is not None:
                is_bare &= ~cells.is_percentage
            if texts and units and not is_by_row:
                is_bare = (is_bare | (np.abs(texts.numbers.by_either) > 0)[texts.codes]) & ~units[unit]
            fix = "Write 12 per cent as 12% or as 0.12, the same way in all rows"
            self._refuse(name, cells, is_bare, "numbers in %", "without that sign", fix)

    def _refuse(self, name: str, cells: Cells, faulty: Flags, needs: str, fault: str, fix: str) -> None:
        """Raise an InputError that names the first `faulty` rows, if there are any."""
        if not faulty.any():
            return
        rows = self._rows
        first, *others = np.flatnonzero(faulty).tolist()
        shown = {row: repr(cells.text[row].as_py()[:60]) for row in [first, *others[:_MOST_NAMED]]}
        named = ", ".join(f"{shown[row]} in {rows.unit} {rows.positions[row]}" for row in others[:_MOST_NAMED])
        more = f", and at least {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
        also = f" See also {named}{more}." if others else ""
        raise InputError(
            f"{rows.place(first)}: the column {name!r} needs {needs}, but {shown[first]} is {fault}.{also} {fix}.",
            column=name,
        )


def _training_width(low: float, high: float) -> float:
    """Return the width of training's range, from limits that lie one such width beyond either end of it."""
    return (high - low) / 3


def _is_truth_word(value: object) -> bool:
    """Say whether a value spells true or false, so that its conversion may be cached.

    Other values may not be: a number's reading depends on its file's notation, and an infinite one must be counted.
    """
    return str(value).lower() in TRUTHS
