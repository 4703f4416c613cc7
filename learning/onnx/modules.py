"""The `predict` of a user's module as a graph: a batch's tensors in, and its output columns out."""

from typing import Any

from torch import Tensor, nn

from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.runtime.trees import leaves_of, mapped


class PredictGraph(nn.Module):
    """A module's `predict`, ready for export. `batch` is an example, which shows where each input goes."""

    def __init__(self, learner: ModuleLearner, batch: Any) -> None:
        super().__init__()
        self.learner = learner.eval()
        self._batch = batch

    @staticmethod
    def feeds(batch: Any) -> dict[str, Tensor]:
        """Name the batch's tensors by their places in it, as `image` or `input_0`."""
        feeds = {}
        for path, leaf in leaves_of(batch):
            if isinstance(leaf, Tensor):
                name = path if path[:1].isalpha() else f"input_{path or 0}"
                feeds[name] = leaf
        return feeds

    def outputs(self, batch: Any) -> dict[str, Tensor]:
        """Call the module's `predict`, and keep the output columns that are tensors."""
        return {name: each for name, each in self.learner.predict(batch).items() if isinstance(each, Tensor)}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Put the input tensors in the places of those in the example batch, and return the predicted tensors."""
        given = iter(inputs)
        batch = mapped(self._batch, lambda leaf: next(given) if isinstance(leaf, Tensor) else leaf)
        return tuple(self.outputs(batch).values())
