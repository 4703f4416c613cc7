"""Whether a challenger is clearly worse than the champion in some segment of the rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean

from shardfit.core.errors import listed
from shardfit.promotion.gate import Ruling
from shardfit.promotion.limits import CLEAR_ERRORS, CLEAR_LOSS, MOST_SHOWN
from shardfit.storage.runs.night_findings import Breakdown, SegmentScores


@dataclass(frozen=True)
class JudgedSegment:
    """A segment's scores, with the `interval` of the change in its error.

    All of a night's intervals hold together at about 95%.
    """

    task: str
    scores: SegmentScores
    interval: tuple[float, float] | None

    @property
    def is_clearly_worse(self) -> bool:
        """Whether even the low end of the interval is a rise in error beyond the luck of training."""
        return self.interval is not None and self.interval[0] > CLEAR_LOSS

    @property
    def change(self) -> str:
        """The change in the segment's error and its interval, as text. It is empty for too few rows."""
        if self.scores.difference is None or self.interval is None:
            return ""
        return f"{self.scores.difference.change:+.1%} ({self.interval[0]:+.1%} to {self.interval[1]:+.1%})"


def judged_segments(breakdowns: Mapping[str, Breakdown]) -> list[JudgedSegment]:
    """Give each segment an interval for the change in its error from the champion to the challenger.

    It is widened for the luck of training, and by Bonferroni's rule for the number of segments.
    """
    columns: dict[tuple[str, str], list[SegmentScores]] = {}
    for task, breakdown in breakdowns.items():
        for scores in breakdown.segments:
            columns.setdefault((task, scores.column), []).append(scores)
    count = sum(each.difference is not None for segments in columns.values() for each in segments)
    errors = -NormalDist().inv_cdf(NormalDist().cdf(-CLEAR_ERRORS) / max(count, 1))
    judged = []
    for (task, _), segments in columns.items():
        for scores in segments:
            interval = None
            if found := scores.difference:
                others = [each.difference.change for each in segments if each.difference and each is not scores]
                reach = errors * math.hypot(found.error, _luck(others))
                interval = found.within(reach)
            judged.append(JudgedSegment(task, scores, interval))
    return judged


def _luck(changes: Sequence[float]) -> float:
    """Estimate how far retraining moves a segment's error by chance, from the `changes` in the other segments.

    Another seed alone makes a model truly worse in some segments and better in others. Gains may also come from more
    data, so this is the root mean square of the rises alone, with their squares doubled to stand for both sides.
    """
    return math.sqrt(2 * fmean(max(change, 0) ** 2 for change in changes)) if changes else 0.0


def held_to_segments(ruling: Ruling, breakdowns: Mapping[str, Breakdown]) -> Ruling:
    """Reject a challenger that would otherwise serve, if it is clearly worse in a segment.

    After a drift it is meant to be worse on the old rows, of which the segments mostly consist.
    """
    if not ruling.passes or ruling.drift is not None:
        return ruling
    worse = [each for each in judged_segments(breakdowns) if each.is_clearly_worse]
    if not worse:
        return ruling
    sentences = [
        f"On {each.task!r} it is clearly worse where {each.scores.column!r} is {listed([each.scores.value])}: its "
        f"error is {each.change} against the champion's, on {each.scores.rows:,} rows."
        for each in worse[:MOST_SHOWN]
    ]
    if len(worse) > MOST_SHOWN:
        sentences.append(f"The report has all {len(worse):,} such segments.")
    sentences.append("To take it anyway, retrain once with --accept-data.")
    return replace(ruling, outcome="rejected", reason=" ".join(sentences))
