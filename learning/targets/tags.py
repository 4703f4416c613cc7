"""A label for each token: its encoding, its loss with or without a CRF, and its tally."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, Self

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn
from torch.nn import functional

from shardfit.core.errors import InputError, listed
from shardfit.learning.batching.examples import Examples, positions_within
from shardfit.learning.inputs.levels import MOST_LEVELS, LevelCounts
from shardfit.learning.inputs.text_features import ragged
from shardfit.learning.metrics.classes import LabelTally
from shardfit.learning.metrics.spans import OUTSIDE, find_spans, marks_spans, span_codes
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.runtime.devices import moved
from shardfit.learning.targets.base import Fitter, Target
from shardfit.learning.targets.classes import label_ids
from shardfit.learning.targets.crf import Crf


@dataclass(frozen=True)
class TagTally(LabelTally):
    """The tally of a tagger, whose rows are tokens.

    `spans` counts entity spans, and `marked` the tokens that are not `O`, each as actual, predicted and hits.
    """

    spans: Counter[str]
    marked: Counter[str]

    def metrics(self) -> Metrics:
        """Add the F1 of entity spans, and that of the tokens that are not `O`, where the labels have those."""
        scores = {"span_f1": self.spans, "token_f1": self.marked}
        return super().metrics() | {name: _f1(counts) for name, counts in scores.items() if counts["tallied"]}

    def score(self) -> float:
        """Compute the span F1, or if the rows have no spans, the skill.

        That is the share by which there are fewer wrong tokens than from always predicting the commonest label, which
        may be one that training never saw.
        """
        if self.spans["actual"]:
            return _f1(self.spans)
        commonest = max([int(self.actual.max()), *self.unseen.values()])
        misses = self.rows - int(self.hits.sum())
        misses_of_constant = self.rows - commonest
        return 1 - misses / (misses_of_constant or self.rows)


def _f1(counts: Counter[str]) -> float:
    """Compute F1 from the counts of `actual` items, `predicted` ones and `hits`."""
    return 2 * counts["hits"] / max(counts["actual"] + counts["predicted"], 1)


class TagTarget(Target):
    """A label for each token. Labels are compared exactly as they are written."""

    type: Literal["tagging"] = "tagging"
    labels: tuple[str, ...]

    name: ClassVar[str] = "labels"
    onnx_output: ClassVar[str] = "scores"

    @classmethod
    def fitter(cls, name: str, key: str, inherited: Self | None) -> Fitter:
        return TagFitter(name, key, inherited)

    @property
    def metric_names(self) -> list[str]:
        """The names of the metrics that a tally will give. Some need labels that mark spans, or the label `O`."""
        names = ["loss", "accuracy", "f1"]
        if marks_spans(self.labels):
            names.append("span_f1")
        if OUTSIDE in self.labels:
            names.append("token_f1")
        return names

    @cached_property
    def keys(self) -> pa.Array:
        return pa.array(self.labels, pa.string())

    def unseen(self, values: pa.ChunkedArray) -> tuple[int, list[str]]:
        """Return the number of tokens, and the label of each token whose label training never saw."""
        labels = ragged(values)[0]
        return len(labels), list(labels.filter(pc.invert(pc.is_in(labels, self.keys))).to_pylist())

    def for_training(self, values: pa.ChunkedArray) -> Examples:
        """Encode each token's label as its position, or as a negative id if training never saw it."""
        return {"tokens.target": label_ids(ragged(values)[0], self.keys)}

    def for_scoring(self, values: pa.ChunkedArray) -> Examples:
        """Encode the labels as for training, and add each one's prefix and entity type, from which spans are found."""
        encoded = pc.dictionary_encode(ragged(values)[0])
        codes = span_codes(encoded.dictionary.to_pylist())[encoded.indices.to_numpy()]
        return self.for_training(values) | {"tokens.span_codes": torch.from_numpy(codes)}

    def decoder(self, *, viterbi: bool) -> "Tagger":
        return Tagger(self, viterbi=viterbi)


