"""A table's column names: as they are written, and as the task spells them."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.configs.reading import ReadConfig
from shardfit.core.errors import InputError
from shardfit.core.limits import MOST_COLUMNS
from shardfit.data.values.rows import Rows, as_written

NAMELESS = "Unnamed: "


@dataclass(frozen=True)
class Header:
    """A table's column names, trimmed and distinct.

    As in pandas, a blank one is `Unnamed: 3`, and a second `x` is `x.1`.
    """

    written: list[str]
    # The same, but in the task's letter case.
    names: list[str]
    # From each column that only repeats an earlier one, to that one.
    copies: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, cells: Sequence[object], origin: str, wanted: Collection[str], read: ReadConfig) -> Self:
        """Make a header from a row's cells, and spell each name as the `wanted` one that it stands for.

        An empty name is made from its position, and a repeated one is numbered, as in x.1. If read.duplicates is
        copies, the header also records which column each repeat must agree with.
        """
        if len(cells) > MOST_COLUMNS:
            raise InputError(
                f"{origin} has {len(cells):,} columns, and the limit is {MOST_COLUMNS:,}. Put each row on a line of "
                "its own, or remove columns."
            )
        given = [_tidy(str(cell)) or f"{NAMELESS}{position}" for position, cell in enumerate(cells)]
        written = _numbered(given)
        spelling = dict(zip(written, _spelled_as(wanted, written), strict=True))
        copies = {spelling[own]: spelling[first] for own, first in zip(written, given, strict=True) if own != first}
        return cls(written, list(spelling.values()), copies if read.duplicates == "copies" else {})

    def checked(self, rows: Rows, wanted: Collection[str]) -> Rows:
        """Return the rows, after checking that the copies of each wanted column agree."""
        for copy, first in self.copies.items():
            if first not in wanted:
                continue
            differs = _as_text(rows, copy) != _as_text(rows, first)
            if differs.any():
                raise InputError(
                    f"{rows.place(int(differs.argmax()))}: the columns named {first!r} hold different values. "
                    f"Rename one, or set read.duplicates to numbered, to read them as {first!r} and {copy!r}."
                )
        return rows


def folded(name: str) -> str:
    """Normalize a column name, so that spellings which differ in case or spacing are equal."""
    return " ".join(_tidy(name).casefold().split())


def _tidy(name: str) -> str:
    """Trim a name, and join its letters with their accents."""
    return unicodedata.normalize("NFC", name).strip()


def _numbered(given: list[str]) -> list[str]:
    """Make names distinct: the second `x` becomes `x.1`, or the next such name that is free."""
    taken = set(given)
    counts = Counter[str]()
    names = []
    for first in given:
        name = first
        while counts[first] and name in taken:
            name = f"{first}.{counts[first]}"
            counts[first] += 1
        counts[first] = max(counts[first], 1)
        taken.add(name)
        names.append(name)
    return names


def _spelled_as(wanted: Collection[str], written: list[str]) -> list[str]:
    """Give each written name the spelling of the wanted one that it stands for, where there is no doubt which."""
    exact = set(wanted) & set(written)
    absent = set(wanted) - exact
    spare = [name for name in written if name not in exact]
    spellings = {folded(name): name for name in absent}
    rivals = Counter(map(folded, [*absent, *spare]))
    matched = {}
    for name in spare:
        key = folded(name)
        # One absent name and one spare name, and no third that looks alike.
        if key in spellings and rivals[key] == 2:
            matched[name] = spellings[key]
    return [matched.get(name, name) for name in written]


def _as_text(rows: Rows, name: str) -> NDArray[np.object_]:
    """Return a column's values as trimmed text, with "" for a missing one, so that two columns can be compared."""
    return np.asarray(pc.utf8_trim_whitespace(as_written(rows.table[name]).cast(pa.string()).fill_null("")))
