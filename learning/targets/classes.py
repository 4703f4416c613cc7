"""A class for each row: its labels, loss, predictions and tally."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, listed
from shardfit.core.seeds import derive_seed
from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.levels import MOST_LEVELS, LevelCounts
from shardfit.learning.inputs.spelling import canonical, lists_of_labels, look_alikes, spelt_as
from shardfit.learning.metrics.classes import ClassTally, Rule
from shardfit.learning.metrics.goals import Goal
from shardfit.learning.metrics.tallies import Floats, Tally, Tuning
from shardfit.learning.runtime.devices import moved
from shardfit.learning.targets.base import Fitter, Target
from shardfit.learning.targets.row_weights import weighted_mean, weights_of

_TRUE_WORDS = {"true", "yes", "y", "t", "on", "1"}
_FALSE_WORDS = {"false", "no", "n", "f", "off", "0"}
# Nearer to a half, the rarer class might be another one tomorrow.
_LARGEST_RARE_SHARE = 0.4


class ClassTarget(Target):
    """One of a fixed set of labels, each spelt as the training data first spelt it."""

    type: Literal["classification"] = "classification"
    name: str
    labels: tuple[str, ...]
    # Of two labels, the position of the one that precision, recall and the threshold are about. Unset, the second.
    positive: int | None = None
    threshold: float | None = None
    goal: Goal | None = None

    onnx_output: ClassVar[str] = "probabilities"

    @classmethod
    def fitter(cls, name: str, key: str, inherited: Self | None) -> Fitter:
        return ClassFitter(name, key, inherited)

    @property
    def metric_names(self) -> list[str]:
        """The names of the metrics that a tally will give. Only two classes have AUC and average precision."""
        ranked = ["auc", "average_precision"] if len(self.labels) == 2 else []
        return ["loss", "accuracy", "f1", "precision", "recall", *ranked]

    def as_configured(self, config: Config, task: str) -> Self:
        """Return a copy with the task's `positive` and `threshold` settings. Refuse them for over two classes.

        A `threshold` that is a number is kept. One that names a metric becomes the `goal`, for which it is later tuned
        on the dev rows. A task that sets none but is judged by its F1 gets the goal of the best macro F1.
        """
        settings = config.tasks[task]
        key = f"tasks.{task}"
        if len(self.labels) > 2:
            for name in ("threshold", "positive"):
                if getattr(settings, name) is not None:
                    raise InputError(
                        f"{key}.{name} is for two classes, but {self.name!r} has {len(self.labels):,}: "
                        f"{listed(self.labels, 5)}. Remove it, or join classes with {key}.read.labels."
                    )
            return self
        positive = self.positive if settings.positive is None else self._position_of(settings.positive, key)
        if settings.threshold is not None and positive is None:
            raise InputError(
                f"{key}.threshold needs to know which class it flags, and {listed(self.labels)} are about equally "
                f"common. Name one in {key}.positive."
            )
        goal = Goal(metric="macro_f1") if config.implies_a_threshold(task) else Goal.of(settings.threshold)
        return self.model_copy(
            update={"positive": positive, "goal": goal, "threshold": None if goal else settings.threshold}
        )

    def check_dev_rows(self, chunks: Iterable[Examples], key: str) -> None:
        """Refuse dev rows that lack a class, if the user's goal for the threshold has to be met on them."""
        if self.goal is None or self.goal.metric == "macro_f1":
            return
        present = {label for chunk in chunks for label in chunk["target"].unique().tolist()}
        for position, label in enumerate(self.labels):
            if position not in present:
                raise InputError(
                    f"{key}.threshold is chosen on the dev rows, but none of them is {label!r}. Raise "
                    f"{key}.dev_fraction, add such rows, or give the threshold as a number."
                )

    @property
    def is_tuned_on_dev(self) -> bool:
        """Whether the threshold is chosen on the dev rows, to meet a goal."""
        return self.goal is not None

    def tuned(self, tuning: Tuning) -> Self:
        """Return a copy with the threshold and the positive class that were chosen on the dev rows."""
        threshold, positive = tuning
        return self.model_copy(update={"threshold": threshold, "positive": int(positive)})

    def metrics_unlike(self, other: Target) -> tuple[str, ...]:
        """Name the metrics that cannot be compared with the other target's, if its positive class is another."""
        is_alike = isinstance(other, ClassTarget) and self._positive_label == other._positive_label
        return () if is_alike else ("precision", "recall", "average_precision")

    @property
    def threshold_setting(self) -> object:
        return self.goal or self.threshold

    def thresholds(self) -> dict[str, float]:
        """Map the positive label to the probability from which it is predicted, if there is a threshold."""
        return {} if self.threshold is None else {self.labels[self.rule.positive]: self.threshold}

    @property
    def rule(self) -> Rule:
        """The rule that picks a class from the probabilities. The positive class is the second, unless it is set."""
        return Rule(1 if self.positive is None else self.positive, self.threshold, self.goal)

    @property
    def _positive_label(self) -> str | None:
        """The positive one of two labels, or None if there are more."""
        return self.keys[self.rule.positive].as_py() if len(self.labels) == 2 else None

    def _position_of(self, label: str, key: str) -> int:
        """Find the class that `label` names. YAML and spreadsheets have their own spellings of yes, and any will do."""
        position = int(label_ids(spelt_as(pa.array([label]), self._written), self._written))
        if position >= 0:
            return position
        words = [each.lower() for each in self.keys.to_pylist()]
        for synonyms in (_TRUE_WORDS, _FALSE_WORDS):
            alike = synonyms.intersection(words)
            if label.lower() in synonyms and len(alike) == 1:
                return words.index(alike.pop())
        raise InputError(f"{key}.positive is {label!r}, but the classes are {listed(self.labels)}. Name one of them.")

    @cached_property
    def keys(self) -> pa.Array:
        """The labels in their canonical spelling, in which 1.0 is 1, for matching them between models."""
        return canonical(pa.array(self.labels, pa.string()))

    @cached_property
    def _typed_labels(self) -> pa.Array:
        return typed_labels(self.labels)

    @cached_property
    def _written(self) -> pa.Array:
        """The labels as the training data spelt them, as an Arrow array."""
        return pa.array(self.labels, pa.string())

    def unseen(self, values: pa.ChunkedArray) -> tuple[int, list[str]]:
        """Return the number of rows, and the label of each row whose class training never saw."""
        known = pc.is_in(spelt_as(values.combine_chunks(), self._written), self._written)
        return len(values), list(values.filter(pc.invert(known)).to_pylist())

    def for_scoring(self, values: pa.ChunkedArray) -> Examples:
        """Encode each label as the position of its class, or as a negative id if training never saw it."""
        return {"target": label_ids(spelt_as(values.combine_chunks(), self._written), self._written)}

    def finish(self, outputs: Tensor) -> Tensor:
        """Turn logits into class probabilities."""
        return outputs.softmax(dim=1)

    def decoder(self, *, viterbi: bool) -> Self:
        """Return the target itself, which has the loss, tally and predictions, and no weights to train."""
        return self

    def loss(self, outputs: Tensor, examples: Examples) -> Tensor:
        """Compute the mean cross-entropy, weighted by row if the rows have weights."""
        labels = moved(examples["target"], outputs.device)
        if "weight" not in examples:
            return functional.cross_entropy(outputs, labels)
        return weighted_mean(functional.cross_entropy(outputs, labels, reduction="none"), examples)

    def tally(self, outputs: Tensor, examples: Examples) -> Tally:
        """Gather the sums and counts for the metrics, from logits and the true classes."""
        return ClassTally.of(_probabilities(outputs), examples["target"].numpy(), weights_of(examples), self.rule)

    def predictions(self, outputs: Tensor, examples: Examples) -> dict[str, pa.Array]:
        """Make the column `prediction`, and a column `probability_LABEL` for each class."""
        probabilities = _probabilities(outputs)
        columns = probability_columns(self._typed_labels, probabilities)
        return {"prediction": self._typed_labels.take(self.rule.choices(probabilities)), **columns}