class Tagger(nn.Module):
    """Turns scores into labels: token by token, or along the best path of a CRF."""

    def __init__(self, target: TagTarget, *, viterbi: bool) -> None:
        super().__init__()
        self._target = target
        self.crf = Crf(target.labels) if viterbi else None

    def loss(self, outputs: Tensor, examples: Examples) -> Tensor:
        """Compute the mean loss per token: the cross-entropy, or with a CRF the negative log-likelihood."""
        labels = examples["tokens.target"]
        if self.crf is None:
            return functional.cross_entropy(outputs, moved(labels, outputs.device))
        scores = outputs.to(self.crf.first.device)
        return -self.crf.log_likelihood(scores, labels, examples["tokens.lengths"]) / len(labels)

    def predictions(self, outputs: Tensor, examples: Examples) -> dict[str, pa.Array]:
        """Make the column `prediction`, with a list of labels for each sentence."""
        lengths = examples["tokens.lengths"]
        labels = self._target.keys.take(self._choose(outputs, examples).numpy())
        return {"prediction": pa.ListArray.from_arrays([0, *lengths.cumsum(0).tolist()], labels)}

    @torch.no_grad()
    def tally(self, outputs: Tensor, examples: Examples) -> TagTally:
        """Count the actual, predicted and correct labels, entity spans, and tokens that are not `O`.

        `tallied` marks a count as taken, so that its metric is reported even if all else in it is 0.
        """
        names = self._target.labels
        choices = self._choose(outputs, examples).numpy()
        labels = examples["tokens.target"]
        lengths = examples["tokens.lengths"]
        spans = Counter[str]()
        marked = Counter[str]()
        if marks_spans(names):
            is_first = (positions_within(lengths) == 0).numpy()
            actual = find_spans(examples["tokens.span_codes"].numpy(), is_first)
            predicted = find_spans(span_codes(names)[choices], is_first)
            spans.update(tallied=1, actual=len(actual), predicted=len(predicted), hits=len(actual & predicted))
        if OUTSIDE in names:
            outside = names.index(OUTSIDE)
            is_actual = labels.numpy() != outside
            is_predicted = choices != outside
            hits = is_actual & (labels.numpy() == choices)
            marked.update(
                tallied=1, actual=int(is_actual.sum()), predicted=int(is_predicted.sum()), hits=int(hits.sum())
            )
        loss_sum, loss_tokens = self._known_loss(outputs, labels, lengths)
        counts = LabelTally.of_choices(choices, labels.numpy(), len(names), loss_sum, loss_tokens)
        return TagTally(**vars(counts), spans=spans, marked=marked)

    def _known_loss(self, outputs: Tensor, labels: Tensor, lengths: Tensor) -> tuple[float, int]:
        """Sum the loss of the sentences that have no unseen label, and count their tokens."""
        sentences = torch.arange(len(lengths)).repeat_interleave(lengths)
        whole = ~torch.isin(torch.arange(len(lengths)), sentences[labels < 0])
        kept = whole[sentences]
        if not kept.any():
            return 0.0, 0
        mean = self.loss(outputs[kept], {"tokens.target": labels[kept], "tokens.lengths": lengths[whole]})
        return mean.item() * int(kept.sum()), int(kept.sum())

    @torch.no_grad()
    def _choose(self, outputs: Tensor, examples: Examples) -> Tensor:
        """Choose each token's label: the one with the highest score, or with a CRF the one on the best path."""
        if self.crf is None:
            return outputs.argmax(dim=1)
        return self.crf.viterbi(outputs.to(self.crf.first.device), examples["tokens.lengths"]).cpu()


class TagFitter(Fitter):
    """Collects the labels of a tagging task."""

    def __init__(self, name: str, key: str, inherited: TagTarget | None) -> None:
        self._key = key
        self._inherited = inherited.labels if inherited else ()
        self._levels = LevelCounts()

    def add(self, values: pa.ChunkedArray) -> None:
        self._levels.add(ragged(values)[0])

    def target(self) -> TagTarget:
        """Build the target from the labels seen and those of the earlier model. Refuse too few or too many."""
        labels = sorted({*self._inherited, *self._levels.counts})
        if not 2 <= len(labels) <= MOST_LEVELS:
            raise InputError(
                f"{self._key}: the label column holds {listed(labels, 4)}, but a task needs from 2 to "
                f"{MOST_LEVELS:,} different labels. Check {self._key}.target, and that the file is labelled."
            )
        return TagTarget(labels=tuple(labels))
