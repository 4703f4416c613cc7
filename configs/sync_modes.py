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


class Dispatch(Enum):
    """When replicas meet."""

    EACH_ROUND = auto()
    EACH_STEP = auto()
    ON_ARRIVAL = auto()


class Settings(Protocol):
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
    """This one is `average`. Any other changes some of it."""

    dispatch = Dispatch.EACH_ROUND
    # The keys of `parallel` that it uses, of those that some mode has no use for.
    keys: tuple[str, ...] = _BY_ROUND
    # How many tensors it keeps in its outer state.
    outer_tensors = 0
    # Whether a replica goes on from its own weights, pulled towards the global ones.
    keeps_own_weights = False
    feeds_errors_back = False

    def step(self, mean: "Tensor", state: OuterState, settings: Settings, at: Update) -> tuple["Tensor", OuterState]:
        """From the replicas' mean move: what to subtract from the weights, and the next state.

        It must work element by element, so that the number of partitions leaves no trace in the bits.
        """
        return mean, {}

    def rounds_per_epoch(self, steps: float, replicas: int) -> float:
        """The default, before rounding up, where each replica takes this many steps in an epoch."""
        return steps / 500


class DiLoCo(SyncMode):
    keys = (*_BY_ROUND, "outer_lr", "outer_momentum")
    outer_tensors = 1

    def step(self, mean: "Tensor", state: OuterState, settings: Settings, at: Update) -> tuple["Tensor", OuterState]:
        momentum = state["momentum"] * settings.outer_momentum + mean if state else mean
        return (momentum * settings.outer_momentum + mean) * settings.outer_lr, {"momentum": momentum}

    def rounds_per_epoch(self, steps: float, replicas: int) -> float:
        # The more replicas, the more outer steps it takes to get as far as one would. A shard keeps 16 steps.
        return max(super().rounds_per_epoch(steps, replicas), min(replicas // 4, int(steps / 16)))


class Elastic(SyncMode):
    keys = (*_BY_ROUND, "moving_rate", "elastic_pull")
    keeps_own_weights = True

    def step(self, mean: "Tensor", state: OuterState, settings: Settings, at: Update) -> tuple["Tensor", OuterState]:
        return mean if at.is_first else mean * settings.moving_rate, {}


class AllReduce(SyncMode):
    dispatch = Dispatch.EACH_STEP
    keys = ("work_load",)
    feeds_errors_back = True


class Async(SyncMode):
    dispatch = Dispatch.ON_ARRIVAL
    keys = ("max_staleness",)

    def step(self, mean: "Tensor", state: OuterState, settings: Settings, at: Update) -> tuple["Tensor", OuterState]:
        # Shards that overlap in time make much the same move, so taking each in full would overshoot.
        return mean / (1 + at.staleness), {}

    def rounds_per_epoch(self, steps: float, replicas: int) -> float:
        # A quick worker can only make up for a slow one if there are shards to spare.
        return steps / 50


SYNC_MODES: dict[str, SyncMode] = {
    "average": SyncMode(),
    "diloco": DiLoCo(),
    "elastic": Elastic(),
    "allreduce": AllReduce(),
    "async": Async(),
}
