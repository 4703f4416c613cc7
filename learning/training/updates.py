"""From a step's gradient to new weights: clipping, penalties, the optimizers, and the bound on norms."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shardfit.configs.training import TrainingConfig
from shardfit.learning.networks.learner import Learner
from shardfit.learning.sync.partitions import views_of
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.optimizers import build_segments, rate_share


class Updater:
    """A parameter that a step did not reach is left exactly as it is."""

    def __init__(self, network: Learner, training: TrainingConfig, state: Mapping[str, Tensor]) -> None:
        self.segments = build_segments(network, training, state)
        self._training = training
        self._pull, self._anchors = 0.0, dict[Tensor, Tensor]()

    def pull_towards(self, weights: Tensor, strength: float) -> None:
        """From now on, a gradient gains `strength` times the parameter's distance from these flat weights."""
        parameters = self.segments.parameters
        self._pull = strength
        self._anchors = dict(zip(parameters, views_of(weights.to(parameters[0].device), parameters), strict=True))

    @torch.no_grad()
    def apply(self, context: TrainingContext, epochs_done: float) -> None:
        training = self._training
        reached = {each: each.grad for each in self.segments.parameters if each.grad is not None}
        if training.clip_value:
            nn.utils.clip_grad_value_(list(reached), training.clip_value)
        if training.clip_norm and reached:
            scale = (training.clip_norm / nn.utils.get_total_norm(list(reached.values()))).clamp_max(1)
            for gradient in reached.values():
                gradient.mul_(scale)
        for parameter, gradient in reached.items():
            self._penalize(parameter, gradient)
        share = rate_share(training, epochs_done)
        for optimizer in self.segments.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["base_rate"] * share * group["rate_scale"]
        context.update(self.segments)
        if training.max_norm:
            for weights in filter(_is_weight, reached):
                weights.renorm_(2, 0, training.max_norm)

    def _penalize(self, parameter: Tensor, gradient: Tensor) -> None:
        if self._pull:
            gradient.add_(parameter - self._anchors[parameter], alpha=self._pull)
        if self._training.l1 and _is_weight(parameter):
            gradient.add_(parameter.sign(), alpha=self._training.l1)
        if self._training.l2 and _is_weight(parameter):
            gradient.add_(parameter, alpha=self._training.l2)


def _is_weight(parameter: Tensor) -> bool:
    """Biases and the gains of normalising layers have one dimension."""
    return parameter.ndim > 1