class ClassFitter(Fitter):
    """Collects the classes of a column, and refuses values that cannot be classes."""

    def __init__(self, name: str, key: str, inherited: ClassTarget | None) -> None:
        self._name = name
        self._key = key
        self._inherited = inherited.labels if inherited else ()
        self._levels = LevelCounts()

    def add(self, values: pa.ChunkedArray) -> None:
        self._levels.add(values)

    def target(self) -> ClassTarget:
        """Build the target from the classes seen. Refuse values that are too varied, are lists, or are all the same."""
        written = [*self._inherited, *self._levels.counts]
        if len(written) > MOST_LEVELS or self._levels.rarely_repeats:
            raise InputError(
                f"{self._key}.target is {self._name!r}, whose values are too varied to be classes: "
                f"{listed(written, 4)}. Classes must repeat, and the limit is {MOST_LEVELS:,}. Set {self._key}.type "
                "to regression if they are numbers, or name another column."
            )
        if lists := lists_of_labels(written):
            raise InputError(
                f"{self._key}.target is {self._name!r}, whose values {listed(lists, 3)} each list several classes, "
                f"but a row has one. Set {self._key}.type to multilabel. Or join them with another sign, as in 3+17, "
                "to make each combination a class."
            )
        labels = first_spellings(written)
        if len(labels) < 2:
            raise InputError(
                f"{self._key}.target is {self._name!r}, but every training row has the one class "
                f"{written[0]!r}. Add rows of another class, or name another column."
            )
        keys = canonical(pa.array(labels, pa.string())).to_pylist()
        return ClassTarget(name=self._name, labels=labels, positive=self._positive(keys))

    def _positive(self, keys: list[str]) -> int | None:
        """Choose the positive one of two classes: the one that means yes, or else the rare one."""
        if len(keys) != 2:
            return None
        counts = Counter[str]()
        written = self._levels.counts
        for key, count in zip(canonical(pa.array(written, pa.string())).to_pylist(), written.values(), strict=True):
            counts[key] += count
        for position, (own, other) in enumerate((keys, keys[::-1])):
            if own.lower() in _TRUE_WORDS and other.lower() in _FALSE_WORDS:
                return position
        for position, key in enumerate(keys):
            if counts[key] <= _LARGEST_RARE_SHARE * self._levels.rows:
                return position
        return None

    def likely_typos(self) -> dict[str, str]:
        """Map each label that looks like a commoner one mistyped to that commoner one."""
        return look_alikes(canonical(pa.array(self._levels.commonest(), pa.string())).to_pylist())


