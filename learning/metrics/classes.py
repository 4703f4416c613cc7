"""The tallies of rows that have one label each."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from shardfit.learning.metrics.calibration import Calibration
from shardfit.learning.metrics.goals import Goal
from shardfit.learning.metrics.ranking import Ranking
from shardfit.learning.metrics.tallies import (
    Agreement,
    Errors,
    Floats,
    Integers,
    Mass,
    Metrics,
    Tally,
    Tuning,
    ratios,
    skill,
)

# scikit-learn's floor, so that a confident miss costs the same here as there.
LEAST_PROBABILITY = np.finfo(np.float64).eps


@dataclass(frozen=True)
class LabelTally(Tally):
    """The counts of actual, predicted and correct labels. Rows count by their weights, except in `confusion`."""

    mass: Mass
    actual: Floats
    predicted: Floats
    hits: Floats
    # Labels that training never saw have negative ids. They can only be misses, and have no loss.
    unseen: Counter[int]
    loss_sum: float
    loss_rows: float
    confusion: Counter[tuple[int, int]]

    @staticmethod
    def of_choices(
        choices: Integers,
        labels: Integers,
        classes: int,
        loss_sum: float,
        loss_rows: float,
        weights: Floats | None = None,
    ) -> "LabelTally":
        """Count the predicted labels, `choices`, against the true `labels`.

        A negative label is one that training never saw. `loss_sum` is the loss over rows whose weights add up to
        `loss_rows`.
        """
        weights = np.ones(len(labels)) if weights is None else weights
        known = labels >= 0
        is_hit = choices == labels
        return LabelTally(
            rows=len(labels),
            mass=Mass.of(weights),
            actual=weight_by_id(labels[known], weights[known], classes),
            predicted=weight_by_id(choices, weights, classes),
            hits=weight_by_id(labels[is_hit], weights[is_hit], classes),
            unseen=weight_of_unseen(labels[~known], weights[~known]),
            loss_sum=loss_sum,
            loss_rows=loss_rows,
            confusion=Counter(zip(labels.clip(-1).tolist(), choices.tolist(), strict=True)),
        )

    @property
    def effective_rows(self) -> float:
        return self.mass.effective_rows

    def error(self) -> tuple[float, float]:
        """Return the weight of the rows that were predicted wrongly, and that of all rows."""
        return self.mass.total - float(self.hits.sum()), self.mass.total

    def evidence(self) -> float:
        """Measure in standard errors how surely the predicted labels correlate with the true ones."""
        # The predictions and the targets are one-hot vectors, so each sum of squares is a sum of weights.
        agreement = Agreement(
            predictions=self.predicted,
            targets=self.actual,
            squared_predictions=self.mass.total,
            squared_targets=float(self.actual.sum()),
            products=float(self.hits.sum()),
        )
        return agreement.evidence(self.mass)

    def mistakes(self) -> Errors:
        """Return the confusion matrix, as (actual, predicted, count) for each cell that has rows."""
        return Errors(confusion=tuple((*cell, count) for cell, count in sorted(self.confusion.items())))

    def metrics(self) -> Metrics:
        """Compute the accuracy, the macro F1, and the loss if any row has one."""
        metrics = {}
        if self.loss_rows:
            metrics["loss"] = self.loss_sum / self.loss_rows
        metrics["accuracy"] = float(self.hits.sum()) / self.mass.total
        metrics["f1"] = self._macro_mean(ratios(2 * self.hits, self.actual + self.predicted))
        return metrics

    def _macro_mean(self, by_label: Floats) -> float:
        """Average a metric over the labels that occur or are predicted.

        Each label that training never saw, in `unseen`, counts with a value of 0.
        """
        return float(by_label.sum() / (np.count_nonzero(self.actual + self.predicted) + len(self.unseen)))


@dataclass(frozen=True)
class Rule:
    """How one of two classes is chosen: the `positive` one from the `threshold` up, or with none the likelier."""

    positive: int = 1
    threshold: float | None = None
    goal: Goal | None = None

    def __add__(self, other: Self) -> Self:
        """Keep the rule when tallies are added, since they all have the same."""
        return self

    def choices(self, probabilities: Floats) -> Integers:
        """Choose each row's class: the likeliest, or with a threshold, `positive` if its probability reaches that."""
        if self.threshold is None:
            return np.asarray(probabilities.argmax(axis=1))
        return np.where(probabilities[:, self.positive] >= self.threshold, self.positive, 1 - self.positive)


