"""A number for each row: its scaling, loss, predictions and tally."""

from typing import ClassVar, Literal, Self

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from shardfit.core.errors import InputError
from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.table_fitting import Moments
from shardfit.learning.metrics.tallies import Floats, NumberTally, Tally
from shardfit.learning.runtime.devices import moved
from shardfit.learning.targets.base import Fitter, Target
from shardfit.learning.targets.row_weights import weighted_mean, weights_of

_TARGET_MARGIN = 0.5


class NumberTarget(Target):
    """A number. The network learns it in standard deviations from the training mean."""

    type: Literal["regression"] = "regression"
    name: str
    mean: float
    deviation: float
    # No prediction lies outside them.
    limits: tuple[float, float] | None = None

    labels: ClassVar[tuple[str, ...]] = ()
    keys: ClassVar[pa.Array] = pa.array(["value"])
    metric_names: ClassVar[list[str]] = ["loss", "rmse", "mae", "r2"]
    onnx_output: ClassVar[str] = "prediction"

    @classmethod
    def fitter(cls, name: str, key: str, inherited: Self | None) -> Fitter:
        return NumberFitter(name, key, inherited)

    def for_scoring(self, values: pa.ChunkedArray) -> Examples:
        return {"target": torch.tensor(values.to_numpy(), dtype=torch.float64)}

    def for_training(self, values: pa.ChunkedArray) -> Examples:
        return {"target": ((self.for_scoring(values)["target"] - self.mean) / self.deviation).float()}

    def decoder(self, *, viterbi: bool) -> Self:
        return self

    def loss(self, outputs: Tensor, examples: Examples) -> Tensor:
        targets = moved(examples["target"], outputs.device)
        if "weight" not in examples:
            return functional.mse_loss(outputs[:, 0], targets)
        return weighted_mean((outputs[:, 0] - targets) ** 2, examples)

    def tally(self, outputs: Tensor, examples: Examples) -> Tally:
        return NumberTally.of(self._unscaled(outputs), examples["target"].numpy(), self.mean, weights_of(examples))

    def predictions(self, outputs: Tensor, examples: Examples) -> dict[str, pa.Array]:
        return {"prediction": pa.array(self._unscaled(outputs))}

    def finish(self, outputs: Tensor) -> Tensor:
        # As tensors, since ONNX would round a plain number to float32.
        deviation, mean, *limits = torch.tensor([self.deviation, self.mean, *(self.limits or ())], dtype=torch.float64)
        values: Tensor = outputs[:, 0].double() * deviation + mean
        return values.clamp(*limits) if limits else values

    def _unscaled(self, outputs: Tensor) -> Floats:
        return self.finish(outputs).numpy()


class NumberFitter(Fitter):
    def __init__(self, name: str, key: str, inherited: NumberTarget | None) -> None:
        self._name, self._key, self._inherited = name, key, inherited
        self._moments = Moments(1)

    def add(self, values: pa.ChunkedArray) -> None:
        self._moments.add(values.to_numpy()[:, None])

    def target(self) -> NumberTarget:
        if self._inherited:
            return self._inherited.model_copy(update={"name": self._name, "limits": self._limits()})
        mean, deviation = self._moments.means[0], self._moments.deviations[0]
        if not deviation:
            raise InputError(
                f"{self._key}.target is {self._name!r}, but every training row has the one value {mean:g}. "
                "Add rows with other values, or name another column."
            )
        return NumberTarget(name=self._name, mean=mean, deviation=deviation, limits=self._limits())

    def _limits(self) -> tuple[float, float]:
        """They leave room for growth, but never for a change of sign."""
        (lowest, highest), (low, high) = (self._moments.limits(0, margin) for margin in (0, _TARGET_MARGIN))
        low, high = max(low, lowest / 2) if lowest >= 0 else low, min(high, highest / 2) if highest <= 0 else high
        inherited = (self._inherited and self._inherited.limits) or ()
        return float(min([low, *inherited])), float(max([high, *inherited]))
