"""Refusing a file whose writer stopped within its last label, which would otherwise become a class."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from shardfit.core.errors import InputError
from shardfit.data.tables.table_file import TableFile


def refuse_a_cut_label(counts: Mapping[str, int], files: Sequence[TableFile]) -> None:
    """Refuse a file that ends, with no line end, in a label that occurs only once and is the start of another."""
    halves = {}
    for label, following in pairwise(sorted(counts)):
        if label and counts[label] == 1 and following.startswith(label):
            halves[label] = following
    if not halves:
        return
    longest = max(len(label.encode()) for label in halves)
    for file in files:
        with file.source.open(unpack=False) as content:
            content.seek(max(file.source.size - longest - 1, 0))
            end = content.read().decode(errors="replace")
        for label, whole in halves.items():
            if re.search(rf'[,;|\t"]{re.escape(label)}\Z', end):
                raise InputError(
                    f"{file} stops at the label {label!r}, which looks like the start of {whole!r}, so it seems cut "
                    "short. Copy it again, or end that line if it is whole."
                )
