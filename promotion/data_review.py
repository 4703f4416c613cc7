"""The data checks of a retrain. A column that looks broken stops the night only if that harms the champion."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.configs.metric_names import SKILL
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.profiles.profiles import TARGET
from shardfit.learning.targets.row_weights import WEIGHT
from shardfit.promotion.column_changes import Column, Fault, has_become_common, is_beyond, scale_factor
from shardfit.promotion.data_checks import DataChecks
from shardfit.promotion.folds import FoldScores
from shardfit.promotion.limits import (
    CLEAR_ERRORS,
    CLEAR_EVIDENCE,
    CLEAR_LOSS,
    FEWEST_ROWS,
    KEPT_CORRELATION,
    MOST_SHOWN,
    NOTABLE_SHARE,
)


@dataclass(frozen=True)
class Finding:
    """What the checks found in one column of some rows. `file` is set if those are of one file."""

    place: str
    file: str | None
    column: str
    text: str
    is_harmful: bool = True


@dataclass(frozen=True)
class DataReview:
    """The data checks of one task, with the champion to measure harm.

    `score` and `evaluate` run the champion on rows whose numbers are named. `own_rows` are some of its dev rows.
    """

    checks: DataChecks
    score: Callable[[pa.Table], FoldScores] | None
    evaluate: Callable[[pa.Table], TaskEvaluation] | None
    own_rows: pa.Table | None

    def findings(
        self,
        place: str,
        file: str | None,
        rows: pa.Table,
        rewritten: Collection[str] = (),
        spared: Collection[str] = (),
    ) -> Iterator[Finding]:
        """Check rows against the champion's training data, and yield each fault, with whether it harms the champion.

        `place` names the rows in messages, and `file` is set if they are of one file. In the `rewritten` columns they
        are old rows with new values. The `spared` columns are not checked.
        """
        columns = {name: each for name, each in self.checks.columns(rows, rewritten).items() if name not in spared}
        faults = list(self.checks.faults(columns))
        harmful = self._harmful_columns([fault.column for fault in faults], rows)
        for fault in faults:
            yield Finding(place, file, fault.column, fault.text, fault.column in harmful)
        # A broken input also breaks the champion's predictions, which would then blame the target.
        if not faults and TARGET in columns and (fault_of_target := self._target_fault(columns[TARGET], rows)):
            yield Finding(place, file, TARGET, fault_of_target.text)

    def placeholder_in_target(self, place: str, file: str, rows: pa.Table) -> Iterator[Finding]:
        """Find a number that stands for a missing target in some new rows, such as 0 for one that comes late.

        The gate would miss it among the newest rows, which only a refit trains on.
        """
        target = self.checks.columns(rows).get(TARGET)
        if not (self.score and target and len(target.numbers)):
            return
        value, now, usual = target.commonest_number
        if not has_become_common(usual, now, len(rows)):
            return
        has_it = pc.equal(rows[TARGET], value)
        with_it = rows.filter(has_it)
        others = rows.filter(pc.invert(has_it))
        if min(len(with_it), len(others)) < FEWEST_ROWS:
            return
        error = self.score(with_it).mean_error()
        usual_error = self.score(others).mean_error()
        if error > self.checks.limits.max_seasonal_target_change * usual_error:
            fault = target.fault(
                f"is {value:,.6g} in {now:.0%} of the rows, which it rarely was. The champion is off by {error:,.4g} "
                f"there, and by {usual_error:,.4g} in the others. If that is a cap or stands for a missing target, "
                "leave those rows out"
            )
            yield Finding(place, file, TARGET, fault.text)

    def _harmful_columns(self, columns: Sequence[str], rows: pa.Table) -> Sequence[str]:
        """Pick the suspect columns that harm the champion. If none does by itself, they may all do so together."""
        harmful = [column for column in columns if self._do_harm([column], rows)]
        if not harmful and len(columns) > 1 and self._do_harm(columns, rows):
            return columns
        return harmful

    def _do_harm(self, columns: Sequence[str], rows: pa.Table) -> bool:
        """Tell whether the values that these columns have in `rows` harm the champion.

        They do if it is clearly worse on those rows, and on its own dev rows too once those are given such values.
        Where that cannot be measured, harm is assumed.
        """
        if {TARGET, WEIGHT}.intersection(columns) or not (self.score and self.own_rows):
            return True
        if self.score(rows).mean_error() <= (1 + CLEAR_LOSS) * self._on_own_rows.mean_error():
            return False
        altered = self.own_rows
        drawn = rows.take(np.random.default_rng(0).integers(len(rows), size=len(altered)))
        for column in columns:
            if column not in rows.column_names or column not in altered.column_names:
                # It is an aspect of a text, such as its length.
                return True
            altered = altered.set_column(altered.column_names.index(column), column, drawn[column])
        return self.score(altered).against(self._on_own_rows).is_loss(CLEAR_LOSS, CLEAR_ERRORS)

    @cached_property
    def _on_own_rows(self) -> FoldScores:
        """The champion's scores on its own dev rows, against which harm is measured."""
        assert self.score and self.own_rows
        return self.score(self.own_rows)

    def _target_fault(self, target: Column, rows: pa.Table) -> Fault | None:
        """Find a fault in a numeric target: a value that would dominate the loss, or a change of sign or unit.

        A change that the champion predicts is no fault.
        """
        limits = self.checks.limits
        values = target.numbers
        if not len(values):
            return None
        furthest = values[np.abs(values).argmax()]
        usual = np.array(target.before.quantiles)
        outweighs_all = (furthest - usual.mean()) ** 2 > self.checks.profile.rows * usual.var()
        if outweighs_all and abs(furthest) > limits.max_seasonal_change * max(map(abs, target.extremes)):
            low, high = target.extremes
            return target.fault(f"lay between {low:,.4g} and {high:,.4g}, and now has the value {furthest:,.10g}")
        # A season that crosses zero, as temperatures do, changes the sign and any ratio.
        crosses_zero = target.trends and target.extremes[0] < 0 < target.extremes[1]
        if not self.evaluate or len(values) < FEWEST_ROWS or crosses_zero:
            return None
        actual, predicted = np.array(self.evaluate(rows).mistakes.pairs).T
        opposite_share = np.mean(np.sign(actual) == -np.sign(predicted))
        if opposite_share > 1 - NOTABLE_SHARE and np.sign(actual).mean() * np.sign(usual).mean() < 0:
            return target.fault(f"has changed its sign: {target.medians}")
        # A season or a segment moves the target too, but then the champion foresees it. A weak champion is no
        # evidence, so the target's own past must agree.
        limit = limits.max_seasonal_target_change if target.trends else limits.max_scale_change
        factor = scale_factor(predicted, actual)
        if is_beyond(factor, limit) and is_beyond(target.factor, limits.max_scale_change):
            return target.fault(
                f"has changed its scale: {target.medians}, {factor:.2g} times what the champion predicts"
            )
        return None


