"""A network with members while it trains: each has its own loss, and what is scored and saved is a weight average."""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardfit.configs.schema import ModelConfig
from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.table_embeddings import MemberInput
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.networks.learner import Loss
from shardfit.learning.networks.members import MemberLinear
from shardfit.learning.networks.network import Factory, Network
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.sync.partitions import trainable, views_of

# The average looks back over about this fraction of the steps so far, so it suits a run of any length.
_AVERAGED_PART = 5
# A bin learns with its neighbours, but a category has only its own rows, and would soon know them by heart.
_NUMBER_RATE_SCALE = 4.0
_CATEGORY_RATE_SCALE = 0.5
# Scales that move quickly silence the columns that say nothing, before the layers learn their noise.
_SCALE_RATE_SCALE = 15.0
# Text columns learn at the rate that they have beside a plain network.
_TEXT_RATE_SCALE = 1 / 3


class Ensemble(Network):
    """A network of several members, with a moving average of its weights.

    The average is a buffer, so it travels in the flat vector and takes the replicas' plain mean.
    """

    average: Tensor

    def __init__(self, tasks: Mapping[str, TaskSchema], config: ModelConfig, factory: Factory | None = None) -> None:
        super().__init__(tasks, config, factory)
        self.register_buffer("average", torch.cat([each.detach().flatten() for each in trainable(self)]))

    def loss(self, task: str, outputs: Tensor, examples: Examples, custom: Loss | None = None) -> Tensor:
        """Average the loss over the members, each of which is fitted to the targets by itself."""
        if outputs.ndim == 3:
            members = len(outputs)
            # Each member's outputs get a copy of the rows. Dotted names are of variable-length inputs, not needed here.
            examples = {name: torch.cat([each] * members) for name, each in examples.items() if "." not in name}
        return super().loss(task, outputs.flatten(0, -2), examples, custom)

    def tally(self, task: str, outputs: Tensor, examples: Examples) -> Tally:
        """Tally the outputs against the targets, after averaging the members' outputs if each has its own."""
        return super().tally(task, outputs.mean(dim=0) if outputs.ndim == 3 else outputs, examples)

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        """Move the average toward the weights. The first step replaces it, so a warm start need not set it."""
        for parameter, average in self._averages():
            average.lerp_(parameter, _AVERAGED_PART / (step + _AVERAGED_PART))

    def infer(self, task: str, examples: Examples) -> Tensor:
        """Infer with the averaged weights, and then put the trained ones back."""
        own = [each.data for each in trainable(self)]
        self._take_average()
        try:
            return super().infer(task, examples)
        finally:
            for parameter, values in zip(trainable(self), own, strict=True):
                parameter.data = values

    def settle(self) -> None:
        """Replace the weights with their moving average for good, and drop that buffer, before the model is saved."""
        self._take_average()
        del self.average

    def rate_scales(self) -> dict[Tensor, float]:
        """Return the factors on the learning rate, with those for the input scales, embeddings and text layers."""
        scales = super().rate_scales()
        for inputs in self.modules():
            if not isinstance(inputs, MemberInput):
                continue
            scales[inputs.scales] = _SCALE_RATE_SCALE
            if inputs.numbers is not None:
                scales |= dict.fromkeys(inputs.numbers.parameters(), _NUMBER_RATE_SCALE)
            if inputs.embeddings is not None:
                scales |= dict.fromkeys(inputs.embeddings.parameters(), _CATEGORY_RATE_SCALE)
        for task in self.tasks:
            texts = self.layers_of(task).texts
            if texts is not None:
                scales |= {each: scales.get(each, 1.0) * _TEXT_RATE_SCALE for each in texts.parameters()}
        return scales

    def hidden_matrices(self) -> dict[Tensor, int]:
        """Return the shared hidden weights, which the Muon optimizer steps, each with its number of members."""
        return {each.weight: each.members for each in self.shared.trunk if isinstance(each, MemberLinear)}

    def _averages(self) -> list[tuple[Tensor, Tensor]]:
        """Pair each parameter with its part of the average."""
        parameters = trainable(self)
        return list(zip(parameters, views_of(self.average, parameters), strict=True))

    def _take_average(self) -> None:
        """Put a copy of its moving average in the place of each parameter's values."""
        for parameter, average in self._averages():
            # The copy is aligned as a loaded model's weights are, and so rounds alike.
            parameter.data = average.clone()
