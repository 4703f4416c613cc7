"""The `step` that the builder writes for a module of one input: what its targets mean, its loss and its metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardfit.core.errors import blaming
from shardfit.learning.batching.examples import Examples
from shardfit.learning.feed_forward.blueprint import Blueprint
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
from shardfit.learning.modules.stacked_rows import StackedRows
from shardfit.learning.modules.values import Values, ValueTally
from shardfit.learning.networks.learner import Loss

_ONE_NUMBER = "It must take outputs and targets, and return one number"
_MORE_ROWS = "Raise set_batch_size, so that each device gets more"
_ROWS_PER_PASS = 256
# Counts are whole, so a label of the heaviest class counts as this many.
_HEAVIEST_LABEL_COUNT = 1024
_OUTPUTS_PER_PASS = 1 << 22


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    """Compute the cross-entropy over flattened logits, since with more dimensions CUDA's is not deterministic."""
    return functional.cross_entropy(outputs.movedim(1, -1).flatten(0, -2), targets.flatten())


@dataclass(frozen=True)
class LossSpec:
    """A loss and metrics. This base class is for targets that only the user's own functions understand.

    A metric that maps to None is built in.
    """

    loss: Loss
    metrics: Mapping[str, Metric | None] = field(default_factory=dict)
    # The mean of the training targets.
    centre: float = 0.0
    # Whether the loss has a cross-entropy that may leave labels out, or weigh them.
    may_ignore: bool = False

    offered: ClassVar[tuple[str, ...]] = ("loss",)

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Cast and reshape the targets as the loss takes them."""
        return targets if targets.is_floating_point() else targets.long()

    def usual_tally(self, outputs: Tensor, targets: Tensor) -> Tally | None:
        """Tally the outputs for the built-in metrics, if the targets are of a kind that has any."""
        return None

    def measure(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, int]:
        """Call the loss, and return its mean, the targets with -1 for any that it ignored, and its weight in a total.

        That weight is the number of rows, or of the labels that counted. With class weights, it is their scaled sum.
        """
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
        total_weight = float(seen.weights[seen.labels[~is_ignored]].sum() / seen.weights.max())
        return loss, labels, round(total_weight * _HEAVIEST_LABEL_COUNT)

    @property
    def has_score(self) -> bool:
        """Whether a skill score can be computed from the outputs, which holds only under the default loss."""
        return False


class Classes(LossSpec):
    """Class labels as targets. Outputs are logits along their second dimension."""

    offered = CLASS_METRICS

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Cast the labels to integers, in the shape of the outputs without their dimension of classes."""
        return targets.long().view(len(outputs), *outputs.shape[2:])

    def usual_tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        return class_tally(outputs, targets)

    @property
    def has_score(self) -> bool:
        return self.loss is cross_entropy


class Numbers(LossSpec):
    """Numbers as targets, with an output for each."""

    offered = NUMBER_METRICS

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return targets.float().view(outputs.shape)

    def usual_tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        return number_tally(outputs, targets, self.centre)

    @property
    def has_score(self) -> bool:
        return self.loss is functional.mse_loss


class Flags(LossSpec):
    """Binary targets, from 0 to 1. Each output is the logit of a yes."""

    offered = ("loss", "accuracy", "f1", "auc")

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return targets.float().view(outputs.shape)

    def usual_tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        """Tally each output as a choice between two classes, by putting a logit of 0 for no before that of yes."""
        logits = functional.pad(outputs.reshape(-1, 1), (1, 0))
        return class_tally(logits, (targets > 0.5).long())


class ClassShares(Flags):
    """One-hot or soft labels as targets. Outputs are logits along their second dimension."""

    def usual_tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        """Tally the outputs for the built-in metrics, with each row's largest share as its true class."""
        return class_tally(outputs, targets.argmax(dim=1))


