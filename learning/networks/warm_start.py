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
    """What a warm start copied: counts of values, and the layers that it filled in part or not at all."""

    kept: int = 0
    fresh: int = 0
    grown: list[str] = field(default_factory=list)
    untouched: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        """Say how many values were copied from the earlier model, and which layers grew or got none."""
        parts = [f"kept {self.kept:,} of {self.kept + self.fresh:,} values"]
        if self.grown:
            parts.append(f"grew {', '.join(self.grown)}")
        if self.untouched:
            parts.append(f"found nothing for {', '.join(self.untouched)}")
        return "; ".join(parts)


def transfer_weights(old: Network, new: Network, ancestors: Mapping[str, str]) -> Transfer:
    """Copy the old network's weights into the new one wherever they fit, and report what was copied.

    Rows are matched by what they stand for, such as a word or a label. `ancestors` maps new tasks to old ones. The
    report counts the values copied and not copied, and names the layers that were filled in part (`grown`) or not at
    all (`untouched`).
    """
    sources = _by_owner(old)
    report = Transfer()
    for (task, name), (tensor, keys) in _by_owner(new).items():
        old_task = None if task is None else ancestors.get(task, "")
        copied = 0
        if (old_task, name) in sources:
            old_tensor, old_keys = sources[old_task, name]
            copied = _copy(old_tensor, old_keys, tensor, keys)
        report.kept += copied
        report.fresh += tensor.numel() - copied
        owner = "shared" if task is None else task
        layer = name.rpartition(".")[0] or name
        label = f"{owner}.{layer}"
        names = report.grown if copied else report.untouched
        if copied < tensor.numel() and label not in names:
            names.append(label)
    return report


def _copy(source: Tensor, source_keys: Keys, target: Tensor, target_keys: Keys) -> int:
    """Copy the values that stand for the same thing in both tensors, and return how many those are.

    The keys say what each position of a leading dimension stands for, such as a word or a label. With no keys, the
    whole tensor is copied if its shape is the same.
    """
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
    """Map (task, name) to each tensor and what its rows stand for. The task of a shared tensor is None.

    A task's position may differ between models, so the names in a state dict would not do.
    """
    found: dict[tuple[str | None, str], tuple[Tensor, Keys]] = {}
    for task, part in [(None, network.shared), *zip(network.tasks, network.own, strict=True)]:
        keys: dict[str, Keys] = {}
        for path, module in part.named_modules():
            row_keys: dict[str, Keys] = getattr(module, "row_keys", dict)()
            keys |= {f"{path}.{name}".lstrip("."): of_tensor for name, of_tensor in row_keys.items()}
        found |= {(task, name): (tensor, keys.get(name, ())) for name, tensor in named_tensors(part).items()}
    return found
