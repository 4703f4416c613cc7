"""The metrics that a config may name, and which way each is better."""

_CLASS_METRICS = ("accuracy", "f1", "micro_f1", "precision", "recall", "auc", "average_precision")
METRICS = ("loss", *_CLASS_METRICS, "span_f1", "token_f1", "rmse", "mae", "r2", "pinball")
SKILL = "skill"
GATE_METRICS = (*METRICS, SKILL)

_LOWER = {"loss", "error", "rmse", "mse", "mae", "pinball", "perplexity"}
_HIGHER = {"score", "accuracy", "f1", "precision", "recall", "auc", "r2", SKILL}


def is_lower_better(name: str) -> bool:
    return bool(_LOWER & set(name.lower().split("_")))


def has_direction(name: str) -> bool:
    """A module's own metric tells by a word in its name, as in word_error or top5_accuracy."""
    return is_lower_better(name) or bool(_HIGHER & set(name.lower().split("_")))
