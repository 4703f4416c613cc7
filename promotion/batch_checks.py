"""The data checks on rows to predict, a file at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pyarrow as pa

from shardfit.learning.inputs.number_matrix import number_matrix, with_named_numbers
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.profiles.row_sample import RowSample
from shardfit.promotion.data_checks import DataChecks
from shardfit.promotion.limits import MOST_SHOWN


class BatchChecks:
    """The checks of rows that `add` is given in order. `numbers` names the entries of their vectors."""

    def __init__(self, checks: DataChecks, numbers: Sequence[str]) -> None:
        """Start with no rows. `numbers` names the entries of each row's vector of numbers."""
        self._checks = checks
        self._numbers = numbers
        self._origin = ""
        self._sample = RowSample()
        # For each broken column, the sentence on its first fault, and the number of files that show one.
        self._found: dict[str, tuple[str, int]] = {}
        # For each column, the rows with a value beyond the limits of training.
        self._beyond = Counter[str]()

    def add(self, origin: str, inputs: pa.Table) -> None:
        """Take converted rows from the file `origin`, and count their values beyond the limits of training."""
        if origin != self._origin:
            self._end_file()
            self._origin = origin
        self._sample.add(inputs)
        features = self._checks.schema.features
        if isinstance(features, Features):
            matrix = number_matrix(inputs)
            low, high = features.limits
            is_beyond = ((matrix < low) | (matrix > high)) & (high > low)
            counts = is_beyond.sum(axis=0).tolist()
            self._beyond.update({name: count for name, count in zip(self._numbers, counts, strict=True) if count})

    def faults(self) -> list[str]:
        """Give a sentence for each broken column, with the first file that showed it."""
        self._end_file()
        found = []
        for text, files in self._found.values():
            if files > 1:
                text += f" So it is in {files - 1:,} more files."
            found.append(text)
        if rest := found[MOST_SHOWN:]:
            return [*found[:MOST_SHOWN], f"{len(rest):,} more columns look broken."]
        return found

    def notes(self) -> Iterator[str]:
        """Yield a note for each column that is not broken, but has some values far outside those of training.

        Dates move on, so their parts are left out.
        """
        features = self._checks.schema.features
        parts = set[str]()
        if isinstance(features, Features):
            parts = {part for each in features.readings.dates for part in each.parts}
        names = [name for name in self._beyond if name not in self._found and name not in parts]
        for name in names[:MOST_SHOWN]:
            count = self._beyond[name]
            rows = "1 row" if count == 1 else f"{count:,} rows"
            yield f"{rows} had a value of {name!r} far outside those of training. It is read as the nearest limit."

    def _end_file(self) -> None:
        """Check the current file's sample of rows, count the file for each broken column, and start a new sample."""
        if self._sample.count:
            columns = self._checks.columns(with_named_numbers(self._sample.rows, self._numbers))
            for fault in self._checks.faults(columns):
                text, files = self._found.get(fault.column, (f"{self._origin}: {fault.text}", 0))
                self._found[fault.column] = text, files + 1
        self._sample = RowSample()
