"""The columns of a block that a model takes as numbers, or a message that names the rows which hold none."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.configs.errors import InputError
from shardfit.configs.reading import ReadConfig
from shardfit.learning.readings import DateColumn, Readings
from shardfit.storage.cells import Cells, Matrix, read_cells, typed_numbers
from shardfit.storage.dates import parse_dates
from shardfit.storage.number_forms import TRUTHS, marks_shown
from shardfit.storage.rows import Rows

Column = NDArray[np.float64]

# Its square, summed over any number of rows, is still finite.
_LARGEST_NUMBER = 1e100
_MOST_NAMED = 5
_OTHER_WAYS = "add it to read.missing, or list the column under the task's categorical or ignore"


class NumberColumns:
    def __init__(self, rows: Rows, read: ReadConfig) -> None:
        self._rows, self._read = rows, read
        self.infinite = Counter[str]()

    def matrix(self, names: Sequence[str], readings: Readings) -> Matrix:
        """NaN stands for a value that is missing or infinite."""
        parts = {name: part for each in readings.dates for name, part in each.split(self._seconds(each)).items()}
        own = [position for position, name in enumerate(names) if name not in parts]
        matrix, done, booleans = np.empty((len(self._rows), len(names))), set[int](), set(readings.booleans)
        for among_own, values in typed_numbers(self._rows, [names[position] for position in own], self._read):
            # A value that is too large is left to the slower way, which counts it.
            if not ((values > _LARGEST_NUMBER).any() or (values < -_LARGEST_NUMBER).any()):
                if len(among_own) == len(names):
                    return values
                positions = [own[each] for each in among_own]
                matrix[:, positions] = values
                done.update(positions)
        for position, name in enumerate(names):
            if position not in done:
                matrix[:, position] = parts[name] if name in parts else self._input(name, is_boolean=name in booleans)
        return matrix

    def target(self, name: str) -> Column:
        cells = read_cells(self._rows, name, self._read)
        advice = "or set the task's type to classification if the target is a class"
        self._refuse_words(name, cells, cells.is_word, advice)
        fix = "Correct the value, or add it to read.missing and set the task's drop_unlabelled to true"
        self._refuse(name, cells, np.abs(cells.numbers) > _LARGEST_NUMBER, "numbers", "infinite or too large", fix)
        return cells.numbers

    def _input(self, name: str, *, is_boolean: bool) -> Column:
        cells = read_cells(self._rows, name, self._read)
        numbers, unread = cells.numbers, cells.is_word
        if is_boolean and unread.any():
            places = pc.index_in(pc.ascii_lower(cells.text), pa.array(list(TRUTHS)))
            numbers = np.where(unread, np.asarray(pa.array(map(float, TRUTHS.values())).take(places)), numbers)
            unread = unread & np.isnan(numbers)
            self._refuse(name, cells, unread, "true or false", "neither", f"Correct the value, {_OTHER_WAYS}")
        self._refuse_words(name, cells, unread, _OTHER_WAYS)
        if (huge := np.abs(numbers) > _LARGEST_NUMBER).any():
            self.infinite[name] += int(huge.sum())
            return np.where(huge, np.nan, numbers)
        return numbers

    def _seconds(self, column: DateColumn) -> Column:
        cells = read_cells(self._rows, column.name, self._read)
        order = self._read.dates or self._rows.notation.orders.get(column.name) or column.order
        seconds = parse_dates(cells.text, order)
        if (unread := np.isnan(seconds) & (cells.is_word | ~np.isnan(cells.numbers))).any():
            value = cells.text.slice(unread.argmax(), 1)
            fault, fix = "no date", f"Write it as 2024-01-31, {_OTHER_WAYS}"
            if not all(np.isnan(parse_dates(value, each)[0]) for each in ("day_first", "month_first")):
                fault = (
                    "in another order than the rest" if order else "a different date if the day or the month is first"
                )
                fix = "Set read.dates to day_first or month_first, and write all of them that way"
            self._refuse(column.name, cells, unread, "dates", fault, fix)
        return seconds

    def _refuse_words(self, name: str, cells: Cells, words: NDArray[np.bool_], advice: str) -> None:
        if not words.any():
            return
        fault, fix = "not a plain number", f"Correct the value, {advice}"
        if marks_shown(cells.text.slice(words.argmax(), 1))[1]:
            fault = "a number only once its decimal mark is settled"
            fix = 'Set read.decimal to "," or ".", whichever comes before the fraction in all of them'
        self._refuse(name, cells, words, "numbers", fault, fix)

    def _refuse(self, name: str, cells: Cells, faulty: NDArray[np.bool_], needs: str, fault: str, fix: str) -> None:
        if not faulty.any():
            return
        rows, (first, *others) = self._rows, np.flatnonzero(faulty).tolist()
        shown = {row: repr(cells.text[row].as_py()[:60]) for row in [first, *others[:_MOST_NAMED]]}
        named = ", ".join(f"{shown[row]} in {rows.unit} {rows.positions[row]}" for row in others[:_MOST_NAMED])
        more = f", and at least {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
        also = f" See also {named}{more}." if others else ""
        raise InputError(
            f"{rows.place(first)}: the column {name!r} needs {needs}, but {shown[first]} is {fault}.{also} {fix}."
        )
