"""The metrics that a config may name, and which way each is better."""

import re
from collections.abc import Collection, Mapping, Sequence

_CLASS_METRICS = ("accuracy", "f1", "micro_f1", "precision", "recall", "auc", "average_precision")
METRICS = ("loss", *_CLASS_METRICS, "span_f1", "token_f1", "rmse", "mae", "r2", "pinball")
SKILL = "skill"
GATE_METRICS = (*METRICS, SKILL)

_LOWER = {"loss", "error", "rmse", "mse", "mae", "pinball", "perplexity"}
_HIGHER = {"score", "accuracy", "f1", "precision", "recall", "auc", "r2", SKILL}


Directions = Mapping[str, str]
"""For some of a module's metrics, "higher" or "lower", as `training.directions` has them."""


def is_lower_better(name: str, directions: Directions | None = None) -> bool:
    """Tell whether less of a metric is better, by `directions` or else by the words in its name."""
    if directions and name in directions:
        return directions[name] == "lower"
    return bool(_LOWER & _words_of(name))


def has_direction(name: str, directions: Directions | None = None) -> bool:
    """Tell whether `directions` or a word in the name, as in word_error or recall@20, says which way is better."""
    return name in (directions or {}) or bool((_LOWER | _HIGHER) & _words_of(name))


def verdict_on(name: str, interval: Sequence[float] | None, directions: Directions | None = None) -> str:
    """Call a change of a metric better or worse if its whole interval says so, and else nothing."""
    if interval is None or not has_direction(name, directions):
        return ""
    low, high = interval
    if low <= 0 <= high:
        return ""
    has_fallen = high < 0
    return "better" if has_fallen == is_lower_better(name, directions) else "worse"


def split_metric(name: str, tasks: Collection[str]) -> tuple[str, str]:
    """Split TASK.METRIC. The task is empty if the name starts with none, as map@0.5 does."""
    task = max((each for each in tasks if name.startswith(f"{each}.")), key=len, default="")
    return task, name.removeprefix(f"{task}.")


def _words_of(name: str) -> set[str]:
    """Split a metric's name into lower-case words, such as recall and 20 for Recall@20."""
    return set(re.split(r"[\W_]+", name.lower()))
