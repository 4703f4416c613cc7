"""A number for each row: its scaling, loss, predictions and tally."""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal, Self

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.learning.batching.examples import Examples, row_count
from shardfit.learning.inputs.table_fitting import Moments
from shardfit.learning.metrics.numbers import NumberTally
from shardfit.learning.metrics.quantiles import QuantileTally, Ranges
from shardfit.learning.metrics.tallies import Tally, Tuning
from shardfit.learning.runtime.devices import moved
from shardfit.learning.targets.base import Fitter, Target
from shardfit.learning.targets.row_weights import weighted_mean, weights_of

_TARGET_MARGIN = 0.5
_NOTED_COVERAGE_ERROR = 0.05


class NumberTarget(Target):
    """A number. The network learns it in standard deviations from the training mean."""

    type: Literal["regression"] = "regression"
    name: str
    mean: float
    deviation: float
    # No prediction lies outside them.
    limits: tuple[float, float] | None = None
    # Each has an output after the mean's, and a shift that makes it true on the dev rows.
    quantiles: tuple[float, ...] = ()
    shifts: tuple[float, ...] = ()

    labels: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def fitter(cls, name: str, key: str, inherited: Self | None) -> Fitter:
        return NumberFitter(name, key, inherited)

    @property
    def keys(self) -> pa.Array:
        """The name of each output, the value and then any quantiles, for matching them between models."""
        return pa.array(["value", *self.value_columns[1:]])

    @property
    def value_columns(self) -> list[str]:
        """The names of the output columns if quantiles are predicted too, and otherwise none."""
        if not self.quantiles:
            return []
        return ["prediction", *(f"quantile_{level}" for level in self.quantiles)]

    @property
    def metric_names(self) -> list[str]:
        names = ["loss", "rmse", "mae", "r2"]
        if self.quantiles:
            names.append("pinball")
        return names

    @property
    def onnx_output(self) -> str:
        return "predictions" if self.quantiles else "prediction"

    def as_configured(self, config: Config, task: str) -> Self:
        """Return a copy with the task's quantiles. Their shifts are 0 until they are chosen on the dev rows."""
        levels = config.tasks[task].quantiles
        return self.model_copy(update={"quantiles": levels, "shifts": (0.0,) * len(levels)})

    def check_dev_rows(self, chunks: Iterable[Examples], key: str) -> None:
        """Refuse too few dev rows to calibrate the most extreme quantile: 0.99 takes 99 of them."""
        if not self.quantiles:
            return
        most_extreme = min(self.quantiles, key=lambda level: min(level, 1 - level))
        tail = min(most_extreme, 1 - most_extreme)
        needed = math.ceil(round(1 / tail, 6)) - 1
        rows = sum(map(row_count, chunks))
        if rows < needed:
            raise InputError(
                f"{key}.quantiles has {most_extreme}, which takes {needed:,} dev rows to calibrate, but there are "
                f"{rows:,}. Raise {key}.dev_fraction, add rows, or ask for a less extreme quantile."
            )

    def doubts(self, dev_rows: int, key: str) -> list[str]:
        """Warn if there are so few dev rows that the range between the outer quantiles may be badly calibrated."""
        if len(self.quantiles) < 2 or not dev_rows:
            return []
        share = self.quantiles[-1] - self.quantiles[0]
        error = 2 * math.sqrt(share * (1 - share) / dev_rows)
        if error <= _NOTED_COVERAGE_ERROR:
            return []
        return [
            f"With {dev_rows:,} dev rows, the range that is to hold {share:.0%} of the targets may be off by "
            f"{100 * error:.0f} points. Raise {key}.dev_fraction, or add rows."
        ]

    @property
    def is_tuned_on_dev(self) -> bool:
        """Whether it has quantiles, whose shifts are chosen on the dev rows."""
        return bool(self.quantiles)

    def tuned(self, tuning: Tuning) -> Self:
        """Return a copy with the shift of each quantile that was chosen on the dev rows."""
        return self.model_copy(update={"shifts": tuning})

    def metrics_unlike(self, other: Target) -> tuple[str, ...]:
        """Name the metrics that cannot be compared with the other target's, if it predicts other quantiles."""
        return () if self.value_columns == other.value_columns else ("pinball", "coverage")

    def for_scoring(self, values: pa.ChunkedArray) -> Examples:
        """Encode the targets in their own unit, in float64."""
        return {"target": torch.tensor(values.to_numpy(), dtype=torch.float64)}

    def for_training(self, values: pa.ChunkedArray) -> Examples:
        """Encode the targets in standard deviations from the training mean."""
        return {"target": ((self.for_scoring(values)["target"] - self.mean) / self.deviation).float()}

    def decoder(self, *, viterbi: bool) -> Self:
        """Return the target itself, which has the loss, tally and predictions, and no weights to train."""
        return self

    def loss(self, outputs: Tensor, examples: Examples) -> Tensor:
        """Compute the squared error of the first output, plus the pinball loss of any quantiles, as a weighted mean."""
        targets = moved(examples["target"], outputs.device)
        if not self.quantiles and "weight" not in examples:
            return functional.mse_loss(outputs[:, 0], targets)
        losses = (outputs[:, 0] - targets) ** 2
        if self.quantiles:
            above = targets[:, None] - outputs[:, 1:]
            levels = moved(torch.tensor(self.quantiles), outputs.device)
            losses = losses + torch.maximum(levels * above, (levels - 1) * above).mean(dim=1)
        return weighted_mean(losses, examples)

    def tally(self, outputs: Tensor, examples: Examples) -> Tally:
        """Gather the sums for the metrics in the target's own unit, and keep the raw quantiles if there are any."""
        values = self._unscaled(outputs)
        targets = examples["target"].numpy()
        weights = weights_of(examples)
        plain = NumberTally.of(self._within_limits(values[:, 0]).numpy(), targets, self.mean, weights)
        if not self.quantiles:
            return plain
        ranges = Ranges(self.quantiles, self.shifts, self.limits or (-math.inf, math.inf))
        return QuantileTally(**vars(plain), ranges=ranges, parts=((values[:, 1:].numpy(), targets, weights),))

    def predictions(self, outputs: Tensor, examples: Examples) -> dict[str, pa.Array]:
        """Make the column `prediction`, and a column for each quantile."""
        columns = self.finish(outputs).reshape(-1, self.outputs).numpy().T
        return dict(zip(self.value_columns or ["prediction"], map(pa.array, columns), strict=True))

    def finish(self, outputs: Tensor) -> Tensor:
        """Turn the outputs into predictions in the target's unit and limits, with any quantiles shifted and sorted."""
        values = self._unscaled(outputs)
        if not self.quantiles:
            return self._within_limits(values[:, 0])
        bounds = (values[:, 1:] + _doubles(self.shifts)).sort(dim=1).values
        return self._within_limits(torch.cat([values[:, :1], bounds], dim=1))

    def _unscaled(self, outputs: Tensor) -> Tensor:
        """Turn outputs in standard deviations from the mean back into the target's own unit."""
        deviation, mean = _doubles([self.deviation, self.mean])
        values: Tensor = outputs.double() * deviation + mean
        return values

    def _within_limits(self, values: Tensor) -> Tensor:
        return values.clamp(*_doubles(self.limits)) if self.limits else values


