"""What a task predicts. Each kind of target knows its encoding, loss, predictions and tally."""

import re
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional

from shardfit.configs.errors import InputError, listed
from shardfit.learning.devices import moved
from shardfit.learning.examples import Examples
from shardfit.learning.fitting import Moments
from shardfit.learning.levels import MOST_LEVELS, LevelCounts
from shardfit.learning.metrics import ClassTally, Floats, NumberTally, Tally
from shardfit.learning.records import Record
from shardfit.learning.seeds import derive_seed
from shardfit.learning.spelling import canonical, lists_of_labels, look_alikes, spelt_as

_TARGET_MARGIN = 0.5


class ClassTarget(Record):
    """One of a fixed set of labels, each spelt as the training data first spelt it."""

    type: Literal["classification"] = "classification"
    name: str
    labels: tuple[str, ...]

    @property
    def outputs(self) -> int:
        return len(self.labels)

    @property
    def metric_names(self) -> list[str]:
        return ["loss", "accuracy", "f1", *(["auc"] if len(self.labels) == 2 else [])]

    @cached_property
    def keys(self) -> pa.Array:
        return canonical(pa.array(self.labels, pa.string()))

    @cached_property
    def _typed_labels(self) -> pa.Array:
        """Whole numbers and booleans come back as such, so that they compare equal to a frame's column."""
        if all(re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0+)?", label) for label in self.labels):
            return self.keys.cast(pa.int64())
        return self.keys.cast(pa.bool_()) if self.keys.to_pylist() == ["false", "true"] else self._written

    @cached_property
    def _written(self) -> pa.Array:
        return pa.array(self.labels, pa.string())

    def unseen(self, values: pa.ChunkedArray) -> tuple[int, list[str]]:
        """How many labels the rows have, and those that are no training label."""
        known = pc.is_in(spelt_as(values.combine_chunks(), self._written), self._written)
        return len(values), list(values.filter(pc.invert(known)).to_pylist())

    def for_scoring(self, values: pa.ChunkedArray) -> Examples:
        return {"target": label_ids(spelt_as(values.combine_chunks(), self._written), self._written)}

    def for_training(self, values: pa.ChunkedArray) -> Examples:
        return self.for_scoring(values)

    def decoder(self, *, viterbi: bool) -> Self:
        return self

    def loss(self, outputs: Tensor, examples: Examples) -> Tensor:
        return functional.cross_entropy(outputs, moved(examples["target"], outputs.device))

    def tally(self, outputs: Tensor, examples: Examples) -> Tally:
        return ClassTally.of(_probabilities(outputs), examples["target"].numpy())

    def predictions(self, outputs: Tensor, examples: Examples) -> dict[str, pa.Array]:
        probabilities = _probabilities(outputs)
        names = [f"probability_{label}" for label in self._typed_labels.cast(pa.string()).to_pylist()]
        columns = dict(zip(names, map(pa.array, probabilities.T), strict=True))
        return {"prediction": self._typed_labels.take(probabilities.argmax(axis=1)), **columns}


class NumberTarget(Record):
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

    @property
    def outputs(self) -> int:
        return 1

    def unseen(self, values: pa.ChunkedArray) -> tuple[int, list[str]]:
        return len(values), []

    def for_scoring(self, values: pa.ChunkedArray) -> Examples:
        return {"target": torch.tensor(values.to_numpy(), dtype=torch.float64)}

    def for_training(self, values: pa.ChunkedArray) -> Examples:
        return {"target": ((self.for_scoring(values)["target"] - self.mean) / self.deviation).float()}

    def decoder(self, *, viterbi: bool) -> Self:
        return self

    def loss(self, outputs: Tensor, examples: Examples) -> Tensor:
        return functional.mse_loss(outputs[:, 0], examples["target"])

    def tally(self, outputs: Tensor, examples: Examples) -> Tally:
        return NumberTally.of(self._unscaled(outputs), examples["target"].numpy(), self.mean)

    def predictions(self, outputs: Tensor, examples: Examples) -> dict[str, pa.Array]:
        return {"prediction": pa.array(self._unscaled(outputs))}

    def in_units(self, outputs: Tensor) -> Tensor:
        # As tensors, since ONNX would round a plain number to float32.
        deviation, mean, *limits = torch.tensor([self.deviation, self.mean, *(self.limits or ())], dtype=torch.float64)
        values: Tensor = outputs[:, 0].double() * deviation + mean
        return values.clamp(*limits) if limits else values

    def _unscaled(self, outputs: Tensor) -> Floats:
        return self.in_units(outputs).numpy()


class ClassFitter:
    def __init__(self, name: str, key: str, inherited: ClassTarget | None) -> None:
        self._name, self._key, self._inherited = name, key, inherited.labels if inherited else ()
        self._levels = LevelCounts()

    def add(self, values: pa.ChunkedArray) -> None:
        self._levels.add(values)

    def target(self) -> ClassTarget:
        written = [*self._inherited, *self._levels.counts]
        if len(written) > MOST_LEVELS or self._levels.rarely_repeats:
            raise InputError(
                f"{self._key}.target is {self._name!r}, whose values are too varied to be classes: "
                f"{listed(written, 4)}. Classes must repeat, and the limit is {MOST_LEVELS:,}. Set {self._key}.type "
                "to regression if they are amounts, or name another column."
            )
        if lists := lists_of_labels(written):
            raise InputError(
                f"{self._key}.target is {self._name!r}, whose values {listed(lists, 3)} each list several classes, "
                "but a row has one. Keep one in each row, or join them with another sign, as in 3+17, to make each "
                "combination a class."
            )
        spellings: dict[str, str] = {}
        for key, spelling in zip(canonical(pa.array(written, pa.string())).to_pylist(), written, strict=True):
            spellings.setdefault(key, spelling)
        if len(spellings) < 2:
            raise InputError(
                f"{self._key}.target is {self._name!r}, but every training row has the one class "
                f"{written[0]!r}. Add rows of another class, or name another column."
            )
        return ClassTarget(name=self._name, labels=tuple(spellings[key] for key in sorted(spellings)))

    def likely_slips(self) -> dict[str, str]:
        """Classes that may be another one mistyped, each with that other one."""
        return look_alikes(canonical(pa.array(self._levels.commonest(), pa.string())).to_pylist())


class NumberFitter:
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


def label_ids(labels: pa.Array, known: pa.Array) -> Tensor:
    """Each label's position. An unseen label gets a negative id of its own, the same in every process."""
    encoded = pc.dictionary_encode(labels)
    positions = pc.index_in(encoded.dictionary, known).to_pylist()
    ids = [
        -1 - derive_seed(label) // 2 if position is None else position
        for label, position in zip(encoded.dictionary.to_pylist(), positions, strict=True)
    ]
    return torch.from_numpy(np.array(ids, dtype=np.int64)[encoded.indices.to_numpy()])


def _probabilities(outputs: Tensor) -> Floats:
    return outputs.double().softmax(dim=1).numpy()
