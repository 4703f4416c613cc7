"""The `step` that the builder writes for a module of one input: what its targets mean, its loss and its metrics."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardfit.learning.batching.examples import Examples
from shardfit.learning.feed_forward.metrics import (
    CLASS_METRICS,
    NUMBER_METRICS,
    Metric,
    ModuleTally,
    TopK,
    class_tally,
    number_tally,
)
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.modules.ignored_labels import IgnoredLabels
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.values import Values
from shardfit.learning.networks.learner import Loss

_ROWS_PER_PASS = 256
# Counts are whole, so a label of the heaviest class counts as this many.
_UNITS = 1024
_OUTPUTS_PER_PASS = 1 << 22


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    """With more than two dimensions, PyTorch's has no deterministic kernel on CUDA."""
    return functional.cross_entropy(outputs.movedim(1, -1).flatten(0, -2), targets.flatten())


@dataclass(frozen=True)
class Goal:
    """Targets that only the user's own loss and metrics understand. A metric that maps to None is built in."""

    loss: Loss
    metrics: Mapping[str, Metric | None] = field(default_factory=dict)
    # The mean of the training targets.
    centre: float = 0.0
    # Whether the loss has a cross-entropy that may leave labels out, or weigh them.
    may_ignore: bool = False

    offered: ClassVar[tuple[str, ...]] = ("loss",)

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The targets as the loss takes them."""
        return targets if targets.is_floating_point() else targets.long()

    def usual_tally(self, outputs: Tensor, targets: Tensor) -> Tally | None:
        return None

    def measure(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, int]:
        """The mean loss, the targets with -1 for any label that it ignored, and how many it is the mean of."""
        if isinstance(self.loss, nn.Module):
            self.loss.to(outputs.device)
        if not self.may_ignore:
            return self.loss(outputs, targets), targets, len(outputs)
        with IgnoredLabels() as seen:
            loss = self.loss(outputs, targets)
        if seen.labels is None:
            return loss, targets, len(outputs)
        is_ignored = seen.labels == seen.ignore_index
        is_aligned = is_ignored.numel() == targets.numel()
        labels = targets.masked_fill(is_ignored.view(targets.shape), -1) if is_aligned else targets
        if seen.weights is None:
            return loss, labels, int((~is_ignored).sum())
        return loss, labels, round(float(seen.weights[seen.labels[~is_ignored]].sum() / seen.weights.max()) * _UNITS)

    @property
    def has_score(self) -> bool:
        return False


class Classes(Goal):
    """Outputs are logits along their second dimension."""

    offered = CLASS_METRICS

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return targets.long().view(len(outputs), *outputs.shape[2:])

    def usual_tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        return class_tally(outputs, targets)

    @property
    def has_score(self) -> bool:
        return self.loss is cross_entropy


class Numbers(Goal):
    """There is an output for each target."""

    offered = NUMBER_METRICS

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return targets.float().view(outputs.shape)

    def usual_tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        return number_tally(outputs, targets, self.centre)

    @property
    def has_score(self) -> bool:
        return self.loss is functional.mse_loss


class Flags(Goal):
    """Each output is the logit of a yes, and each target is from 0 to 1."""

    offered = ("loss", "accuracy", "f1", "auc")

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return targets.float().view(outputs.shape)

    def usual_tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        return class_tally(functional.pad(outputs.reshape(-1, 1), (1, 0)), (targets > 0.5).long())


class ClassShares(Flags):
    """Outputs are logits along their second dimension, and targets are one-hot or soft."""

    def usual_tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        return class_tally(outputs, targets.argmax(dim=1))


class Supervised(ModuleLearner):
    def __init__(self, module: nn.Module, goal: Goal) -> None:
        super().__init__(module)
        self._goal, self._takes_ids = goal, _takes_ids(module)

    def method(self, name: str) -> None:
        """The builder's setters stand in for them all."""

    def step(self, batch: Examples) -> Values:
        return self._outputs_and_values(batch)[1]

    def step_and_tally(self, batch: Examples) -> tuple[Values, Tally]:
        outputs, values = self._outputs_and_values(batch)
        return values, self.tally_of(outputs.detach(), batch["target"])

    def tallies(self, examples: Examples) -> Iterator[Tally | None]:
        """A few rows at a time. A tally is None if the outputs are not finite."""
        done = 0
        for outputs in _passes(self.module, examples["inputs"]):
            targets, done = examples["target"][done : done + len(outputs)], done + len(outputs)
            yield self.tally_of(outputs, targets) if outputs.isfinite().all() else None

    @torch.no_grad()
    def tally_of(self, outputs: Tensor, targets: Tensor) -> Tally:
        goal, targets = self._goal, self._goal.shaped(outputs, targets.to(outputs.device))
        loss, labels, count = goal.measure(outputs, targets)
        outputs, targets, labels = outputs.cpu(), targets.cpu(), labels.cpu()
        means = {"loss": (loss, count)} | {
            name: (metric(outputs, labels), int((labels >= 0).sum()))
            if isinstance(metric, TopK)
            else (metric(outputs, targets), len(outputs))
            for name, metric in goal.metrics.items()
            if metric
        }
        sums = {name: (float(mean) * count if count else 0.0, count) for name, (mean, count) in means.items()}
        usual = goal.usual_tally(outputs, labels) if count else None
        return ModuleTally(len(outputs), ("loss", *goal.metrics), sums, usual, goal.has_score)

    def _outputs_and_values(self, batch: Examples) -> tuple[Tensor, Values]:
        batch = self.placed(batch)
        outputs = self.module(_typed(batch["inputs"], self._takes_ids)).float()
        with torch.autocast(outputs.device.type, enabled=False):
            loss, _, count = self._goal.measure(outputs, self._goal.shaped(outputs, batch["target"]))
        return outputs, {"loss": loss.view(()).expand(count)}


def outputs_of(module: nn.Module, inputs: Tensor) -> Tensor:
    """In evaluation mode, and on the CPU wherever the module is."""
    return torch.cat([outputs.cpu() for outputs in _passes(module, inputs)])


def _passes(module: nn.Module, inputs: Tensor) -> Iterator[Tensor]:
    device, takes_ids = next(module.parameters()).device, _takes_ids(module)
    module.eval()

    @torch.no_grad()
    def one_pass(rows: Tensor) -> Tensor:
        # A lone row goes in twice, since a module that ends in squeeze() would lose the dimension of the rows.
        if len(rows) == 1:
            return one_pass(torch.cat([rows, rows]))[:1]
        outputs: Tensor = module(_typed(rows.to(device), takes_ids))
        return outputs

    rows = _OUTPUTS_PER_PASS // max(one_pass(inputs[:1]).numel(), 1)
    return map(one_pass, inputs.split(min(max(rows, 1), _ROWS_PER_PASS)))


def _takes_ids(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())


def _typed(inputs: Tensor, takes_ids: bool) -> Tensor:
    """Integers are ids for a module with an embedding, and else amounts, such as pixels."""
    return inputs.long() if takes_ids and not inputs.is_floating_point() else inputs.float()
