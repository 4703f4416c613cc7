"""Stopping a run whose numbers are no longer finite."""

from torch import Tensor

from shardfit.configs.schema import Config
from shardfit.core.errors import DivergedError
from shardfit.learning.training.optimizers import base_rate

_MOST_SUGGESTED_RATE = 0.01


def require_finite(weights: Tensor, before: Tensor, config: Config, when: str) -> None:
    """Raise if a weight has become infinite or NaN. A module may hold a mask of infinities, which never moves."""
    # The sum is the quick test.
    if weights.sum().isfinite():
        return
    is_unchanged = weights.isclose(before, rtol=0, atol=0, equal_nan=True)
    if not (weights.isfinite() | is_unchanged).all():
        raise diverged(config, when, "the weights are")


def diverged(config: Config, when: str, what: str) -> DivergedError:
    """Make the error that says what is no longer finite, and which rates to lower."""
    rate = base_rate(config.training.optimizer)
    suggested = min(rate / 10, _MOST_SUGGESTED_RATE)
    parallel = config.parallel
    outer = f", or parallel.outer_lr from {parallel.outer_lr:g}" if "outer_lr" in parallel.mode.keys else ""
    return DivergedError(
        f"Training diverged in {when}: {what} not finite, and nothing from that point was committed. "
        f"Lower training.optimizer.lr from {rate:g}, say to {suggested:g}{outer}."
    )
