"""Going on without a new column while only the newer files have it."""

from collections.abc import Mapping, Sequence

from shardfit.core.errors import listed
from shardfit.kinds.protocol import Kind
from shardfit.promotion.limits import MOST_SHOWN


def ignoring(kind: Kind, columns: Mapping[str, Sequence[str]]) -> Kind:
    """Give the kind a config in which each task also ignores its `columns`."""
    if not columns:
        return kind
    tasks = dict(kind.config.tasks)
    for name, each in columns.items():
        tasks[name] = tasks[name].model_copy(update={"ignore": (*tasks[name].ignore, *each)})
    return kind.under(kind.config.model_copy(update={"tasks": tasks}))


def ignored_sentences(columns: Mapping[str, Sequence[str]]) -> list[str]:
    """Say for each task which new columns it goes without."""
    return [
        f"On {task!r} the new column {listed(each, MOST_SHOWN)} is ignored until every training file has it."
        for task, each in columns.items()
    ]
