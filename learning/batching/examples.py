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
    return next(len(tensor) for name, tensor in examples.items() if "." not in name or name.endswith(_LENGTHS))


def row_lengths(examples: Examples) -> Tensor | None:
    """How long each row is for an encoder, if the rows are sequences."""
    return examples.get("pieces.lengths", examples.get("tokens.lengths"))


def target_of(examples: Examples) -> Tensor:
    """A target for each row, or for each token."""
    return examples["target"] if "target" in examples else examples["tokens.target"]


def starts_of(lengths: Tensor) -> Tensor:
    return lengths.cumsum(0) - lengths


def positions_within(lengths: Tensor) -> Tensor:
    """For each entry of a ragged group, its position in its row."""
    return torch.arange(int(lengths.sum())) - starts_of(lengths).repeat_interleave(lengths)


def entries_of(lengths: Tensor, rows: Tensor) -> Tensor:
    """Where the entries of the given rows lie in a ragged group."""
    return starts_of(lengths)[rows].repeat_interleave(lengths[rows]) + positions_within(lengths[rows])


def take(examples: Examples, rows: Tensor) -> Examples:
    entries = {
        name.removesuffix(_LENGTHS): entries_of(lengths, rows)
        for name, lengths in examples.items()
        if name.endswith(_LENGTHS)
    }
    return {
        name: tensor.index_select(0, rows if name.endswith(_LENGTHS) else entries.get(name.partition(".")[0], rows))
        for name, tensor in examples.items()
    }


def join(parts: Sequence[Examples]) -> Examples:
    return parts[0] if len(parts) == 1 else {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def pad_rows(entries: Tensor, lengths: Tensor, *, reverse: bool = False) -> tuple[Tensor, Tensor]:
    """Entries as (longest row, rows, ...) with zeros after each row's end, and where each entry went.

    `padded.flatten(0, 1)[places]` gives the entries back. `lengths` is on the host, so nothing waits for a device.
    """
    steps = positions_within(lengths)
    rows = torch.arange(len(lengths)).repeat_interleave(lengths)
    places = moved((lengths[rows] - 1 - steps if reverse else steps) * len(lengths) + rows, entries.device)
    shape = (int(lengths.max()), len(lengths))
    padded = entries.new_zeros((shape[0] * shape[1], *entries.shape[1:])).index_copy(0, places, entries)
    return padded.unflatten(0, shape), places
