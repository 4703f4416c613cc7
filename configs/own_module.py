"""The rules and defaults of a config whose task is of type torch."""

from collections.abc import Mapping
from typing import Any

TORCH = "torch"
TRAINING_DEFAULTS = {"batch_size": 32, "max_epochs": 10, "patience": 3}
_ROUNDS_PER_EPOCH = 8
_FEWEST_STEPS_IN_A_ROUND = 16


def with_default_sync(given: Any) -> Any:
    """Of a config's settings before they are checked. Even in short rounds, averaging falls behind one large batch."""
    tasks = given.get("tasks") if isinstance(given, Mapping) else None
    if not isinstance(tasks, Mapping) or not isinstance(parallel := given.get("parallel") or {}, Mapping):
        return given
    is_own = any(isinstance(task, Mapping) and task.get("type") == TORCH for task in tasks.values())
    averages = str(parallel.get("replicas")) == "1" or parallel.get("compression") == "topk"
    return {**given, "parallel": {"sync": "allreduce", **parallel}} if is_own and not averages else given


def fewest_rounds(steps: float) -> int:
    """In an epoch of that many steps. Deep networks drift apart sooner, and topk sends a part in each."""
    return min(_ROUNDS_PER_EPOCH, int(steps / _FEWEST_STEPS_IN_A_ROUND))
