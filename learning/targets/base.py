"""What a kind of target must have. To add one, subclass `Target`, and pair it with inputs in `TASK_TYPES`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, Self

import pyarrow as pa
import torch
from torch import Tensor

from shardfit.configs.schema import Config
from shardfit.core.records import Record
from shardfit.learning.batching.examples import Examples
from shardfit.learning.metrics.tallies import Tally, Tuning


class Decoder(Protocol):
    """From the outputs of a task's head. If it is a module, its parameters are trained too."""

    def loss(self, outputs: Tensor, examples: Examples) -> Tensor: ...
    def tally(self, outputs: Tensor, examples: Examples) -> Tally: ...
    def predictions(self, outputs: Tensor, examples: Examples) -> dict[str, pa.Array]: ...


class Fitter:
    """Learns a target from the values of the column `name`. `key` is the task's, for messages."""

    def __init__(self, name: str, key: str, inherited: Any) -> None:
        raise NotImplementedError

    def add(self, values: pa.ChunkedArray) -> None:
        raise NotImplementedError

    def target(self) -> "Target":
        raise NotImplementedError

    def likely_typos(self) -> dict[str, str]:
        """Labels that may be another one mistyped, each with that other one."""
        return {}

    def notices(self) -> list[str]:
        """What else the user should hear of the values."""
        return []


class Target(Record):
    """What was learnt about a task's target. Its fields are stored with the model."""

    if TYPE_CHECKING:

        @property
        def onnx_output(self) -> str:
            """The name of what `finish` returns."""

        @property
        def labels(self) -> tuple[str, ...]:
            """Empty for a number."""

        @property
        def keys(self) -> pa.Array:
            """What each output stands for, by which a warm start matches them."""

        @property
        def metric_names(self) -> list[str]: ...

    @classmethod
    def fitter(cls, name: str, key: str, inherited: Self | None) -> Fitter:
        raise NotImplementedError

    def as_configured(self, config: Config, task: str) -> Self:
        """With what that task's settings ask of it, once it is fitted."""
        return self

    def check_dev_rows(self, chunks: Iterable[Examples], key: str) -> None:
        """Refuse dev rows that it cannot be tuned on. `key` is the task's."""

    def doubts(self, dev_rows: int, key: str) -> list[str]:
        """Sentences on what so many dev rows leave unsure."""
        return []

    @property
    def is_tuned_on_dev(self) -> bool:
        """If so, a refitted model would take over what was only true of the one before it."""
        return False

    def tuned(self, tuning: Tuning) -> Self:
        """Under the `best_tuning` of its tally."""
        return self

    def metrics_unlike(self, other: "Target") -> tuple[str, ...]:
        """The metrics that mean something else for the other, and so cannot be compared."""
        return ()

    @property
    def value_columns(self) -> list[str]:
        """The columns of a prediction that is several numbers."""
        return []

    @property
    def threshold_setting(self) -> object:
        """The goal or the number that it was given, if any."""
        return None

    def thresholds(self) -> dict[str, float]:
        """The labels that are predicted from some probability up, each with that probability."""
        return {}

    @property
    def outputs(self) -> int:
        return len(self.keys)

    @property
    def cells_per_row(self) -> int:
        """How many numbers an encoded target takes."""
        return 1

    def unseen(self, values: pa.ChunkedArray) -> tuple[int, list[str]]:
        """How many labels the rows have, and those that are no training label."""
        return len(values), []

    def for_scoring(self, values: pa.ChunkedArray) -> Examples:
        raise NotImplementedError

    def for_training(self, values: pa.ChunkedArray) -> Examples:
        return self.for_scoring(values)

    def decoder(self, *, viterbi: bool) -> Decoder:
        raise NotImplementedError

    def first_outputs(self) -> Tensor:
        """What to start from, for layers that would be slow to learn a constant."""
        return torch.zeros(self.outputs)

    def finish(self, outputs: Tensor) -> Tensor:
        """What an exported graph returns for these outputs."""
        return outputs
