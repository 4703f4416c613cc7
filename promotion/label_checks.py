"""The data checks that need labels: whether rows still relate to their target as the champion learnt."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.configs.metric_names import SKILL
from shardfit.configs.retraining import RetrainConfig
from shardfit.learning.inputs.text_columns import FREE_TEXT
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.profiles.profiles import TARGET
from shardfit.promotion.column_changes import (
    FEWEST_ROWS,
    Column,
    Fault,
    Floats,
    is_beyond,
    is_clear_rise,
    scale_factor,
)
from shardfit.promotion.data_checks import most_shifted, swap_fault

_FEWEST_ROWS_TO_CORRELATE = 50
_ROWS_OF_A_SEASON = 200
_ROWS_PER_TRIAL = 1_000
_LEAK_BINS = 32


@dataclass(frozen=True)
class LabelChecks:
    """`score` has the champion score rows whose numbers are named. `promised` is how it did on its own dev rows."""

    score: Callable[[pa.Table], TaskEvaluation]
    promised: TaskEvaluation
    limits: RetrainConfig

    def faults(self, rows: pa.Table, columns: Mapping[str, Column]) -> Iterator[Fault]:
        if TARGET not in columns:
            return
        found, target = self.score(rows), columns[TARGET]
        if found.mistakes.pairs and (
            fault := self._rescaled_target(target, found) or self._partly_rescaled(target, found)
        ):
            yield fault
        elif len(rows) >= _FEWEST_ROWS_TO_CORRELATE and self._is_worse(found):
            trial = rows.take(np.linspace(0, len(rows) - 1, min(len(rows), _ROWS_PER_TRIAL)).astype(int))
            yield from self._repaired_by_undoing(trial, columns)

    def misjoined(self, rows: pa.Table, columns: Mapping[str, Column]) -> Iterator[Fault]:
        """Columns whose values were rewritten in old rows, and no longer belong to them."""
        inputs = (each for each in columns.values() if each.name != TARGET and not each.is_date)
        if len(rows) < _FEWEST_ROWS_TO_CORRELATE or not (suspects := [each for each in inputs if each.is_rewritten]):
            return
        found, promised = self.score(rows), self.promised.correlation
        has_lost_much = 1 - found.correlation**2 > 1.5 * (1 - promised**2) or found.correlation < 0.7 * promised
        if self._is_worse(found) and has_lost_much:
            others = "".join(f"or {each.title} " for each in suspects[1:4])
            yield suspects[0].fault(f"{others}has values in old rows that do not fit them: {self._figures(found)}")

    def unrelated(self, rows: pa.Table, columns: Mapping[str, Column]) -> Iterator[Fault]:
        """Labels that were shuffled or flipped."""
        if len(rows) < _FEWEST_ROWS_TO_CORRELATE or TARGET not in columns:
            return
        found, promised = self.score(rows), self.promised
        # A file of one price range or one label has little to correlate, but is predicted well.
        is_missed = found.metrics[SKILL] < 0 and found.metrics.get("loss", 0) > promised.metrics.get("loss", 0)
        is_unrelated = found.correlation < min(
            0.25 * promised.correlation, 0.6 * promised.correlation - 3 / math.sqrt(found.effective_rows)
        )
        if is_missed and is_unrelated and found.evidence and not _has_new_labels(columns[TARGET]):
            yield columns[TARGET].fault(f"no longer follows the inputs: {self._figures(found)}")

    def _figures(self, found: TaskEvaluation) -> str:
        return (
            f"the correlation of the champion's predictions with the target was {self.promised.correlation:.2f}, and "
            f"is now {found.correlation:.2f}"
        )

    def _rescaled_target(self, target: Column, found: TaskEvaluation) -> Fault | None:
        """A season or a segment moves the target too, but then the champion foresees most of that."""
        limits, (actual, predicted) = self.limits, np.array(found.mistakes.pairs).T
        if len(actual) < FEWEST_ROWS:
            return None
        seasonal = limits.max_seasonal_target_change if len(actual) >= _ROWS_OF_A_SEASON else limits.max_seasonal_change
        limit = seasonal if target.trends else limits.max_scale_change
        unforeseen = float(np.abs(actual).mean() / max(np.abs(predicted).mean(), 1e-300))
        # The mean of a long tail can stray on its own, so the quantiles must agree.
        is_missed = is_beyond(unforeseen, limit) and is_beyond(scale_factor(predicted, actual), math.sqrt(limit))
        # A weak model predicts little more than the mean, so then the target's own past must agree too.
        has_moved = is_beyond(target.factor, min(limit, limits.max_scale_change)) and target.shift > 0
        is_sure = self.promised.metrics[SKILL] > 0.7 and len(actual) >= _ROWS_OF_A_SEASON
        if is_missed and (is_sure or (has_moved and (unforeseen > 1) == (target.factor > 1))):
            return target.fault(f"has changed its scale: {target.medians}, {_against(unforeseen)}")
        if np.mean(np.sign(actual) == -np.sign(predicted)) > 0.9:
            return target.fault(f"has changed its sign: {target.medians}")
        return None

    def _partly_rescaled(self, target: Column, found: TaskEvaluation) -> Fault | None:
        """A unit that changes within a file leaves its quantiles nearly as they were."""
        if not self.promised.mistakes.pairs:
            return None
        limit = max(self.limits.max_seasonal_change * 5 / 8, self.limits.max_scale_change)
        before, now = (_factors(each, self.promised.metrics["rmse"]) for each in (self.promised, found))
        # A storm or a holiday can empty a whole day, which counts as one event.
        for sign, rows in ((1, len(now)), (-1, len(now) * (1 - target.order.trend))):
            usual, share = (float(np.mean(each**sign > limit)) for each in (before, now))
            if share > 0.05 and is_clear_rise(usual + 2 / len(before), share, rows):
                factor = float(np.median(now[now**sign > limit]))
                return target.fault(
                    f"has changed its scale in {share:.0%} of the rows, where it is {_against(factor)}. Before, "
                    f"{usual:.0%} were that far off"
                )
        return None

    def _is_worse(self, found: TaskEvaluation) -> bool:
        return lead_of(self.promised, found) > 3 and found.correlation < 0.95 * self.promised.correlation

    def _repaired_by_undoing(self, rows: pa.Table, columns: Mapping[str, Column]) -> Iterator[Fault]:
        """A change that no season explains is one whose undoing brings the champion's predictions back."""
        before = self.score(rows)
        trials = ((self.score(undone), fault) for undone, fault in self._undoings(rows, columns))
        best, fault = max(trials, key=lambda trial: trial[0].correlation, default=(before, None))
        regained = best.correlation - before.correlation > (self.promised.correlation - before.correlation) * 0.6
        if fault and regained and lead_of(best, before) > 3:
            yield fault

    def _undoings(self, rows: pa.Table, columns: Mapping[str, Column]) -> Iterator[tuple[pa.Table, Fault]]:
        inputs = set(rows.column_names) - {TARGET}
        suspects = most_shifted({name: each for name, each in columns.items() if name in inputs})
        for first, second in combinations(suspects, 2):
            if _could_hold(first, second) and _could_hold(second, first):
                swapped = _with(_with(rows, first.name, rows[second.name]), second.name, rows[first.name])
                yield swapped, swap_fault(first, second)
        for column in suspects:
            if len(column.numbers) and is_beyond(column.factor, math.sqrt(2)):
                values = rows[column.name].to_numpy()
                fault = column.fault(f"has changed its unit: {column.medians}")
                yield _with(rows, column.name, pa.array(values / column.factor)), fault
                if spread := column.numbers.std():
                    scores = (values - column.numbers.mean()) / spread
                    usual = np.array(column.before.quantiles)
                    yield _with(rows, column.name, pa.array(scores * usual.std() + usual.mean())), fault


