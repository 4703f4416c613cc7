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


@dataclass
class LevelCounts:
    """How often each value of a text column occurs. Past a bound, the rarest are forgotten."""

    most: int = MOST_LEVELS
    rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, values: pa.ChunkedArray | pa.Array) -> None:
        found = pc.value_counts(values.fill_null(MISSING_CATEGORY))
        self.add_counts(dict(zip(found.field(0).to_pylist(), found.field(1).to_pylist(), strict=True)), len(values))

    def add_counts(self, counts: Mapping[str, int], rows: int) -> None:
        self.counts.update(counts)
        self.rows += rows
        if len(self.counts) > 10 * self.most:
            self.counts = Counter({level: self.counts[level] for level in self.commonest(2 * self.most)})

    def commonest(self, most: int | None = None) -> list[str]:
        return heapq.nsmallest(most or self.most, self.counts, key=lambda level: (-self.counts[level], level))

    @property
    def rarely_repeats(self) -> bool:
        """Whether most rows hold a value of their own, as ids and free text do."""
        filled = self.rows - self.counts[MISSING_CATEGORY]
        repeated = sum(count for level, count in self.counts.items() if count > 1 and level != MISSING_CATEGORY)
        return filled >= FEWEST_ROWS_TO_SPOT_IDS and repeated < filled / 2
