"""The tally of rows that have any number of labels each, and the threshold of each label."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardfit.learning.metrics.calibration import Calibration
from shardfit.learning.metrics.classes import LEAST_PROBABILITY
from shardfit.learning.metrics.goals import Goal
from shardfit.learning.metrics.ranking import Ranking
from shardfit.learning.metrics.tallies import Agreement, Errors, Floats, Mass, Metrics, Tally, Tuning, ratios, skill

Flags = NDArray[np.bool_]

# A label with fewer rows takes the threshold that is best for all labels together.
_FEWEST_ROWS_TO_TUNE = 10


@dataclass(frozen=True)
class Cutoffs:
    """The threshold of each label, from which on it is predicted."""

    thresholds: tuple[float, ...]
    goal: Goal | None = None

    def __add__(self, other: Self) -> Self:
        """Keep the cutoffs when tallies are added, since they all have the same."""
        return self

    def choices(self, probabilities: Floats) -> Flags:
        """Flag, for each row and label, whether the probability reaches that label's threshold."""
        return probabilities >= np.array(self.thresholds)


@dataclass(frozen=True)
class ScoredRows:
    """Rows with their predictions.

    `probabilities` and `truths` have a column for each label. A row `has_unseen` if it has a label beside those.
    """

    probabilities: Floats
    truths: Flags
    weights: Floats
    has_unseen: Flags


@dataclass(frozen=True)
class LabelSetTally(Tally):
    """The tally of a multilabel task.

    `unseen` has the weight of each label that training never saw. Those can only be misses, and have no loss.
    """

    parts: tuple[ScoredRows, ...]
    unseen: Counter[int]
    cutoffs: Cutoffs

    @property
    def effective_rows(self) -> float:
        return Mass.of(self._all.weights).effective_rows

    def metrics(self) -> Metrics:
        """Compute the multilabel metrics. A row counts toward accuracy only if all of its labels are right.

        F1, precision and recall are means over the labels that occur or are predicted.
        """
        rows = self._all
        actual, predicted, hits = self._counts(rows.weights)
        of_truth = np.where(rows.truths, rows.probabilities, 1 - rows.probabilities).clip(LEAST_PROBABILITY)
        is_right = (self._choices == rows.truths).all(axis=1) & ~rows.has_unseen
        found = {
            "loss": float(np.average(-np.log(of_truth).mean(axis=1), weights=rows.weights)),
            "accuracy": float(np.average(is_right, weights=rows.weights)),
        }
        wholes = {"f1": (actual + predicted) / 2, "precision": predicted, "recall": actual}
        mentioned = max(np.count_nonzero(actual + predicted) + len(self.unseen), 1)
        found |= {name: float(ratios(hits, whole).sum() / mentioned) for name, whole in wholes.items()}
        micro_total = (actual + predicted).sum() + self.unseen.total()
        found["micro_f1"] = float(2 * hits.sum() / (micro_total or 1))
        rankings = [each for each in self._rankings if each.has_both_kinds]
        if rankings:
            found["auc"] = fmean(each.auc() for each in rankings)
            found["average_precision"] = fmean(each.average_precision() for each in rankings)
        return found

    def score(self) -> float:
        """Compute the Brier skill, against predicting each label's share."""
        rows = self._all
        error, total = self.error()
        actual = np.array([*(rows.weights @ rows.truths), *self.unseen.values()])
        return skill(error, float((actual * (1 - actual / total)).sum()), total)

    def error(self) -> tuple[float, float]:
        """Return the summed squared error of the probabilities, and the weight of the rows.

        A label that training never saw counts as predicted with a probability of 0.
        """
        rows = self._all
        squares = (rows.weights @ (rows.probabilities - rows.truths) ** 2).sum()
        return float(squares + self.unseen.total()), float(rows.weights.sum())

    def evidence(self) -> float:
        """Measure in standard errors how surely the probabilities correlate with the true labels."""
        rows = self._all
        agreement = Agreement.of(rows.probabilities, rows.truths.astype(np.float64), rows.weights[:, None])
        return agreement.evidence(Mass.of(rows.weights))

    def mistakes(self) -> Errors:
        """Count each label's actual, predicted and correct rows, and add the calibration of all probabilities."""
        rows = self._all
        counts = np.column_stack(self._counts(np.ones(self.rows))).astype(int)
        weights = rows.weights.repeat(rows.truths.shape[1])
        calibration = Calibration.of(rows.probabilities.ravel(), rows.truths.ravel(), weights)
        return Errors(labels=counts.tolist(), calibration=calibration.bands())

    def never_predicted(self) -> tuple[int, ...]:
        """List the positions of the labels that some rows have, but that no row was given."""
        return tuple(np.flatnonzero(self._all.truths.any(axis=0) & ~self._choices.any(axis=0)).tolist())

    def shortfall(self) -> str | None:
        """Say how many labels miss the goal, a least precision or recall, or return None if none does."""
        goal = self.cutoffs.goal
        if goal is None or not goal.least:
            return None
        actual, predicted, hits = self._counts(self._all.weights)
        wholes = predicted if goal.metric == "precision" else actual
        reached = ratios(hits, wholes)[self._is_tunable]
        missed = sum(goal.is_missed_by(value) for value in reached.tolist())
        if missed:
            return f"no threshold gives a {goal.metric} of {goal.least:g} for {missed:,} of its labels"
        return None

    def best_tuning(self) -> Tuning:
        """Choose each label's threshold. Rare labels share the one that is best over all labels."""
        rows = self._all
        goal = self.cutoffs.goal
        if goal is None or not rows.truths.any():
            return ()
        weights = rows.weights.repeat(rows.truths.shape[1])
        shared = goal.threshold(Ranking.of(rows.probabilities.ravel(), rows.truths.ravel(), weights))
        pairs = zip(self._rankings, self._is_tunable, strict=True)
        return tuple(goal.threshold(ranking) if is_tunable else shared for ranking, is_tunable in pairs)

    def under(self, tuning: Tuning) -> Self:
        """Return the tally of the same rows with the thresholds in `tuning`. An empty tuning changes nothing."""
        return replace(self, cutoffs=replace(self.cutoffs, thresholds=tuning)) if tuning else self

    @cached_property
    def _all(self) -> ScoredRows:
        """The rows of all parts, end to end."""
        return ScoredRows(
            probabilities=np.concatenate([part.probabilities for part in self.parts]),
            truths=np.concatenate([part.truths for part in self.parts]),
            weights=np.concatenate([part.weights for part in self.parts]),
            has_unseen=np.concatenate([part.has_unseen for part in self.parts]),
        )

    @cached_property
    def _choices(self) -> Flags:
        """For each row and label, whether the label is predicted."""
        return self.cutoffs.choices(self._all.probabilities)

    @cached_property
    def _rankings(self) -> list[Ranking]:
        """For each label, the rows ranked by its probability, from which AUC and thresholds follow."""
        rows = self._all
        return [Ranking.of(*each, rows.weights) for each in zip(rows.probabilities.T, rows.truths.T, strict=True)]

    @property
    def _is_tunable(self) -> Flags:
        """For each label, whether enough rows have it to choose a threshold of its own."""
        return np.asarray(self._all.truths.sum(axis=0) >= _FEWEST_ROWS_TO_TUNE)

    def _counts(self, weights: Floats) -> list[Floats]:
        """Sum for each label the weight of the rows that have it, that are given it, and both."""
        truths = self._all.truths
        return [weights @ each for each in (truths, self._choices, truths & self._choices)]
