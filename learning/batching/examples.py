"""Encoded rows, as named tensors.

A plain name, such as `numbers`, has one entry per row. A name such as `tokens.words` belongs to a
ragged group: the entries of all rows lie end to end, and `tokens.lengths` says how many each row has.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardfit.learning.runtime.devices import moved

Examples = dict[str, Tensor]

_LENGTHS = ".lengths"


def row_count(examples: Examples) -> int:
    """Count the rows, from the first tensor that has one entry for each row."""
    return next(len(tensor) for name, tensor in examples.items() if "." not in name or name.endswith(_LENGTHS))


def row_lengths(examples: Examples) -> Tensor | None:
    """Return each row's length for an encoder, or None if the rows are not sequences."""
    return examples.get("pieces.lengths", examples.get("tokens.lengths"))


def target_of(examples: Examples) -> Tensor:
    """Return the target of each row, or of each token."""
    return examples["target"] if "target" in examples else examples["tokens.target"]


def starts_of(lengths: Tensor) -> Tensor:
    """Find where each row starts, if rows of these lengths lie end to end: [2, 3, 1] gives [0, 2, 5]."""
    return lengths.cumsum(0) - lengths


def positions_within(lengths: Tensor) -> Tensor:
    """Number the entries within each row, if rows of these lengths lie end to end: [2, 3] gives [0, 1, 0, 1, 2]."""
    return torch.arange(int(lengths.sum())) - starts_of(lengths).repeat_interleave(lengths)


def entries_of(lengths: Tensor, rows: Tensor) -> Tensor:
    """List the positions of all entries of the given `rows`, if rows of these `lengths` lie end to end."""
    return starts_of(lengths)[rows].repeat_interleave(lengths[rows]) + positions_within(lengths[rows])


def take(examples: Examples, rows: Tensor) -> Examples:
    """Select these rows from every tensor. Where a row has several entries, such as its tokens, take them all."""
    entries = {
        name.removesuffix(_LENGTHS): entries_of(lengths, rows)
        for name, lengths in examples.items()
        if name.endswith(_LENGTHS)
    }
    taken = {}
    for name, tensor in examples.items():
        group = name.partition(".")[0]
        is_ragged = group in entries and not name.endswith(_LENGTHS)
        taken[name] = tensor.index_select(0, entries[group] if is_ragged else rows)
    return taken


def join(parts: Sequence[Examples]) -> Examples:
    """Concatenate the rows of these parts."""
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def pad_rows(entries: Tensor, lengths: Tensor, *, reverse: bool = False) -> tuple[Tensor, Tensor]:
    """Pad rows that lie end to end with zeros, to (longest row, rows, ...). Also return where each entry went.

    `padded.flatten(0, 1)[places]` gives the entries back. `lengths` is on the host, so nothing waits for a device.
    """
    steps = positions_within(lengths)
    rows = torch.arange(len(lengths)).repeat_interleave(lengths)
    if reverse:
        steps = lengths[rows] - 1 - steps
    places = moved(steps * len(lengths) + rows, entries.device)
    shape = (int(lengths.max()), len(lengths))
    padded = entries.new_zeros((shape[0] * shape[1], *entries.shape[1:])).index_copy(0, places, entries)
    return padded.unflatten(0, shape), places
