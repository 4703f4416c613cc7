"""Stopping a run whose numbers are no longer finite."""

from torch import Tensor

from shardfit.configs.schema import Config
from shardfit.core.errors import DivergedError
from shardfit.learning.training.optimizers import base_rate


def require_finite(weights: Tensor, before: Tensor, config: Config, when: str) -> None:
    # The sum is the quick test. A module may hold a mask of infinities, which never moves.
    if not weights.sum().isfinite() and not (weights.isfinite() | weights.isclose(before, 0, 0, equal_nan=True)).all():
        raise diverged(config, when, "the weights are")


def diverged(config: Config, when: str, what: str) -> DivergedError:
    rate = base_rate(config.training.optimizer)
    parallel = config.parallel
    outer = f", or parallel.outer_lr from {parallel.outer_lr:g}" if "outer_lr" in parallel.mode.keys else ""
    return DivergedError(
        f"Training diverged in {when}: {what} not finite, and nothing from that point was committed. "
        f"Lower training.optimizer.lr from {rate:g}, say to {min(rate / 10, 0.01):g}{outer}."
    )
