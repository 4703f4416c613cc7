"""A user's module as a network that training can step: what its targets mean, its loss and its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardfit.learning.batching.examples import Examples
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.modules.metrics import (
    CLASS_METRICS,
    NUMBER_METRICS,
    Metric,
    ModuleTally,
    class_tally,
    number_tally,
)
from shardfit.learning.networks.learner import Learner, Loss

_ROWS_PER_PASS = 256


@dataclass(frozen=True)
class Goal:
    """Targets that only the user's own loss and metrics understand. A metric that maps to None is built in."""

    loss: Loss
    metrics: Mapping[str, Metric | None] = field(default_factory=dict)
    # The mean of the training targets.
    centre: float = 0.0

    offered: ClassVar[tuple[str, ...]] = ("loss",)

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The targets as the loss takes them."""
        return targets if targets.is_floating_point() else targets.long()

    def usual_tally(self, outputs: Tensor, targets: Tensor) -> Tally | None:
        return None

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
        return self.loss is functional.cross_entropy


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


class ModuleNetwork(Learner):
    def __init__(self, module: nn.Module, goal: Goal) -> None:
        super().__init__()
        self.module, self._goal, self._takes_ids = module, goal, _takes_ids(module)
        self._loss_device = torch.device("cpu")

    def forward(self, task: str, examples: Examples) -> Tensor:
        outputs: Tensor = self.module(_typed(examples["inputs"], self._takes_ids))
        return outputs

    def loss(self, task: str, outputs: Tensor, examples: Examples, custom: Loss | None = None) -> Tensor:
        loss = self._goal.loss
        if isinstance(loss, nn.Module) and outputs.device != self._loss_device:
            loss.to(outputs.device)
            self._loss_device = outputs.device
        return loss(outputs, self._goal.shaped(outputs, examples["target"]))

    def infer(self, task: str, examples: Examples) -> Tensor:
        return outputs_of(self.module, examples["inputs"])

    def tally(self, task: str, outputs: Tensor, examples: Examples) -> Tally:
        goal, rows = self._goal, len(outputs)
        targets = goal.shaped(outputs, examples["target"])
        means = {name: metric(outputs, targets) for name, metric in goal.metrics.items() if metric}
        sums = {
            name: float(mean) * rows for name, mean in ({"loss": self.loss(task, outputs, examples)} | means).items()
        }
        return ModuleTally(rows, ("loss", *goal.metrics), sums, goal.usual_tally(outputs, targets), goal.has_score)

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        return dict(self.module.named_parameters())


@torch.no_grad()
def outputs_of(module: nn.Module, inputs: Tensor) -> Tensor:
    """In evaluation mode, a few rows at a time, and on the CPU wherever the module is."""
    device, takes_ids = next(module.parameters()).device, _takes_ids(module)
    module.eval()

    def one_pass(rows: Tensor) -> Tensor:
        # A lone row goes in twice, since a module that ends in squeeze() would lose the dimension of the rows.
        if len(rows) == 1:
            return one_pass(torch.cat([rows, rows]))[:1]
        outputs: Tensor = module(_typed(rows.to(device), takes_ids))
        return outputs.cpu()

    return torch.cat(list(map(one_pass, inputs.split(_ROWS_PER_PASS))))


def _takes_ids(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())


def _typed(inputs: Tensor, takes_ids: bool) -> Tensor:
    """Integers are ids for a module with an embedding, and else amounts, such as pixels."""
    return inputs.long() if takes_ids and not inputs.is_floating_point() else inputs.float()
