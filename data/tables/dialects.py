"""Which character separates a file's fields, and whether its quotes enclose them."""

import csv
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from shardfit.core.limits import MOST_COLUMNS
from shardfit.data.tables.grids import find_start
from shardfit.data.tables.records import RawRow

if TYPE_CHECKING:
    from _csv import Reader

DELIMITERS = ",;\t|"
QUOTED_VALUE = r'"(?:[^"]|"")*+"'

_SNIFFED_CHARACTERS = 20_000
_KEPT_OF_A_BROKEN_LINE = 100
_QUOTED_LINES_TO_JUDGE = 1_000
_ENCLOSED = re.compile(rf"\s*{QUOTED_VALUE}\s*")
_ENCLOSED_IN_LINE = re.compile(rf"(?<![^\t]) *+{QUOTED_VALUE} *+(?![^\t\r\n])")


@dataclass(frozen=True)
class Dialect:
    """The separator of a text file, and whether its quotes enclose fields."""

    delimiter: str
    quotes: bool

    def reader(self, lines: Iterable[str], *, strict: bool = True) -> "Reader":
        """Make a csv reader that splits lines in this dialect."""
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=True, strict=strict)


def opening_records(lines: Sequence[str], dialect: Dialect, first_line: int = 1) -> list[RawRow]:
    """Split a file's first lines, and return those that hold anything. The real reading reports any fault."""
    reader = dialect.reader(lines, strict=False)
    records = []
    done = 0
    try:
        for fields in reader:
            records.append(RawRow(first_line + done, fields[: MOST_COLUMNS + 1]))
            done = reader.line_num
    except csv.Error:
        records.append(RawRow(first_line + done, [lines[done][:_KEPT_OF_A_BROKEN_LINE]]))
    return [record for record in records if record.filled]


def choose_delimiter(top: list[str], usual: Dialect, wanted: Collection[str], given: Sequence[str] | None) -> Dialect:
    """Choose the separator that reveals the `wanted` or `given` columns. Where several do, a sniffer decides."""

    def fit(dialect: Dialect) -> tuple[int, bool]:
        """Count the expected names that the dialect finds, and say whether it gives a table."""
        opening = opening_records(top, dialect)
        if not opening:
            return 0, False
        start = find_start(opening, wanted, given)
        width = len(opening[start.position].fields)
        return start.matches, width > 1 and (start.is_header or abs(width - len(given or ())) <= 1)

    present = [replace(usual, delimiter=each) for each in DELIMITERS if any(each in line for line in top)]
    fits = {dialect: fit(dialect) for dialect in dict.fromkeys([usual, *present])}
    best = max(fits.values())
    tied = [dialect for dialect, each in fits.items() if each == best]
    _, gives_a_table = best
    if len(tied) > 1 and gives_a_table:
        return _most_consistent(top, tied)
    return tied[0]


def _most_consistent(top: list[str], tied: list[Dialect]) -> Dialect:
    """Choose the dialect that CleverCSV finds most consistent."""
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    candidates = {SimpleDialect(each.delimiter, '"' if each.quotes else "", ""): each for each in tied}
    sample = "".join(top)[:_SNIFFED_CHARACTERS]
    scores = ConsistencyDetector(skip=False).compute_consistency_scores(sample, list(candidates))
    return candidates[max(candidates, key=lambda each: scores[each].Q or 0)]


def quotes_are_text(lines: Iterable[str]) -> bool:
    """Say whether each line of a tab-separated table is a whole row, though some quote in it encloses no field."""
    tabs = None
    quoted_lines = 0
    has_stray = False
    for line in filter(str.strip, lines):
        if tabs is None:
            tabs = line.rstrip().count("\t")
        if not tabs or line.count("\t") < tabs:
            return False
        if '"' in line:
            # Quotes may enclose a tab, if the row is still whole without it.
            bare = _ENCLOSED_IN_LINE.sub("", line)
            fields = (bare if bare.count("\t") >= tabs else line).split("\t")
            has_stray |= any('"' in field and not _ENCLOSED.fullmatch(field) for field in fields)
            quoted_lines += 1
            if quoted_lines >= _QUOTED_LINES_TO_JUDGE:
                break
    return has_stray
