"""The `predict` of a user's module as a graph: a batch's tensors in, and its output columns out."""

from typing import Any

from torch import Tensor, nn

from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.runtime.trees import leaves_of, mapped


class PredictGraph(nn.Module):
    """`batch` shows where each input goes. An input is named by its place there, as `image` or `input_0`."""

    def __init__(self, learner: ModuleLearner, batch: Any) -> None:
        super().__init__()
        self.learner = learner.eval()
        self._batch = batch

    @staticmethod
    def feeds(batch: Any) -> dict[str, Tensor]:
        named = ((name if name[:1].isalpha() else f"input_{name or 0}", leaf) for name, leaf in leaves_of(batch))
        return {name: leaf for name, leaf in named if isinstance(leaf, Tensor)}

    def outputs(self, batch: Any) -> dict[str, Tensor]:
        return {name: each for name, each in self.learner.predict(batch).items() if isinstance(each, Tensor)}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = iter(inputs)
        return tuple(
            self.outputs(mapped(self._batch, lambda leaf: next(given) if isinstance(leaf, Tensor) else leaf)).values()
        )
