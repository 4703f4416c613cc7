"""How a night's rows differ from the champion's."""

from shardfit.core.errors import listed
from shardfit.core.records import Record

_MOST_NAMED_COLUMNS = 5


class RowChanges(Record):
    """Counts of rows. Tonight's are `unchanged`, `changed`, `new` or `repeated`, and old ones may have `vanished`.

    `columns` counts, for each column, the changed rows that differ in it. A repeated row is a further copy of another.
    """

    unchanged: int
    new: int
    changed: int
    repeated: int
    vanished: int
    columns: dict[str, int]

    def __str__(self) -> str:
        """List the counts in words, with the first few columns in which rows changed."""
        changed = f"{self.changed:,} changed"
        if self.columns:
            named = [f"{listed([name])} in {count:,}" for name, count in self.columns.items()][:_MOST_NAMED_COLUMNS]
            rest = len(self.columns) - len(named)
            if rest:
                named.append(f"{rest:,} more columns")
            changed += f" ({', '.join(named)})"
        return (
            f"{self.new:,} new, {changed}, {self.repeated:,} repeated, {self.vanished:,} vanished and "
            f"{self.unchanged:,} unchanged"
        )
