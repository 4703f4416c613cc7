"""Where a model goes wrong on its dev rows: scores for each label, a confusion matrix, and residuals."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from shardfit.learning.metrics.tallies import Errors
from shardfit.reports.drawing import OTHER, OWN, WIDTH, chart, shortened

_MOST_DRAWN_LABELS = 14
_UNSEEN = -1


@dataclass(frozen=True)
class LabelScore:
    """One label's scores. `precision` is None if it was never predicted, and `recall` if no row has it."""

    label: str
    rows: int
    precision: float | None
    recall: float | None
    f1: float


def label_scores(mistakes: Errors, labels: Sequence[str]) -> list[LabelScore]:
    """Compute each label's precision, recall and F1, the commonest label first.

    The counts come from the confusion matrix, or from `mistakes.labels` where a row may have several labels.
    """
    actual = Counter[int]()
    predicted = Counter[int]()
    hits = Counter[int]()
    for truth, choice, count in mistakes.confusion:
        actual[truth] += count
        predicted[choice] += count
        if truth == choice:
            hits[truth] += count
    for label, counts in enumerate(mistakes.labels):
        if any(counts):
            actual[label], predicted[label], hits[label] = counts
    return [
        LabelScore(
            label=_name_of(label, labels),
            rows=actual[label],
            precision=hits[label] / predicted[label] if predicted[label] else None,
            recall=hits[label] / actual[label] if actual[label] else None,
            f1=2 * hits[label] / (actual[label] + predicted[label]),
        )
        for label in sorted(actual.keys() | predicted.keys(), key=lambda label: (-actual[label], label))
    ]


def confusion_counts(mistakes: Errors, labels: Sequence[str]) -> tuple[list[str], list[list[int]]]:
    """Give the names and the counts of a confusion matrix.

    Of many labels, those in the most mistakes have a row and a column each, and the rest share one.
    """
    trouble = Counter[int]()
    for truth, choice, count in mistakes.confusion:
        wrong = 0 if truth == choice else count
        trouble[truth] += wrong
        trouble[choice] += wrong
    room = _MOST_DRAWN_LABELS
    # A single label is not worth a row of others.
    if len(trouble) == room + 1:
        room += 1
    drawn = sorted(label for label, _ in trouble.most_common(room))
    names = [_name_of(label, labels) for label in drawn]
    if len(trouble) > room:
        names.append(f"({len(trouble) - room:,} others)")
    places = {label: place for place, label in enumerate(drawn)}
    counts = [[0] * len(names) for _ in names]
    for truth, choice, count in mistakes.confusion:
        counts[places.get(truth, -1)][places.get(choice, -1)] += count
    return names, counts


@chart
def confusion_matrix(figure: Figure, mistakes: Errors, labels: Sequence[str]) -> None:
    """Draw the counts of actual against predicted labels, shaded by their share of each actual label."""
    names, rows = confusion_counts(mistakes, labels)
    names = list(map(shortened, names))
    counts = np.array(rows)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    longest = max(map(len, names))
    side = max(2.0, 0.32 * len(names)) + 0.6 + 0.075 * longest
    figure.set_size_inches(side, side)
    axes = figure.add_subplot(aspect="equal")
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1.1, edgecolors="white", linewidth=0.5)
    for (row, column), count in np.ndenumerate(counts):
        if count:
            text = f"{count}" if count < 10_000 else f"{count / 1000:.0f}k"
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=8, color=colour)
    middles = np.arange(len(names)) + 0.5
    axes.set_xticks(middles, names, rotation=90 if longest * len(names) > 24 else 0)
    axes.set_yticks(middles, names)
    axes.set(xlabel="predicted", ylabel="actual", ylim=(len(names), 0), frame_on=False)
    axes.tick_params(length=0)


@chart
def residuals(figure: Figure, mistakes: Errors) -> None:
    """Draw a regression's errors in three panels: predicted against actual, residuals, and their histogram."""
    actual, predicted = np.array(mistakes.pairs).T
    figure.set_size_inches(WIDTH, 2.9)
    against, spread, histogram = figure.subplots(1, 3)
    against.scatter(actual, predicted, s=7, color=OWN, alpha=0.5, linewidths=0)
    against.axline((actual[0], actual[0]), slope=1, color=OTHER, linewidth=1)
    against.set(title="predicted against actual", xlabel="actual", ylabel="predicted")
    spread.scatter(predicted, actual - predicted, s=7, color=OWN, alpha=0.5, linewidths=0)
    spread.axhline(0, color=OTHER, linewidth=1)
    spread.set(title="residuals", xlabel="predicted", ylabel="actual minus predicted")
    histogram.hist(actual - predicted, bins=30, color=OWN, histtype="stepfilled")
    histogram.set(title="how they are distributed", xlabel="actual minus predicted", ylabel="rows")
    for axes in figure.axes:
        axes.locator_params(nbins=5)


def _name_of(label: int, labels: Sequence[str]) -> str:
    """Give the name of the label with this number."""
    if label == _UNSEEN:
        return "(not in training)"
    # A module of the user's own has only the numbers of its classes.
    return labels[label] if labels else str(label)
