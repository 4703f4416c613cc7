"""The rules and defaults of a config whose task is of type torch."""

from collections.abc import Mapping
from typing import Any

TORCH = "torch"
TRAINING_DEFAULTS = {"batch_size": 32, "max_epochs": 10, "patience": 3}
_ROUNDS_PER_EPOCH = 8
_FEWEST_STEPS_IN_A_ROUND = 16


def with_default_sync(given: Any) -> Any:
    """Make allreduce the default for type torch, in a config's settings before they are checked.

    Even in short rounds, averaging falls behind one large batch.
    """
    if not isinstance(given, Mapping):
        return given
    tasks = given.get("tasks")
    parallel = given.get("parallel") or {}
    if not isinstance(tasks, Mapping) or not isinstance(parallel, Mapping):
        return given
    is_torch = any(isinstance(task, Mapping) and task.get("type") == TORCH for task in tasks.values())
    # One replica has nothing to combine, and topk works only with averaging.
    keeps_averaging = str(parallel.get("replicas")) == "1" or parallel.get("compression") == "topk"
    if is_torch and not keeps_averaging:
        return {**given, "parallel": {"sync": "allreduce", **parallel}}
    return given


def fewest_rounds(steps: float) -> int:
    """Return the fewest rounds of averaging in an epoch of that many steps, for runs that need short rounds.

    Those are runs of a user's own module, since the replicas of a deep network drift apart sooner, and runs with topk
    compression, which sends only a part of the changes in each round.
    """
    return min(_ROUNDS_PER_EPOCH, int(steps / _FEWEST_STEPS_IN_A_ROUND))
