"""Whether the model in use is no longer what it was."""

from datetime import datetime, timedelta

from shardfit.configs.retraining import RetrainConfig
from shardfit.core.spans import Length
from shardfit.promotion.limits import CLEAR_ERRORS, CLEAR_LOSS
from shardfit.storage.registry.entries import Decision, NewRows


def has_decayed(found: NewRows) -> bool:
    """Tell whether a champion's loss on the rows that came after it is clearly above that on its own dev rows."""
    if not all("loss" in each for each in (found.metrics, found.promised, found.errors)):
        return False
    # The best epoch was picked on the dev rows, so a small rise is to be expected.
    return _rise(found) - CLEAR_ERRORS * found.errors["loss"] > CLEAR_LOSS * abs(found.promised["loss"])


def has_decayed_as_far(found: NewRows, earlier: NewRows) -> bool:
    """Tell whether a champion has decayed on some rows, to a loss nearer that on `earlier` ones than to its promise."""
    return has_decayed(found) and _rise(found) > _rise(earlier) - _rise(found)


def _rise(found: NewRows) -> float:
    """Give how far a champion's loss on the rows that came after it is above that on its own dev rows."""
    return found.metrics["loss"] - found.promised["loss"]


def is_stale(promotion: Decision, settings: RetrainConfig, now: datetime) -> bool:
    """Whether a champion has been in use for longer than `retrain.stale_after`."""
    if settings.stale_after is None:
        return False
    return (now - promotion.at) / timedelta(seconds=1) > Length.of(settings.stale_after).amount
