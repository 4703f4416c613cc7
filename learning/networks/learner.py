"""What training needs of a network, be it built from a config or handed over whole."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn, optim
from torch.optim.lr_scheduler import LRScheduler

from shardfit.learning.batching.examples import Examples
from shardfit.learning.metrics.tallies import Tally

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class OwnOptimizers:
    """A network's optimizers and their schedulers. Those that are `stepped` take a step after each update."""

    optimizers: Sequence[optim.Optimizer]
    schedulers: Sequence[LRScheduler]
    stepped: Sequence[LRScheduler]


class Learner(nn.Module):
    """The interface through which training steps and scores a network."""

    # Whether the replicas on one worker may share their parameters' memory while they step together.
    shares_parameters = True

    def forward(self, task: str, examples: Examples) -> Tensor:
        raise NotImplementedError

    def loss(self, task: str, outputs: Tensor, examples: Examples, custom: Loss | None = None) -> Tensor:
        """Compute the mean loss over a batch's targets."""
        raise NotImplementedError

    def infer(self, task: str, examples: Examples) -> Tensor:
        """Compute the outputs without dropout, and return them on the CPU."""
        raise NotImplementedError

    def tally(self, task: str, outputs: Tensor, examples: Examples) -> Tally:
        """Tally the outputs against the examples' targets."""
        raise NotImplementedError

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        """Return the parameters under the names that users know them by."""
        raise NotImplementedError

    def rate_scales(self) -> dict[Tensor, float]:
        """Return a factor on the learning rate, for the parameters that have one."""
        return {}

    def hidden_matrices(self) -> dict[Tensor, int]:
        """Return the weights that Muon steps, each with the number of members whose matrices it holds."""
        return {}

    def own_optimizers(self, steps: int) -> OwnOptimizers | None:
        """Build the network's own optimizers for a run of that many steps, or return None to use the config's."""
        return None

    def own_rate(self, step: int, steps: int) -> float | None:
        """Return a factor on the learning rate at this step, or None to use the config's schedule."""
        return None

    def after_step(self, step: int) -> None:
        """React to an update of the weights. `step` counts a replica's steps in the run, from 0."""

    def changed_state(self) -> dict[str, Tensor]:
        """Return the state that training has changed besides the parameters and buffers that replicas sync."""
        return {}

    def load_changed_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `changed_state` returned."""