def _doubles(values: Sequence[float]) -> Tensor:
    """Make a float64 tensor of constants, since ONNX would round a plain number to float32."""
    return torch.tensor(values, dtype=torch.float64)


class NumberFitter(Fitter):
    """Learns the mean, the deviation and the limits of a target that is a number."""

    def __init__(self, name: str, key: str, inherited: NumberTarget | None) -> None:
        self._name = name
        self._key = key
        self._inherited = inherited
        self._moments = Moments(1)

    def add(self, values: pa.ChunkedArray) -> None:
        self._moments.add(values.to_numpy()[:, None])

    def target(self) -> NumberTarget:
        """Build the target from the values' mean and deviation, and refuse a constant one.

        A warm start keeps the earlier model's scaling, which its weights were trained on, and only widens the limits.
        """
        if self._inherited:
            return self._inherited.model_copy(update={"name": self._name, "limits": self._limits()})
        mean = self._moments.means[0]
        deviation = self._moments.deviations[0]
        if not deviation:
            raise InputError(
                f"{self._key}.target is {self._name!r}, but every training row has the one value {mean:g}. "
                "Add rows with other values, or name another column."
            )
        return NumberTarget(name=self._name, mean=mean, deviation=deviation, limits=self._limits())

    def _limits(self) -> tuple[float, float]:
        """Choose the limits of predictions, which leave room for growth but never for a change of sign."""
        lowest, highest = self._moments.limits(0, margin=0)
        low, high = self._moments.limits(0, _TARGET_MARGIN)
        if lowest >= 0:
            low = max(low, lowest / 2)
        if highest <= 0:
            high = min(high, highest / 2)
        if self._inherited and self._inherited.limits:
            low = min(low, *self._inherited.limits)
            high = max(high, *self._inherited.limits)
        return float(low), float(high)
