"""Which epoch is best, and when to stop."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardfit.configs.schema import TrainingConfig


@dataclass(frozen=True)
class Verdict:
    """Epochs count from 1; before the first, both numbers are 0."""

    epochs: int
    best_epoch: int
    finished: bool


def judge(scores: Sequence[float | None], training: TrainingConfig) -> Verdict:
    """Replay the stopping rule over each epoch's dev score, up to the epoch at which it stops.

    An epoch with no score, for want of dev rows, counts as the best so far.
    """
    best_epoch, best_score = 0, None
    for epoch, score in enumerate(scores, start=1):
        if score is None or best_score is None or score > best_score:
            best_epoch, best_score = epoch, score
        if epoch >= training.max_epochs or epoch - best_epoch >= training.patience:
            return Verdict(epoch, best_epoch, finished=True)
    return Verdict(len(scores), best_epoch, finished=False)
