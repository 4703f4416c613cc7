"""What training needs of a network, be it built from a config or handed over whole."""

from collections.abc import Callable

from torch import Tensor, nn

from shardfit.learning.batching.examples import Examples
from shardfit.learning.metrics.tallies import Tally

Loss = Callable[[Tensor, Tensor], Tensor]


class Learner(nn.Module):
    def forward(self, task: str, examples: Examples) -> Tensor:
        raise NotImplementedError

    def loss(self, task: str, outputs: Tensor, examples: Examples, custom: Loss | None = None) -> Tensor:
        """The mean loss over a batch's targets."""
        raise NotImplementedError

    def infer(self, task: str, examples: Examples) -> Tensor:
        """Outputs on the CPU, without dropout."""
        raise NotImplementedError

    def tally(self, task: str, outputs: Tensor, examples: Examples) -> Tally:
        raise NotImplementedError

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        """The parameters under the names that users know them by."""
        raise NotImplementedError

    def rate_scales(self) -> dict[Tensor, float]:
        """The share of the learning rate, for parameters that do not take it as it is."""
        return {}
