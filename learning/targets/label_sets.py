"""Any number of labels for each row: their encoding, loss, predictions and tally."""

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
from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.levels import LevelCounts
from shardfit.learning.inputs.spelling import canonical, joined_labels, look_alikes, spelt_as
from shardfit.learning.metrics.classes import weight_of_unseen
from shardfit.learning.metrics.goals import Goal
from shardfit.learning.metrics.label_sets import Cutoffs, LabelSetTally, ScoredRows
from shardfit.learning.metrics.tallies import Floats, Integers, Tally, Tuning
from shardfit.learning.runtime.devices import moved
from shardfit.learning.targets.base import Fitter, Target
from shardfit.learning.targets.classes import first_spellings, label_ids, probability_columns, typed_labels
from shardfit.learning.targets.row_weights import weighted_mean, weights_of

# Every row holds a number for each.
_MOST_LABELS = 1_000


class LabelSetTarget(Target):
    """Any subset of a fixed set of labels, each with its own probability and threshold. Its values are lists."""

    type: Literal["multilabel"] = "multilabel"
    name: str
    labels: tuple[str, ...]
    # The share of the training rows that have each.
    shares: tuple[float, ...]
    cutoffs: tuple[float, ...] = ()
    goal: Goal | None = None
    # What a prediction's labels are joined by. Unset, it is a list.
    separator: str | None = None

    onnx_output: ClassVar[str] = "label_probabilities"
    metric_names: ClassVar[list[str]] = [
        "loss",
        "accuracy",
        "f1",
        "micro_f1",
        "precision",
        "recall",
        "auc",
        "average_precision",
    ]

    @classmethod
    def fitter(cls, name: str, key: str, inherited: Self | None) -> Fitter:
        return LabelSetFitter(name, key, inherited)

    @cached_property
    def keys(self) -> pa.Array:
        """The labels in their canonical spelling, in which 1.0 is 1, for matching them between models."""
        return canonical(self._written)

    @property
    def cells_per_row(self) -> int:
        """The size of an encoded target, which has a 0 or 1 for each label."""
        return len(self.labels)

    def as_configured(self, config: Config, task: str) -> Self:
        """Return a copy with the task's threshold for every label, or with its goal, by default the best F1.

        Under a goal, the thresholds are 0.5 until they have been chosen on the dev rows.
        """
        settings = config.tasks[task]
        goal = Goal.of(settings.threshold or "f1")
        cutoffs = (0.5 if goal else settings.threshold,) * len(self.labels)
        return self.model_copy(update={"goal": goal, "cutoffs": cutoffs})

    @property
    def is_tuned_on_dev(self) -> bool:
        """Whether the thresholds are chosen on the dev rows, to meet a goal."""
        return self.goal is not None

    def tuned(self, tuning: Tuning) -> Self:
        """Return a copy with the threshold of each label that was chosen on the dev rows."""
        return self.model_copy(update={"cutoffs": tuning})

    @property
    def threshold_setting(self) -> object:
        """The task's `threshold` setting: its goal, or else the number that all labels share."""
        return self.goal or self.cutoffs[0]

    def thresholds(self) -> dict[str, float]:
        return dict(zip(self.labels, self.cutoffs, strict=True))

    def unseen(self, values: pa.ChunkedArray) -> tuple[int, list[str]]:
        """Return the number of rows, and the first unseen label of each row that has one."""
        ids, rows = self._ids(values)
        is_unseen = ids < 0
        _, first_of_each_row = np.unique(rows[is_unseen], return_index=True)
        places = np.flatnonzero(is_unseen)[first_of_each_row]
        return len(values), list(pc.list_flatten(values).take(places).to_pylist())

    def for_training(self, values: pa.ChunkedArray) -> Examples:
        """Encode each row's list of labels as a 0 or 1 for each known label."""
        ids, rows = self._ids(values)
        truths = np.zeros((len(values), len(self.labels)), np.float32)
        truths[rows[ids >= 0], ids[ids >= 0]] = 1
        return {"target": torch.from_numpy(truths)}

    def for_scoring(self, values: pa.ChunkedArray) -> Examples:
        """Encode the labels as for training, and add each row's labels that training never saw, to count as misses."""
        ids, rows = self._ids(values)
        unseen = {"unseen.ids": ids[ids < 0], "unseen.lengths": np.bincount(rows[ids < 0], minlength=len(values))}
        return self.for_training(values) | {name: torch.from_numpy(each) for name, each in unseen.items()}

    def decoder(self, *, viterbi: bool) -> Self:
        """Return the target itself, which has the loss, tally and predictions, and no weights to train."""
        return self

    def first_outputs(self) -> Tensor:
        """Return the bias to start from: the logit of each label's share of the training rows."""
        return torch.tensor(self.shares).logit(eps=1e-6)

    def finish(self, outputs: Tensor) -> Tensor:
        """Turn logits into the probability of each label."""
        return outputs.sigmoid()

    def loss(self, outputs: Tensor, examples: Examples) -> Tensor:
        """Compute the binary cross-entropy, averaged over the labels and then over the rows by their weights."""
        truths = moved(examples["target"], outputs.device)
        losses = functional.binary_cross_entropy_with_logits(outputs, truths, reduction="none")
        return weighted_mean(losses.mean(dim=1), examples)

    def tally(self, outputs: Tensor, examples: Examples) -> Tally:
        """Gather what the metrics need: the rows' probabilities and true labels, and the weight of unseen labels."""
        weights = weights_of(examples)
        unseen_counts = examples["unseen.lengths"].numpy()
        rows = ScoredRows(_probabilities(outputs), examples["target"].numpy() > 0, weights, unseen_counts > 0)
        unseen = weight_of_unseen(examples["unseen.ids"].numpy(), weights.repeat(unseen_counts))
        return LabelSetTally(len(weights), (rows,), unseen, Cutoffs(self.cutoffs, self.goal))

    def predictions(self, outputs: Tensor, examples: Examples) -> dict[str, pa.Array]:
        """Make the column `prediction`, with the labels that reach their thresholds, and one for each probability.

        A prediction is a list, or one text if the target has a `separator`.
        """
        probabilities = _probabilities(outputs)
        typed = typed_labels(self.labels)
        choices = Cutoffs(self.cutoffs).choices(probabilities)
        labels = (self._written if self.separator else typed).take(choices.nonzero()[1])
        lists = pa.ListArray.from_arrays([0, *choices.sum(axis=1).cumsum().tolist()], labels)
        written = pc.binary_join(lists, self.separator) if self.separator else lists
        return {"prediction": written, **probability_columns(typed, probabilities)}

    @cached_property
    def _written(self) -> pa.Array:
        """The labels as the training data spelt them, as an Arrow array."""
        return pa.array(self.labels, pa.string())

    def _ids(self, values: pa.ChunkedArray) -> tuple[Integers, Integers]:
        """Return the id and the row of every label in the lists."""
        lists = values.combine_chunks()
        ids = label_ids(spelt_as(lists.flatten(), self._written), self._written)
        return ids.numpy(), np.arange(len(lists)).repeat(np.asarray(lists.value_lengths()))


