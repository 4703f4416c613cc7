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
    """Turns the outputs of a task's head into a loss, a tally and predictions. If it is a module, it is trained too."""

    def loss(self, outputs: Tensor, examples: Examples) -> Tensor:
        """Compute the training loss of a batch's outputs against its targets."""

    def tally(self, outputs: Tensor, examples: Examples) -> Tally:
        """Gather a batch's sums and counts, which add up over batches and then give the metrics."""

    def predictions(self, outputs: Tensor, examples: Examples) -> dict[str, pa.Array]:
        """Turn a batch's outputs into the columns that a user gets, such as `prediction`, by name."""


class Fitter:
    """Learns a target from the values of the column `name`. `key` is the task's, for messages."""

    def __init__(self, name: str, key: str, inherited: Any) -> None:
        raise NotImplementedError

    def add(self, values: pa.ChunkedArray) -> None:
        """Take in a block of the training values."""
        raise NotImplementedError

    def target(self) -> "Target":
        """Build the target from the values added, or raise an `InputError` if they cannot be learnt."""
        raise NotImplementedError

    def likely_typos(self) -> dict[str, str]:
        """Map each label that may be another one mistyped to that other one."""
        return {}

    def notices(self) -> list[str]:
        """List what else the user should be told about the values."""
        return []


class Target(Record):
    """What was learnt about a task's target. Its fields are stored with the model."""

    if TYPE_CHECKING:

        @property
        def onnx_output(self) -> str:
            """The name of what `finish` returns."""

        @property
        def labels(self) -> tuple[str, ...]:
            """The labels to choose from. A number has none."""

        @property
        def keys(self) -> pa.Array:
            """What each output stands for, by which a warm start matches them."""

        @property
        def metric_names(self) -> list[str]: ...

    @classmethod
    def fitter(cls, name: str, key: str, inherited: Self | None) -> Fitter:
        """Make the fitter of the column `name`. `inherited` is the target of the model that training starts from."""
        raise NotImplementedError

    def as_configured(self, config: Config, task: str) -> Self:
        """Return the fitted target with the task's settings applied, such as its threshold or quantiles."""
        return self

    def check_dev_rows(self, chunks: Iterable[Examples], key: str) -> None:
        """Refuse dev rows on which the thresholds or quantiles cannot be chosen. `key` names the task in messages."""

    def doubts(self, dev_rows: int, key: str) -> list[str]:
        """Warn of what cannot be tuned reliably on so few dev rows."""
        return []

    @property
    def is_tuned_on_dev(self) -> bool:
        """Whether thresholds or shifts are chosen on the dev rows. They would not hold for a refitted model."""
        return False

    def tuned(self, tuning: Tuning) -> Self:
        """Return a copy with the thresholds or quantile shifts that were chosen on the dev rows."""
        return self

    def metrics_unlike(self, other: "Target") -> tuple[str, ...]:
        """Name the metrics that mean something else for the other target, and so cannot be compared."""
        return ()

    @property
    def value_columns(self) -> list[str]:
        """The columns of a prediction that is several numbers."""
        return []

    @property
    def threshold_setting(self) -> object:
        """The task's `threshold` setting, as a goal or a number, or None if it has none."""
        return None

    def thresholds(self) -> dict[str, float]:
        """Map each label that has a threshold to the least probability at which it is predicted."""
        return {}

    @property
    def outputs(self) -> int:
        """How many outputs the head has."""
        return len(self.keys)

    @property
    def cells_per_row(self) -> int:
        """How many numbers an encoded target takes."""
        return 1

    def unseen(self, values: pa.ChunkedArray) -> tuple[int, list[str]]:
        """Return how many labels the rows have, and those among them that training never saw."""
        return len(values), []

    def for_scoring(self, values: pa.ChunkedArray) -> Examples:
        """Encode the values as the tally needs them."""
        raise NotImplementedError

    def for_training(self, values: pa.ChunkedArray) -> Examples:
        """Encode the values as the loss needs them."""
        return self.for_scoring(values)

    def decoder(self, *, viterbi: bool) -> Decoder:
        """Make the decoder. `viterbi` asks for a CRF, where the target has one."""
        raise NotImplementedError

    def first_outputs(self) -> Tensor:
        """Return the bias to start from, for layers that would be slow to learn a constant."""
        return torch.zeros(self.outputs)

    def finish(self, outputs: Tensor) -> Tensor:
        """Turn the head's outputs into what an exported graph returns."""
        return outputs
