"""Items to score, from rows. A module's `item` also serves predicting, so it may make do without a label."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from shardfit.core.errors import InputError, blaming, listed
from shardfit.learning.modules.items import Items, key_of, parts_of
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.profile import ItemProfile

_FIX = "Let item(self, row) read the label from the row, or give files"


class _WatchedRow(dict[str, Any]):
    """A row that adds the columns that are looked up to `asked`."""

    def __init__(self, row: Mapping[str, Any], asked: set[str]) -> None:
        super().__init__(row)
        self._asked = asked

    def __getitem__(self, column: str) -> Any:
        """Look a column up, and note that it was asked for."""
        self._asked.add(column)
        return super().__getitem__(column)

    def __contains__(self, column: object) -> bool:
        """Tell whether the row has a column, and note that it was asked for."""
        self._asked.add(str(column))
        return super().__contains__(column)

    def get(self, column: str, default: Any = None) -> Any:
        """Look a column up with a default, and note that it was asked for."""
        self._asked.add(column)
        return super().get(column, default)


def labelled_items_of(learner: ModuleLearner, rows: Sequence[Mapping[str, Any]], trained: ItemProfile) -> Items:
    """Make an item of each row, and refuse them unless they have labels. `trained` describes the training items."""
    make = learner.method("item")
    if not make:
        raise InputError("The module reads files and not frames. Give files, or add item(self, row) with the label.")
    if not rows:
        raise InputError("The frame has no rows. Give some with labels.")
    asked: set[str] = set()
    items = []
    for number, row in enumerate(rows):
        fix = "Check its columns, and leave it out if it has a label or an id that this version does not know"
        with blaming(f"Row {number}: the module's item failed", fix):
            items.append(make(_WatchedRow(row, asked)))
    if missing := sorted(asked - rows[0].keys(), key=str):
        raise InputError(
            f"The module's item looks for {listed(missing, 3)}, which the frame lacks. Add that to score it."
        )
    read = asked or rows[0].keys()
    constant_columns = sum(len({repr(row[column]) for row in rows}) == 1 for column in read)
    _require_labels(items, trained, constant_columns)
    return Items(items)


def _require_labels(items: Sequence[Any], trained: ItemProfile, constant_columns: int) -> None:
    """Refuse items that seem to have no label, by comparing their parts with those of the `trained` items.

    A label is missing if a part is, or if more parts have stopped varying than the rows have `constant_columns`.
    """
    values = defaultdict(set)
    for item in items:
        for name, part in parts_of(item):
            values[name].add(key_of(part))
    if missing := sorted(trained.parts.keys() - values.keys()):
        raise InputError(f"The module's item gives no label: it lacks the part {listed(missing, 3)}. {_FIX}.")
    fixed = [name for name, part in trained.parts.items() if part.varies and len(values[name]) == 1]
    if len(fixed) > constant_columns:
        raise InputError(
            f"The module's item gives no label that this version knows: its part {listed(fixed, 3)} is the same for "
            f"every row. {_FIX}."
        )
