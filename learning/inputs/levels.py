"""Counting the values of a text column in bounded memory."""

import heapq
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

MISSING_CATEGORY = ""
MOST_LEVELS = 10_000
FEWEST_ROWS_TO_SPOT_IDS = 100
# In multiples of `LevelCounts.most`: how many values may pile up, and how many are kept when they have.
_PRUNE_ABOVE = 10
_PRUNE_TO = 2


@dataclass
class LevelCounts:
    """How often each value of a text column occurs. Past a bound, the rarest are forgotten."""

    most: int = MOST_LEVELS
    rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, values: pa.ChunkedArray | pa.Array) -> None:
        """Count a block of values."""
        found = pc.value_counts(values.fill_null(MISSING_CATEGORY))
        counts = dict(zip(found.field("values").to_pylist(), found.field("counts").to_pylist(), strict=True))
        self.add_counts(counts, len(values))

    def add_counts(self, counts: Mapping[str, int], rows: int) -> None:
        """Add counts that were taken over `rows` rows, and drop the rarest values if there are too many."""
        self.counts.update(counts)
        self.rows += rows
        if len(self.counts) > _PRUNE_ABOVE * self.most:
            self.counts = Counter({level: self.counts[level] for level in self.commonest(_PRUNE_TO * self.most)})

    def commonest(self, most: int | None = None) -> list[str]:
        """List the most frequent values, commonest first. Ties are in alphabetical order."""
        return heapq.nsmallest(most or self.most, self.counts, key=lambda level: (-self.counts[level], level))

    @property
    def rarely_repeats(self) -> bool:
        """Whether most rows hold a value of their own, as ids and free text do."""
        filled = self.rows - self.counts[MISSING_CATEGORY]
        repeated = sum(count for level, count in self.counts.items() if count > 1 and level != MISSING_CATEGORY)
        return filled >= FEWEST_ROWS_TO_SPOT_IDS and repeated < filled / 2
