"""The rules and defaults of a config whose task is of type torch."""

from collections.abc import Mapping
from typing import Any

TORCH = "torch"
TRAINING_DEFAULTS = {"batch_size": 32, "max_epochs": 10, "patience": 3}
# With more, averaged replicas fall behind one large batch even in short rounds.
_MOST_AVERAGED_REPLICAS = 3
_ROUNDS_PER_EPOCH, _FEWEST_STEPS_IN_A_ROUND = 8, 16


def with_default_sync(given: Any) -> Any:
    """Of a config's settings before they are checked."""
    tasks, parallel = (given.get(key) if isinstance(given, Mapping) else None for key in ("tasks", "parallel"))
    if not (isinstance(tasks, Mapping) and isinstance(parallel, Mapping)):
        return given
    is_own = any(isinstance(task, Mapping) and task.get("type") == TORCH for task in tasks.values())
    replicas = str(parallel.get("replicas"))
    is_many = replicas.isdecimal() and int(replicas) > _MOST_AVERAGED_REPLICAS
    return {**given, "parallel": {"sync": "allreduce", **parallel}} if is_own and is_many else given


def fewest_rounds(steps: float) -> int:
    """In an epoch of that many steps. Deep networks drift apart sooner than the built-in ones."""
    return min(_ROUNDS_PER_EPOCH, int(steps / _FEWEST_STEPS_IN_A_ROUND))