def column_skill(values: pa.ChunkedArray, target: pa.ChunkedArray) -> float:
    """The skill of predicting each row's target from the other rows with the same value, or in the same bin."""
    if len(values) < _FEWEST_ROWS_TO_CORRELATE or values.type == FREE_TEXT:
        return 0.0
    # An id or a date has a cell for each row, but may be filled in only for one class.
    is_empty = np.asarray(values.is_null(nan_is_null=True)).astype(np.int64)
    return max(_cell_skill(_cells(values), target), _cell_skill(is_empty, target), _rank_fit(values, target))


def _cell_skill(cells: np.ndarray, target: pa.ChunkedArray) -> float:
    sizes = np.bincount(cells)[cells]
    truth = target.to_numpy()[:, None] if pa.types.is_floating(target.type) else _indicators(target)
    truth = truth - truth.mean(axis=0)
    sums = np.stack([np.bincount(cells, each) for each in truth.T], axis=1)
    predicted = (sums[cells] - truth) / np.maximum(sizes - 1, 1)[:, None]
    if not (spread := float((truth**2).sum())):
        return 0.0
    return 1 - float(((truth - predicted) ** 2).sum()) / spread


def _indicators(target: pa.ChunkedArray) -> Floats:
    """A column for each of the commonest labels, which stand for all."""
    is_lists = pa.types.is_list(target.type)
    labels = _cells(pc.list_flatten(target) if is_lists else target)
    rows = np.arange(len(target)).repeat(np.asarray(pc.list_value_length(target)) if is_lists else 1)
    commonest = np.argsort(-np.bincount(labels, minlength=1), kind="stable")[:_LEAK_BINS]
    return np.stack(
        [np.bincount(rows[labels == each], minlength=len(target)) > 0 for each in commonest], axis=1, dtype=np.float64
    )


