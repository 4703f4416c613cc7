"""Whether the model in use is no longer what it was."""

from datetime import datetime, timedelta

from shardfit.configs.retraining import RetrainConfig
from shardfit.core.spans import Length
from shardfit.promotion.limits import CLEAR_EVIDENCE, CLEAR_LOSS
from shardfit.storage.registry.entries import Decision, NewRows


def has_decayed(found: NewRows) -> bool:
    """Whether a champion's loss on the rows that came after it is clearly above that on its own dev rows."""
    if not all("loss" in each for each in (found.metrics, found.promised, found.errors)):
        return False
    rise = found.metrics["loss"] - found.promised["loss"]
    return rise > max(CLEAR_LOSS * abs(found.promised["loss"]), CLEAR_EVIDENCE * found.errors["loss"])


def is_stale(promotion: Decision, settings: RetrainConfig, now: datetime) -> bool:
    if settings.stale_after is None:
        return False
    return (now - promotion.at) / timedelta(seconds=1) > Length.of(settings.stale_after).amount