class LabelSetFitter(Fitter):
    """Collects the labels of a multilabel column, and how often each occurs."""

    def __init__(self, name: str, key: str, inherited: LabelSetTarget | None) -> None:
        self._name = name
        self._key = key
        self._inherited = inherited.labels if inherited else ()
        self._levels = LevelCounts()
        self._rows = 0
        self._unlabelled_rows = 0
        self._longest = 0

    def add(self, values: pa.ChunkedArray) -> None:
        """Count the labels in a block of rows, the rows that have none, and the most that one row has."""
        lengths = np.asarray(pc.list_value_length(values))
        self._levels.add(pc.list_flatten(values))
        self._rows += len(values)
        self._unlabelled_rows += int((lengths == 0).sum())
        self._longest = max(self._longest, int(lengths.max()))

    def target(self) -> LabelSetTarget:
        """Build the target, with each label's share of the rows.

        Refuse labels that are too varied, seem to be unsplit lists, or are the same in every row.
        """
        labels = first_spellings([*self._inherited, *self._levels.counts])
        subject = f"{self._key}.target is {self._name!r}"
        if len(labels) > _MOST_LABELS or self._levels.rarely_repeats:
            raise InputError(
                f"{subject}, whose labels are too varied: {listed(labels, 4)}. Labels must repeat, and the limit is "
                f"{_MOST_LABELS:,}. Check {self._key}.read.label_separator, or name another column."
            )
        if joined := joined_labels(self._levels.counts, self._levels.counts):
            label, separator = joined
            beside = ", in a list with the other sign" if self._longest > 1 else ""
            raise InputError(
                f"{subject}, in which {label!r} seems to list several labels. Set {self._key}.read.label_separator "
                f"to {separator!r}{beside}. If it is one label, rename it with read.labels."
            )
        if all(count == self._rows for count in self._levels.counts.values()):
            same = f"the same labels, {listed(labels, 4)}" if self._levels.counts else "no label"
            raise InputError(f"{subject}, but every training row has {same}. Add other rows, or name another column.")
        known = pa.array(labels, pa.string())
        counts = self._levels.counts
        ids = label_ids(spelt_as(pa.array(counts, pa.string()), known), known).numpy()
        shares = np.bincount(ids, list(counts.values()), len(labels)) / self._rows
        return LabelSetTarget(name=self._name, labels=labels, shares=shares.tolist())

    def likely_typos(self) -> dict[str, str]:
        """Map each label that looks like a commoner one mistyped to that commoner one."""
        return look_alikes(canonical(pa.array(self._levels.commonest(), pa.string())).to_pylist())

    def notices(self) -> list[str]:
        """Tell the user if some training rows have no label, since those may just not be labelled yet."""
        if not self._unlabelled_rows:
            return []
        return [
            f"{self._name!r} is empty in {self._unlabelled_rows:,} of the training rows, which are learnt as having no "
            f"label. If they are not labelled yet, set {self._key}.drop_unlabelled to true."
        ]


def _probabilities(outputs: Tensor) -> Floats:
    """Apply the sigmoid in NumPy. PyTorch's rounds a tensor's last few numbers otherwise than the rest."""
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-outputs.double().numpy())))