def _rank_fit(values: pa.ChunkedArray, target: pa.ChunkedArray) -> float:
    """Bins blur a column that follows a long-tailed target exactly."""
    if (
        not all(pa.types.is_floating(each.type) for each in (values, target))
        or np.isnan(values.to_numpy()).mean() > 0.1
    ):
        return 0.0
    ranks = [np.searchsorted(np.sort(each), each) for each in (values.to_numpy(), target.to_numpy())]
    return float(np.corrcoef(*ranks)[0, 1] ** 2) if all(each.any() for each in ranks) else 0.0


def _cells(values: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_string(values.type):
        return np.asarray(pc.dictionary_encode(values.combine_chunks().fill_null("")).indices)
    numbers: Floats = values.to_numpy()
    present = np.sort(numbers[~np.isnan(numbers)])
    edges = np.unique(present[:: max(len(present) // _LEAK_BINS, 5)])
    # A common value, such as 0, gets a cell of its own.
    cells = np.searchsorted(edges, numbers, "left") + np.searchsorted(edges, numbers, "right")
    return np.where(np.isnan(numbers), 0, cells + 1)


def _factors(found: TaskEvaluation, error: float) -> Floats:
    """Each target's size against its prediction's. The usual error is added to both, so small values do not count."""
    actual, predicted = np.abs(np.array(found.mistakes.pairs)).T
    return np.where(actual > 0, (actual + error / 2) / np.maximum(predicted + error / 2, 1e-300), 1)


def _against(factor: float) -> str:
    return f"{factor:.2g} times what the champion predicts"


def lead_of(better: TaskEvaluation, worse: TaskEvaluation) -> float:
    """How far one correlation is above another, in standard errors of Fisher's transformation."""
    first, second = (math.atanh(max(min(each.correlation, 0.99), -0.99)) for each in (better, worse))
    return (first - second) / math.sqrt(sum(1 / max(each.effective_rows - 3, 1) for each in (better, worse)))


def _has_new_labels(target: Column) -> bool:
    return sum(share for label, share in target.now.shares.items() if label not in target.before.shares) > 0.3


def _could_hold(first: Column, second: Column) -> bool:
    """Whether the first column's values could be the second's."""
    if first.now.quantiles and second.before.quantiles:
        return second.extremes[0] <= first.now.median <= second.extremes[1]
    return bool(first.now.shares.keys() & second.before.shares.keys())


def _with(rows: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), name, values)
