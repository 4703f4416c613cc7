"""Telling real drift from a faulty export that a model can learn."""

from collections.abc import Sequence
from enum import Enum, auto

from shardfit.learning.metrics.differences import Difference
from shardfit.promotion.evidence import Circumstances, Paired, TaskEvidence
from shardfit.promotion.limits import CLEAR_ERRORS, SUSPECT_ERRORS

REFUTATION = "The rows that came next follow the old ones, so what looked like drift on an earlier night was a fault."


class Drift(Enum):
    """What is known of a challenger that has learnt from the new rows what the old ones contradict.

    On the first night, a faulty export that a model can learn looks just like drift. The rows that come next tell.
    """

    UNCONFIRMED = auto()
    CONFIRMED = auto()
    REFUTED = auto()


def find_drift(task: str, evidence: TaskEvidence, night: Circumstances) -> Drift | None:
    """Tell whether a real change in the data explains why the challenger is worse on the champion's old rows.

    Return None if nothing speaks for that, or if the data is in doubt: old rows were rewritten or replaced, or a file
    stopped an earlier night. A gain on the new rows, or a loss on old rows that are given the new dates, is unconfirmed
    drift. The `later` rows, which came after a night that was held for it, confirm it by a win if they are like the
    held ones, or refute it by losses. It stays refuted while the refuted rows are still in the data.
    """
    if evidence.is_rewritten or evidence.is_replaced or night.is_suspect:
        return None
    if night.has_refuted_rows:
        return Drift.REFUTED
    if _first_win(evidence.later, SUSPECT_ERRORS) and not _is_back_to_normal(evidence):
        return Drift.CONFIRMED
    if evidence.later and all(each.difference.is_loss(0, SUSPECT_ERRORS) for each in evidence.later):
        return Drift.REFUTED
    if _first_win(evidence.on_new_rows, CLEAR_ERRORS) or loss_at_new_dates(task, evidence, night):
        return Drift.UNCONFIRMED
    return None


def loss_at_new_dates(task: str, evidence: TaskEvidence, night: Circumstances) -> str | None:
    """Say how much the challenger loses on old rows that are given the new rows' dates, if that is beyond doubt.

    Seasons and trends make those rows a rough test. So the whole interval must be a clear loss, on top of what the
    new dates cost the champion.
    """
    if evidence.old_at_new_dates is None or evidence.old is None:
        return None
    moved = evidence.old_at_new_dates.difference
    usual_error = evidence.old.difference.champion
    cost_of_the_dates = max(moved.champion / usual_error - 1, 0) if usual_error else 0
    if moved.interval[0] <= cost_of_the_dates + night.clear_loss(task):
        return None
    return f"On {task!r} its error is {moved} against the champion's, on {moved.rows:,} old rows with the new dates."


def awaiting_sentence(harm: str, evidence: TaskEvidence) -> str:
    """Say why a challenger is held until later rows show a drift or a fault. `harm` tells of its loss on old rows."""
    sentences = [harm]
    if gain := _first_win(evidence.on_new_rows, CLEAR_ERRORS):
        sentences.append(f"But it is {gain} on {gain.rows:,} new rows.")
    sentences.append("The next rows will tell whether that is drift or a faulty export.")
    return " ".join(sentences)


def confirming_sentence(task: str, evidence: TaskEvidence) -> str:
    """Say that the newest rows confirm a drift, and by how much the challenger leads on them."""
    later = _first_win(evidence.later, SUSPECT_ERRORS)
    assert later is not None
    return f"On {task!r} the {later.rows:,} newest rows confirm a drift, with {later}."


def _is_back_to_normal(evidence: TaskEvidence) -> bool:
    """Whether the champion's error rose on the new rows, and on the `later` ones is nearer to that on its old rows.

    The change has then not gone on, and a win on so few rows is luck.
    """
    if evidence.old is None or not evidence.on_new_rows:
        return False
    usual = evidence.old.difference.champion
    raised = max(each.difference.champion for each in evidence.on_new_rows)
    later = max(each.difference.champion for each in evidence.later)
    return raised > usual and later - usual < raised - later


def _first_win(pairs: Sequence[Paired], errors: float) -> Difference | None:
    """Find the first comparison in which the challenger clearly beats the champion, and return their difference.

    It must lead by so many standard `errors`, with predictions that correlate with the labels.
    """
    wins = (each.difference for each in pairs if each.follows_the_labels and each.difference.is_gain(errors))
    return next(wins, None)
