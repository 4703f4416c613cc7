"""A target whose cells each hold any number of labels: as a list, as the text of one, or with a sign between them."""

import json
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.core.errors import InputError
from shardfit.data.columns.layout import Layout
from shardfit.data.values.cells import read_cells
from shardfit.data.values.rows import Rows
from shardfit.learning.inputs.spelling import canonical, composed
from shardfit.learning.profiles.profiles import TARGET

# As JSON, Python and NumPy write the members of a list, or bare.
_MEMBER = re.compile(
    r"""\s*(?:(?P<json>"(?:[^"\\]|\\.)*")|'(?P<python>(?:[^'\\]|\\.)*)'|(?P<number>-?\d+(?:\.\d*)?)(?=\s+-?\d)"""
    r"""|(?P<bare>[^,"'\[\]{}]+)(?=,|$))\s*,?"""
)
# Of a list, a set, an array of PostgreSQL or a tuple. A parenthesis with no quote after it may begin a label.
_OPENING = re.compile(r"""^(?:[\[{]|\(['")]|set\(\)$)""")
_CLOSINGS = {"[": "]", "{": "}", "(": ")"}


class LabelListLayout(Layout):
    """The layout of a multilabel task. An empty cell has no label, or is dropped. An empty list is always kept."""

    def with_labels(self, rows: Rows) -> Rows:
        """Drop the rows whose target cell is empty, if drop_unlabelled is set. Otherwise keep all."""
        is_blank = np.asarray(self._cells(rows).is_null())
        if self.settings.drop_unlabelled and is_blank.any():
            return rows.where(~is_blank)
        return rows

    def writes_lists(self, rows: Rows) -> bool:
        """Say whether any cell has its labels in brackets."""
        return bool(pc.match_substring_regex(self._cells(rows), _OPENING.pattern).true_count)

    def _cells(self, rows: Rows) -> pa.Array:
        """Read the target's cells as text, with a typed list as its JSON."""
        column = rows.table[self.target_column]
        if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            lists = column.to_pylist()
            return pa.array([None if each is None else json.dumps(each, default=str) for each in lists], pa.string())
        return read_cells(rows, self.target_column, self.settings.read, self.known.get(TARGET, ())).text

    def _target(self, rows: Rows) -> pa.Array:
        """Convert each target cell to a list of distinct labels, and refuse a malformed list.

        Each distinct cell is split only once.
        """
        cells = pc.dictionary_encode(self._cells(rows).fill_null(""))
        read = self.settings.read
        lists = [_members(cell, read.label_separators) for cell in cells.dictionary.to_pylist()]
        if None in lists:
            row = int((np.asarray(cells.indices) == lists.index(None)).argmax())
            raise InputError(
                f"{rows.place(row)}: the target {self.target_column!r} is {cells[row].as_py()[:60]!r}, which is no "
                f'list of labels. Write it as ["a", "b"], or as a{read.label_separators[0]}b.'
            )
        meanings = self._meanings(sorted({label for each in lists for label in each or ()}))
        distinct_labels = []
        for members in lists:
            spelling_by_key = dict(meanings[label] for label in members or () if label in meanings)
            distinct_labels.append(list(spelling_by_key.values()))
        return pa.array(distinct_labels, pa.list_(pa.string())).take(cells.indices)

    def _meanings(self, found: list[str]) -> dict[str, tuple[str, str]]:
        """Map each text to the canonical form and the spelling of the label that it stands for after read.labels.

        Spellings of one label share a canonical form. Texts that are empty or in read.missing are left out.
        """
        read = self.settings.read
        written = composed(pc.utf8_trim_whitespace(pa.array(found, pa.string())))
        pairs = zip(written.to_pylist(), canonical(written).to_pylist(), strict=True)
        labels = [read.labels.get(own, read.labels.get(usual, own)) for own, usual in pairs]
        keys = canonical(pa.array(labels, pa.string())).to_pylist()
        return {
            text: (key, label)
            for text, key, label in zip(found, keys, labels, strict=True)
            if label not in ("", *read.missing)
        }


def _members(cell: str, separators: Sequence[str]) -> list[str] | None:
    """Split a cell into its labels: as a list in brackets if it opens like one, and else at the separators.

    Return None if it opens like a list but is malformed.
    """
    if not _OPENING.match(cell):
        return re.split("|".join(map(re.escape, separators)), cell)
    cell = cell.removeprefix("set")
    if not cell.endswith(_CLOSINGS[cell[0]]):
        return None
    members = []
    inner = cell[1:-1].strip()
    start = 0
    while start < len(inner):
        if not (match := _MEMBER.match(inner, start)):
            return None
        try:
            members.append(_unquoted(match))
        except json.JSONDecodeError:
            return None
        start = match.end()
    return members


def _unquoted(match: re.Match[str]) -> str:
    """Return the label in a match of `_MEMBER`, which is empty for a null."""
    if match["json"]:
        return str(json.loads(match["json"], strict=False))
    if match["python"] is not None:
        return re.sub(r"\\(['\\])", r"\1", match["python"])
    bare = (match["number"] or match["bare"]).strip()
    return "" if bare in ("null", "None") else bare