@dataclass(frozen=True)
class ClassTally(LabelTally):
    """The tally of a classifier's probabilities."""

    squared_error: float
    rule: Rule
    # With two classes, for each part of the rows: their probabilities, labels and weights.
    parts: tuple[tuple[Floats, Integers, Floats], ...]
    agreement: Agreement
    # Of the positive class, or of more than two, the likeliest.
    calibration: Calibration

    @classmethod
    def of(
        cls, probabilities: Floats, labels: Integers, weights: Floats | None = None, rule: Rule | None = None
    ) -> Self:
        """Tally predicted probabilities, of the shape (rows, classes), against the true labels.

        `rule` turns them into predicted labels. A negative label is one that training never saw, which counts as a miss
        and is left out of the log loss. `squared_error` is the Brier score's sum.
        """
        weights = np.ones(len(labels)) if weights is None else weights
        rule = rule or Rule()
        classes = probabilities.shape[1]
        known = labels >= 0
        choices = rule.choices(probabilities)
        of_truth = probabilities[known, labels[known]]
        weighted = probabilities * weights[:, None]
        log_loss = float(-(np.log(of_truth.clip(LEAST_PROBABILITY)) * weights[known]).sum())
        counts = LabelTally.of_choices(choices, labels, classes, log_loss, float(weights[known].sum()), weights)
        squares = float((probabilities * weighted).sum())
        products = float((of_truth * weights[known]).sum())
        judged = np.full(len(labels), rule.positive) if classes == 2 else choices
        return cls(
            **vars(counts),
            squared_error=squares - 2 * products + counts.mass.total,
            rule=rule,
            parts=((probabilities, labels, weights),) if classes == 2 else (),
            agreement=Agreement(weighted.sum(axis=0), counts.actual, squares, counts.loss_rows, products),
            calibration=Calibration.of(probabilities[np.arange(len(labels)), judged], labels == judged, weights),
        )

    def metrics(self) -> Metrics:
        """Add precision and recall: their macro means, or of two classes the positive one's, with AUC if both occur."""
        metrics = super().metrics()
        precisions = ratios(self.hits, self.predicted)
        recalls = ratios(self.hits, self.actual)
        is_binary = bool(self.parts)
        if not is_binary:
            metrics["precision"] = self._macro_mean(precisions)
            metrics["recall"] = self._macro_mean(recalls)
            return metrics
        metrics["precision"] = float(precisions[self.rule.positive])
        metrics["recall"] = float(recalls[self.rule.positive])
        if self.actual.all():
            metrics["auc"] = self._ranking(known=True).auc()
            metrics["average_precision"] = self._ranking().average_precision()
        return metrics

    def score(self) -> float:
        """Compute the Brier skill: the share that the model removes of the squared error of predicting class shares.

        It is used since accuracy is blind to rare classes, and log loss can rise while accuracy still gains.
        """
        counts = [*self.actual.tolist(), *self.unseen.values()]
        total = self.mass.total
        return skill(self.squared_error, total - sum(count**2 for count in counts) / total, total)

    def error(self) -> tuple[float, float]:
        """Return the summed squared error of the probabilities, and the weight of the rows."""
        return self.squared_error, self.mass.total

    def evidence(self) -> float:
        """Measure in standard errors how surely the probabilities correlate with the true labels."""
        return self.agreement.evidence(self.mass)

    def mistakes(self) -> Errors:
        """Return the confusion matrix, and how well the probabilities are calibrated."""
        return super().mistakes().model_copy(update={"calibration": self.calibration.bands()})

    def never_predicted(self) -> tuple[int, ...]:
        """List the positions of the classes that some rows have, but that no row was given."""
        return tuple(np.flatnonzero((self.actual > 0) & (self.predicted == 0)).tolist())

    def shortfall(self) -> str | None:
        """Say so if the threshold's goal, a least precision or recall, is not reached. Otherwise return None."""
        goal = self.rule.goal
        if goal is None or not goal.least:
            return None
        best = self.metrics()[goal.metric]
        if not goal.is_missed_by(best):
            return None
        return f"no threshold gives a {goal.metric} of {goal.least:g}, and the best is {best:.3g}"

    def best_tuning(self) -> Tuning:
        """Choose the threshold, and return it with the positive class, which a refit might otherwise change.

        With a goal, such as the best F1, and rows of both classes, it is the one that best meets the goal. Otherwise
        the current threshold stays, and the result is empty if there is none.
        """
        goal = self.rule.goal
        threshold = self.rule.threshold
        if goal and self.actual.all():
            threshold = goal.threshold(self._ranking())
        return () if threshold is None else (threshold, self.rule.positive)

    def under(self, tuning: Tuning) -> Self:
        """Tally the same rows again with the threshold in `tuning`. An empty tuning changes nothing."""
        if not tuning:
            return self
        probabilities, labels, weights = self._rows
        return self.of(probabilities, labels, weights, replace(self.rule, threshold=tuning[0]))

    @property
    def _rows(self) -> tuple[Floats, Integers, Floats]:
        """The probabilities, labels and weights of all rows, joined from the batches that were added up."""
        probabilities, labels, weights = map(np.concatenate, zip(*self.parts, strict=True))
        return probabilities, labels, weights

    def _ranking(self, *, known: bool = False) -> Ranking:
        """Rank the rows by the positive class's probability. `known` leaves out labels that training never saw."""
        probabilities, labels, weights = self._rows
        positive = self.rule.positive
        kept = labels >= 0 if known else slice(None)
        return Ranking.of(probabilities[kept, positive], labels[kept] == positive, weights[kept])


def weight_by_id(ids: Integers, weights: Floats, count: int) -> Floats:
    """Sum the weights of each id from 0 to `count` - 1."""
    return np.bincount(ids, weights, minlength=count).astype(np.float64)


def weight_of_unseen(ids: Integers, weights: Floats) -> Counter[int]:
    """Sum the weights of each distinct id. It suits labels that training never saw, whose ids are negative."""
    distinct, places = np.unique(ids, return_inverse=True)
    return Counter(dict(zip(distinct.tolist(), weight_by_id(places, weights, len(distinct)).tolist(), strict=True)))
