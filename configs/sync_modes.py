"""What each value of `parallel.sync` means. A new mode is a `SyncMode`, and an entry in `SYNC_MODES`.

This module is plain arithmetic, so that checking a config does not wait for PyTorch to import.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

OuterState = dict[str, "Tensor"]
"""What a mode keeps between rounds, each tensor as long as the partition."""

_BY_ROUND = ("average_optimizer_state", "drop_stragglers", "work_load")
_MOST_STEPS_PER_SHARD = 500
_MOST_STEPS_PER_ASYNC_SHARD = 50
_FEWEST_STEPS_PER_DILOCO_SHARD = 16
_REPLICAS_PER_DILOCO_ROUND = 4


class Dispatch(Enum):
    """When the replicas' work is combined."""

    EACH_ROUND = auto()
    EACH_STEP = auto()
    ON_ARRIVAL = auto()


class OuterSettings(Protocol):
    """The keys of `parallel` that the built-in modes read."""

    @property
    def outer_lr(self) -> float: ...
    @property
    def outer_momentum(self) -> float: ...
    @property
    def moving_rate(self) -> float: ...


@dataclass(frozen=True)
class Update:
    """One update of the global weights. `staleness` counts the updates since its replica started."""

    is_first: bool = False
    staleness: int = 0


class SyncMode:
    """The mode `average`, and the base of all others."""

    dispatch = Dispatch.EACH_ROUND
    # The keys of `parallel` that it uses, of those that some mode has no use for.
    keys: tuple[str, ...] = _BY_ROUND
    # How many tensors it keeps in its outer state.
    outer_tensors = 0
    # Whether a replica goes on from its own weights, pulled towards the global ones.
    keeps_own_weights = False
    feeds_errors_back = False

    def step(
        self, mean: "Tensor", state: OuterState, settings: OuterSettings, at: Update
    ) -> tuple["Tensor", OuterState]:
        """Turn the replicas' mean change into what to subtract from the global weights, and the next state.

        `state` is what the mode carries between updates, such as momentum. Plain averaging has none, and takes the mean
        as it is. An override must work element by element, so that the result is the same however the weights are
        partitioned.
        """
        return mean, {}

    def rounds_per_epoch(self, steps: float, replicas: int) -> float:
        """Return the default number of rounds, before rounding up, where each replica takes `steps` in an epoch."""
        return steps / _MOST_STEPS_PER_SHARD


class DiLoCo(SyncMode):
    """Treats the mean move as a gradient, and takes a Nesterov step."""

    keys = (*_BY_ROUND, "outer_lr", "outer_momentum")
    outer_tensors = 1

    def step(
        self, mean: "Tensor", state: OuterState, settings: OuterSettings, at: Update
    ) -> tuple["Tensor", OuterState]:
        """Take a step of SGD with Nesterov momentum on the replicas' mean move, and return it with the new momentum."""
        momentum = mean
        if state:
            momentum = state["momentum"] * settings.outer_momentum + mean
        nesterov = momentum * settings.outer_momentum + mean
        return nesterov * settings.outer_lr, {"momentum": momentum}

    def rounds_per_epoch(self, steps: float, replicas: int) -> float:
        """Return the default number of rounds in an epoch: more for more replicas, if shards stay long enough."""
        # The more replicas, the more outer steps it takes to get as far as one would.
        wanted = min(replicas // _REPLICAS_PER_DILOCO_ROUND, int(steps / _FEWEST_STEPS_PER_DILOCO_SHARD))
        return max(super().rounds_per_epoch(steps, replicas), wanted)


class Elastic(SyncMode):
    """Elastic averaging: each replica keeps its own weights, and the global ones move towards their mean."""

    keys = (*_BY_ROUND, "moving_rate", "elastic_pull")
    keeps_own_weights = True

    def step(
        self, mean: "Tensor", state: OuterState, settings: OuterSettings, at: Update
    ) -> tuple["Tensor", OuterState]:
        """Move the global weights `moving_rate` of the way to the replicas' mean, and all the way in round 1."""
        if at.is_first:
            return mean, {}
        return mean * settings.moving_rate, {}


class AllReduceMode(SyncMode):
    """Combines the gradients at every step."""

    dispatch = Dispatch.EACH_STEP
    keys = ("work_load",)
    feeds_errors_back = True


class Async(SyncMode):
    """Applies each shard's move as it arrives."""

    dispatch = Dispatch.ON_ARRIVAL
    keys = ("max_staleness",)

    def step(
        self, mean: "Tensor", state: OuterState, settings: OuterSettings, at: Update
    ) -> tuple["Tensor", OuterState]:
        """Scale a shard's move down by the number of updates that came while it trained."""
        # Shards that overlap in time make much the same move, so taking each in full would overshoot.
        return mean / (1 + at.staleness), {}

    def rounds_per_epoch(self, steps: float, replicas: int) -> float:
        """Return the default number of rounds in an epoch, for shorter shards than other modes have."""
        # A quick worker can only make up for a slow one if there are shards to spare.
        return steps / _MOST_STEPS_PER_ASYNC_SHARD


SYNC_MODES: dict[str, SyncMode] = {
    "average": SyncMode(),
    "diloco": DiLoCo(),
    "elastic": Elastic(),
    "allreduce": AllReduceMode(),
    "async": Async(),
}
