"""What a replica sends, how it is cut and packed, and how several are pooled."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardfit.configs.parallel import Compression
from shardfit.learning.sync.compression import BLOCK, decode, encode

# PyTorch first copies what it adds to float64, and this bounds that copy.
_WIDENED_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Gradient:
    """A gradient, or a replica's `global - local`, over the flat vector or a range of it.

    The range crosses segments: `lengths` says how much of each, `examples` how many examples
    reached each, and `is_buffer` which of them are no parameters. Those come last.
    """

    values: Tensor
    lengths: Tensor
    examples: Tensor
    is_buffer: Tensor

    @classmethod
    def plain(cls, values: Tensor, examples: int) -> "Gradient":
        """Make a gradient that treats all `values` as one parameter, computed from so many `examples`."""
        return cls(values, torch.tensor([len(values)]), torch.tensor([examples]), torch.tensor([False]))

    @classmethod
    def unpack(cls, packed: Mapping[str, Tensor]) -> "Gradient":
        """Decompress the tensors that `pack` made into a gradient.

        Only the parameters' values were compressed, and the buffers follow as they are. `lead` is how far into a block
        of the compression the values start.
        """
        parameters = int(packed["lengths"][~packed["is_buffer"]].sum())
        values = decode(packed, int(packed["lead"]))[:parameters]
        if len(packed["buffers"]):
            values = torch.cat([values, packed["buffers"]])
        return cls(values, packed["lengths"], packed["examples"], packed["is_buffer"])

    def cut(self, part: range) -> "Gradient":
        """Return a range of the values, with the lengths and counts of the parameters and buffers that it overlaps."""
        stops = self.lengths.cumsum(0)
        overlaps = stops.clamp_max(part.stop) - (stops - self.lengths).clamp_min(part.start)
        inside = overlaps > 0
        return Gradient(
            self.values[part.start : part.stop], overlaps[inside], self.examples[inside], self.is_buffer[inside]
        )

    def pack(self, part: range, compression: Compression, share: float = 1.0) -> dict[str, Tensor]:
        """Compress the range `part` into named tensors, to be stored. `share` is how much topk keeps.

        The range is widened to whole blocks of the compression, and `lead` says by how much at its start. Buffers stay
        exact, since a counter would swamp its neighbours' scale.
        """
        parameters = self.parameters
        start, stop = (min(end, len(parameters)) for end in (part.start, part.stop))
        lead = start % BLOCK
        encoded = encode(parameters[start - lead : stop + -stop % BLOCK], compression, share)
        described = self.cut(part)
        if "places" not in encoded:
            encoded["codes"] = encoded["codes"][lead : lead + stop - start]
        return encoded | {
            "lead": torch.tensor(lead),
            "buffers": described.values[stop - start :].clone(),
            "lengths": described.lengths,
            "examples": described.examples,
            "is_buffer": described.is_buffer,
        }

    def with_feedback(
        self, residual: Tensor | None, compression: Compression, share: float
    ) -> tuple["Gradient", Tensor]:
        """Add the `residual` that compression left out last time. Return the sum, and what it will leave out now."""
        fed = replace(self, values=self.values.clone())
        if residual is not None:
            fed.parameters.add_(residual)
        sent = decode(encode(fed.parameters, compression, share))[: len(fed.parameters)]
        return fed, fed.parameters - sent

    def with_buffers_rebased(self, stale: Tensor, current: Tensor) -> "Gradient":
        """Adjust a replica's update, made from `stale` weights, so that from `current` it gives the same buffers.

        Otherwise two replicas' updates of a running variance would add up, and could push it below zero. Only buffer
        values that this replica updated and that have changed since are adjusted. One that it left infinite, which
        means not yet set, keeps its current value.
        """
        is_moved_buffer = (self.is_buffer & (self.examples > 0)).repeat_interleave(self.lengths)
        target = after_move(stale, self.values)
        rebased = move_to(current, torch.where(target.isinf(), current, target))
        return replace(self, values=torch.where(is_moved_buffer & (current != stale), rebased, self.values))

    def optimized(self) -> Tensor | None:
        """Mark the values that are parameters which some example reached. Return None if all are."""
        segments = (self.examples > 0) & ~self.is_buffer
        return None if segments.all() else segments.repeat_interleave(self.lengths)

    @property
    def parameters(self) -> Tensor:
        """The values that belong to parameters, without the buffers that follow them."""
        return self.values[: int(self.lengths[~self.is_buffer].sum())]


def move_to(start: Tensor, end: Tensor) -> Tensor:
    """Compute `start - end` for a buffer, which may be a mask or a running maximum that starts at an infinity.

    Such a start counts as 0. An infinite move says that the value is still not set, and NaN that it has blown up.
    """
    move = start.nan_to_num(0, 0, 0) - end
    return move.where(end.isfinite(), torch.where(start.isfinite(), math.nan, math.inf))


def after_move(start: Tensor, move: Tensor) -> Tensor:
    """Undo `move_to`: return the end that this move from `start` leads to."""
    return torch.where(move.isinf(), start, start.nan_to_num(0, 0, 0) - move)


def weighted_mean(gradients: Iterable[Gradient]) -> Gradient:
    """Average the replicas' gradients, weighting each segment by the examples that reached it.

    A segment is the values of one parameter or buffer. Only one gradient is held at a time, and they must come in
    replica order, as float sums depend on it. Every operation works element by element and rounds once, so the result
    is the same bit for bit however the vector is partitioned.
    """
    total = None
    buffers = _BufferMean()
    for gradient in gradients:
        if total is None:
            zeros = torch.zeros_like(gradient.parameters, dtype=torch.float64)
            total = replace(gradient, values=zeros, examples=torch.zeros_like(gradient.examples))
        for (sums, _), (values, count) in zip(_segments(total), _segments(gradient), strict=True):
            # A float32 times a row count is exact in float64, fused with the addition or not.
            for part, added in zip(sums.split(_WIDENED_AT_ONCE), values.split(_WIDENED_AT_ONCE), strict=True):
                part.add_(added, alpha=count)
        if total.is_buffer.any():
            buffers.add(gradient)
        total.examples.add_(gradient.examples)
    assert total is not None
    for sums, count in _segments(total):
        sums.div_(max(count, 1))
    values = total.values.float()
    if total.is_buffer.any():
        values = torch.cat([values, buffers.mean()])
    return replace(total, values=values)


def _segments(gradient: Gradient) -> Iterable[tuple[Tensor, int]]:
    """Pair a view of each segment of parameters with the examples that reached it."""
    lengths = gradient.lengths[~gradient.is_buffer].tolist()
    return zip(gradient.parameters.split(lengths), gradient.examples.tolist(), strict=False)


class _BufferMean:
    """The mean of the buffers, value by value, since a replica may have set only some of a buffer's."""

    def __init__(self) -> None:
        self._sums = torch.tensor(0.0)
        self._counts = torch.tensor(0)
        self._is_unset = torch.tensor(True)

    def add(self, gradient: Gradient) -> None:
        """Add one replica's moves of the buffers, weighted by its examples. An infinity means unset, and is skipped."""
        values = gradient.values[len(gradient.parameters) :]
        is_unset = values.isinf()
        examples = gradient.examples[gradient.is_buffer].repeat_interleave(gradient.lengths[gradient.is_buffer])
        counts = examples.masked_fill(is_unset, 0)
        self._sums = self._sums + values.masked_fill(is_unset, 0).double() * counts
        self._counts = self._counts + counts
        self._is_unset = self._is_unset & is_unset

    def mean(self) -> Tensor:
        """Return the weighted mean move of each value, which is infinite where no replica has set it."""
        return (self._sums / self._counts.clamp_min(1)).float().masked_fill(self._is_unset, math.inf)
