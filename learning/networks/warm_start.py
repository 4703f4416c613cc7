"""Carrying an earlier model's weights into a network whose vocabularies and labels may have grown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardfit.learning.networks.network import Network
from shardfit.learning.sync.partitions import named_tensors

Keys = tuple[Sequence[object], ...]
"""For a tensor's leading dimensions, what each position stands for: a word, a category, a label."""


@dataclass
class Transfer:
    kept: int = 0
    fresh: int = 0
    grown: list[str] = field(default_factory=list)
    untouched: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        parts = [f"kept {self.kept:,} of {self.kept + self.fresh:,} values"]
        parts += [f"grew {', '.join(self.grown)}"] if self.grown else []
        parts += [f"found nothing for {', '.join(self.untouched)}"] if self.untouched else []
        return "; ".join(parts)


def transfer_weights(old: Network, new: Network, ancestors: Mapping[str, str]) -> Transfer:
    """Copy what fits, matching rows by what they stand for. `ancestors` maps new tasks to old ones."""
    sources = _by_owner(old)
    report = Transfer()
    for (task, name), (tensor, keys) in _by_owner(new).items():
        source = sources.get((None if task is None else ancestors.get(task, ""), name))
        copied = _copy(*source, tensor, keys) if source else 0
        report.kept, report.fresh = report.kept + copied, report.fresh + tensor.numel() - copied
        label = f"{'shared' if task is None else task}.{name.rpartition('.')[0] or name}"
        names = report.grown if copied else report.untouched
        if copied < tensor.numel() and label not in names:
            names.append(label)
    return report


def _copy(source: Tensor, source_keys: Keys, target: Tensor, target_keys: Keys) -> int:
    """Returns how many values it copied."""
    keyed = len(target_keys)
    if len(source_keys) != keyed or source.shape[keyed:] != target.shape[keyed:]:
        return 0
    if not keyed:
        return target.copy_(source).numel()
    taken = []
    placed = []
    for old_keys, new_keys in zip(source_keys, target_keys, strict=True):
        rows = {key: row for row, key in enumerate(old_keys)}
        taken.append(torch.tensor([rows[key] for key in new_keys if key in rows], dtype=torch.int64))
        placed.append(torch.tensor([row for row, key in enumerate(new_keys) if key in rows], dtype=torch.int64))
    values = source[torch.meshgrid(*taken, indexing="ij")]
    target[torch.meshgrid(*placed, indexing="ij")] = values
    return values.numel()


def _by_owner(network: Network) -> dict[tuple[str | None, str], tuple[Tensor, Keys]]:
    """Each tensor under its task's name, or under None if it is shared. A task's position may differ between models."""
    found: dict[tuple[str | None, str], tuple[Tensor, Keys]] = {}
    for task, part in [(None, network.shared), *zip(network.tasks, network.own, strict=True)]:
        keys = {
            f"{path}.{name}".lstrip("."): of_tensor
            for path, module in part.named_modules()
            for name, of_tensor in getattr(module, "row_keys", dict)().items()
        }
        found |= {(task, name): (tensor, keys.get(name, ())) for name, tensor in named_tensors(part).items()}
    return found