def first_spellings(written: Sequence[str]) -> tuple[str, ...]:
    """Sort the distinct labels, and return each as it was first written."""
    spellings: dict[str, str] = {}
    for key, spelling in zip(canonical(pa.array(written, pa.string())).to_pylist(), written, strict=True):
        spellings.setdefault(key, spelling)
    return tuple(spellings[key] for key in sorted(spellings))


def typed_labels(labels: Sequence[str]) -> pa.Array:
    """Cast labels to whole numbers or booleans if all are such, so that they compare equal to a frame's column."""
    written = pa.array(labels, pa.string())
    keys = canonical(written)
    if all(re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0+)?", label) for label in labels):
        return keys.cast(pa.int64())
    return keys.cast(pa.bool_()) if keys.to_pylist() == ["false", "true"] else written


def probability_columns(labels: pa.Array, probabilities: Floats) -> dict[str, pa.Array]:
    """Make the column `probability_LABEL` for each label."""
    names = [f"probability_{str(each).lower() if isinstance(each, bool) else each}" for each in labels.to_pylist()]
    return dict(zip(names, map(pa.array, probabilities.T), strict=True))


def label_ids(labels: pa.Array, known: pa.Array) -> Tensor:
    """Look up each label's position. An unseen label gets a negative id of its own, the same in every process."""
    encoded = pc.dictionary_encode(labels)
    positions = pc.index_in(encoded.dictionary, known).to_pylist()
    ids = [
        -1 - derive_seed(label) // 2 if position is None else position
        for label, position in zip(encoded.dictionary.to_pylist(), positions, strict=True)
    ]
    return torch.from_numpy(np.array(ids, dtype=np.int64)[encoded.indices.to_numpy()])


def _probabilities(outputs: Tensor) -> Floats:
    """Turn logits into class probabilities, in float64."""
    return outputs.double().softmax(dim=1).numpy()
