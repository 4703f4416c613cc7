"""Which of a table's columns are read as free text."""

import re

from shardfit.configs.task import TaskConfig
from shardfit.data.columns.type_inference import ColumnSummary
from shardfit.learning.inputs.text_features import UNSPACED

# Three words with spaces between them, or five characters of a script that has none. Ids and names have fewer.
_WORD = re.compile(r"(?<!\S)\W{0,3}[^\W\d_][^\s\d]*(?!\S)")
_UNSPACED_PHRASE = re.compile(f"[{UNSPACED}]{{5}}")
_FEWEST_WORDS = 3
_LEAST_SHARE = 0.25
_SAMPLED_TEXTS = 1_000
_SAMPLED_CHARACTERS = 300


def is_read_as_text(column: ColumnSummary, task: TaskConfig) -> bool:
    """Say whether a column is read as free text: by the task's `text` list if it has one, and else by its values.

    Such a column's values repeat so rarely that it would otherwise be ignored, and enough of a sample are phrases. A
    column that the task names as categorical or as its time is never taken for text.
    """
    if task.text_columns is not None:
        return column.name in task.text_columns
    if column.name in (*task.categorical, task.time_column):
        return False
    if not (column.words.rarely_repeats and column.reason_to_ignore()):
        return False
    values = sorted(column.words.counts)
    sample = [value[:_SAMPLED_CHARACTERS] for value in values[:: len(values) // _SAMPLED_TEXTS + 1]]
    return sum(map(is_a_phrase, sample)) >= _LEAST_SHARE * len(sample)


def is_a_phrase(value: str) -> bool:
    """Say whether a value reads like prose: several words, or a run of a script that has no spaces."""
    return len(_WORD.findall(value)) >= _FEWEST_WORDS or bool(_UNSPACED_PHRASE.search(value))
