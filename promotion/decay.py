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
    rise = found.metrics["loss"] - found.promised["loss"]
    # The best epoch was picked on the dev rows, so a small rise is to be expected.
    return rise - CLEAR_ERRORS * found.errors["loss"] > CLEAR_LOSS * abs(found.promised["loss"])


def is_stale(promotion: Decision, settings: RetrainConfig, now: datetime) -> bool:
    """Whether a champion has been in use for longer than `retrain.stale_after`."""
    if settings.stale_after is None:
        return False
    return (now - promotion.at) / timedelta(seconds=1) > Length.of(settings.stale_after).amount