def has_lost_its_skill(found: TaskEvaluation, promised: TaskEvaluation) -> bool:
    """Tell whether a model that had skill on its dev rows, `promised`, clearly has next to none on others, `found`.

    Both its skill and the correlation of its predictions with the targets must have fallen to a small share, and the
    correlation by more than chance explains. `evidence` is that correlation in standard errors.
    """
    if promised.evidence < CLEAR_EVIDENCE or found.metrics[SKILL] > KEPT_CORRELATION * promised.metrics[SKILL]:
        return False
    error = 1 / math.sqrt(found.effective_rows)
    lost = promised.correlation - found.correlation
    return found.correlation < KEPT_CORRELATION * promised.correlation and lost > CLEAR_EVIDENCE * error


def sentences_of(findings: Iterable[Finding]) -> list[str]:
    """Give one sentence for each column, with the first place that showed its fault."""
    by_column: dict[str, list[Finding]] = {}
    for finding in findings:
        by_column.setdefault(finding.column, []).append(finding)
    sentences = []
    for first, *others in by_column.values():
        more = len({each.file for each in others if each.file} - {first.file})
        place = f"{first.place} and {more:,} more" if more else first.place
        sentences.append(f"{place}: {first.text}")
    if rest := sentences[MOST_SHOWN:]:
        return [*sentences[:MOST_SHOWN], f"{len(rest):,} more columns are left out here."]
    return sentences