class Supervised(ModuleLearner):
    """The learner of a builder's module, whose own methods it never calls.

    A Dataset that is `augmented` is built anew for training. Any other rows are read from the store.
    """

    required_methods: ClassVar[Mapping[str, str]] = {}

    def __init__(self, module: nn.Module, loss_spec: LossSpec, augmented: Blueprint[Any] | None = None) -> None:
        """Pair a module with its loss and metrics.

        `augmented` is the user's pickled Dataset, if that varies its items and so must be rebuilt for training.
        """
        super().__init__(module)
        self._loss_spec = loss_spec
        self._augmented = augmented
        self._takes_ids = _takes_ids(module)

    def method(self, name: str) -> None:
        """Return None for any name, so that no method of the user's module is taken for a training hook."""
        return

    def dataset(self, files: Sequence[Path], *, train: bool) -> Any:
        """Open the stored rows, or for training rebuild the user's Dataset if that augments its items."""
        with blaming("The stored rows cannot be read", "Run again"):
            if train and self._augmented:
                return self._augmented.build()
            return StackedRows(files)

    def step(self, batch: Examples, items: int) -> Values:
        """Return the batch's loss, repeated once for each target that it counts."""
        _, values = self._outputs_and_values(batch)
        return values

    def step_and_tally(self, batch: Examples, items: int) -> tuple[Values, ValueTally]:
        """Run a batch once, and return both its losses and the sums for its metrics."""
        outputs, values = self._outputs_and_values(batch)
        return values, self._tally(outputs.detach(), batch["target"])

    @torch.no_grad()
    def _tally(self, outputs: Tensor, targets: Tensor) -> ValueTally:
        """Tally a batch's loss and metrics.

        Outputs that are not finite give a loss of NaN. A metric that has no function is one of the built-in ones, which
        come from the `usual` tally of classes or numbers.
        """
        if not outputs.isfinite().all():
            return ModuleTally(len(outputs), {"loss": (math.nan, 1)})
        loss_spec = self._loss_spec
        targets = self._loss_spec.shaped(outputs, targets.to(outputs.device))
        loss, labels, count = loss_spec.measure(outputs, targets)
        outputs = outputs.cpu()
        targets = targets.cpu()
        labels = labels.cpu()
        means: dict[str, tuple[Tensor | float, int]] = dict.fromkeys(("loss", *loss_spec.metrics), (0.0, 0))
        means["loss"] = loss, count
        with blaming("set_eval_metric has a function that failed", _ONE_NUMBER):
            for name, metric in loss_spec.metrics.items():
                if isinstance(metric, TopK):
                    means[name] = metric(outputs, labels), int((labels >= 0).sum())
                elif metric:
                    means[name] = metric(outputs, targets), len(outputs)
            sums = {name: (float(mean) * rows if rows else 0.0, rows) for name, (mean, rows) in means.items()}
        usual = loss_spec.usual_tally(outputs, labels) if count else None
        return ModuleTally(len(outputs), sums, usual, loss_spec.has_score)

    def _outputs_and_values(self, batch: Examples) -> tuple[Tensor, Values]:
        """Run the module and the loss on a batch. The mean loss is repeated once for each target that it counts."""
        batch = self.placed(batch)
        if len(batch["inputs"]) == 1:
            blame = blaming("The module failed on a step of one row", _MORE_ROWS)
        else:
            blame = blaming("The module failed on a step", "Fix it")
        with blame:
            outputs = _one_pass(self.module, _typed(batch["inputs"], self._takes_ids)).float()
        with torch.autocast(outputs.device.type, enabled=False), blaming("The loss failed", _ONE_NUMBER):
            loss, _, count = self._loss_spec.measure(outputs, self._loss_spec.shaped(outputs, batch["target"]))
            return outputs, {"loss": loss.view(()).expand(count)}


@torch.no_grad()
def outputs_of(module: nn.Module, inputs: Tensor) -> Tensor:
    """Run the module in evaluation mode, a few rows at a time, and return its outputs on the CPU."""
    device = next(module.eval().parameters()).device
    inputs = _typed(inputs, _takes_ids(module))
    rows = _OUTPUTS_PER_PASS // max(_one_pass(module, inputs[:1].to(device)).numel(), 1)
    parts = inputs.split(min(max(rows, 1), _ROWS_PER_PASS))
    return torch.cat([_one_pass(module, each.to(device)).cpu() for each in parts])


def _one_pass(module: nn.Module, rows: Tensor) -> Tensor:
    """Call the module. In evaluation a lone row is doubled, since a final squeeze() would drop its dimension."""
    is_doubled = len(rows) == 1 and not module.training
    outputs: Tensor = module(torch.cat([rows, rows]) if is_doubled else rows)
    return outputs[:1] if is_doubled else outputs


def _takes_ids(module: nn.Module) -> bool:
    """Whether the module has an embedding, so that integer inputs are ids and must not be cast to floats."""
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())


def _typed(inputs: Tensor, takes_ids: bool) -> Tensor:
    """Cast inputs to float. Integers stay ids for a module with an embedding, and are else amounts, like pixels."""
    return inputs.long() if takes_ids and not inputs.is_floating_point() else inputs.float()
