"""Embedding tables of which a step reaches few rows. Only those rows are sent, added up and stored."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

_ROWS = "/rows"
_IS_KEPT = "/is_kept"
_CHANGED_ROWS = "/changed_rows"
_NUMBERS = "/numbers"
# Rows are compared in parts of about this many values, which stay in the processor's cache.
_COMPARED_AT_ONCE = 1 << 18


class TableRows(NamedTuple):
    """Some rows of a table. Their `numbers` are distinct and in order."""

    numbers: Tensor
    values: Tensor

    @classmethod
    def of(cls, table: Tensor) -> "TableRows":
        """Take the rows of a table's gradient. A dense one, as of a table that is also an output layer, has all."""
        gradient = table.grad
        if gradient is None:
            return cls(table.new_zeros(0, dtype=torch.int64), table.new_zeros(0, *table.shape[1:]))
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            summed = gradient.coalesce()
            return cls(summed.indices()[0], summed.values())
        return cls(torch.arange(len(gradient), device=gradient.device), gradient.to_dense())

    def as_gradient(self, table: Tensor) -> Tensor:
        """Make a sparse gradient for the table."""
        return torch.sparse_coo_tensor(
            self.numbers[None], self.values, table.shape, is_coalesced=True, check_invariants=False
        )


def sparse_tables(network: nn.Module) -> set[Tensor]:
    """Find the weights of the embeddings that ask for sparse gradients."""
    layers = (each for each in network.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return {layer.weight for layer in layers if layer.sparse}


def weighted_sum(parts: Sequence[TableRows], weights: Sequence[float]) -> TableRows:
    """Add up weighted rows in the order of the parts, so that the bits do not depend on which worker had each."""
    numbers, places = torch.cat([part.numbers for part in parts]).unique(return_inverse=True)
    total = parts[0].values.new_zeros(len(numbers), *parts[0].values.shape[1:])
    for part, weight, own in zip(parts, weights, places.split([len(part.numbers) for part in parts]), strict=True):
        total.index_add_(0, own, part.values * weight)
    return TableRows(numbers, total)


def without_zero_rows(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Leave out each matrix's rows of zeros, as a sparse optimizer has for every id that it has not met."""
    kept = {}
    for name, tensor in tensors.items():
        if tensor.ndim != 2 or tensor.dtype != torch.float32 or not tensor.numel():
            kept[name] = tensor
            continue
        # By their bits, so that a negative zero stays.
        is_kept = _has_bits(tensor.view(torch.int32))
        if is_kept.all():
            kept[name] = tensor
        else:
            kept[name + _ROWS] = tensor.index_select(0, is_kept.nonzero()[:, 0])
            kept[name + _IS_KEPT] = is_kept
    return kept


def with_zero_rows(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Restore the matrices from which `without_zero_rows` left out the rows of zeros."""
    whole = {name: tensor for name, tensor in tensors.items() if not name.endswith((_ROWS, _IS_KEPT))}
    for name in [each.removesuffix(_ROWS) for each in tensors if each.endswith(_ROWS)]:
        rows = tensors[name + _ROWS]
        is_kept = tensors[name + _IS_KEPT]
        whole[name] = rows.new_zeros(len(is_kept), rows.shape[1])
        whole[name][is_kept] = rows
    return whole


def changed_rows(before: Tensor, after: Tensor) -> Tensor:
    """Find the rows in which two float32 matrices on the CPU differ, by their bits."""
    rows = max(_COMPARED_AT_ONCE // before.shape[1], 1)
    old = before.view(torch.int32).split(rows)
    new = after.contiguous().view(torch.int32).split(rows)
    differs = [_has_bits(first.bitwise_xor(second)) for first, second in zip(old, new, strict=True)]
    return torch.cat(differs).nonzero()[:, 0]


def _has_bits(integers: Tensor) -> Tensor:
    """Mark the rows that are not all zeros. This is several times as quick as `any`."""
    return integers.amax(dim=1).bitwise_or_(integers.amin(dim=1)).bool()


def as_patch(tensors: Mapping[str, Tensor], numbers: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Keep only the rows with these `numbers` of the tensors that they name, and the other tensors whole."""
    patch = {name: tensor for name, tensor in tensors.items() if name not in numbers}
    for name, rows in numbers.items():
        # Two tensors may have the same, and a stored file holds none twice.
        patch[name + _NUMBERS] = rows.clone()
        patch[name + _CHANGED_ROWS] = tensors[name].index_select(0, rows)
    return patch


def patched(tensors: Mapping[str, Tensor], patch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Apply a patch from `as_patch`, and return the tensors that it names. Its rows go into `tensors`, in place."""
    whole = {name: tensor for name, tensor in patch.items() if not name.endswith((_NUMBERS, _CHANGED_ROWS))}
    for name in [each.removesuffix(_NUMBERS) for each in patch if each.endswith(_NUMBERS)]:
        whole[name] = tensors[name].index_copy_(0, patch[name + _NUMBERS], patch[name + _CHANGED_ROWS])
    return whole
