"""Reading clulab's `mtl.*` HOCON configs as shardfit settings."""

import logging
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from shardfit.configs.formats.files import Allowance, too_deep
from shardfit.core.errors import InputError
from shardfit.core.extras import import_extra

logger = logging.getLogger("shardfit")

SUFFIXES = (".conf", ".hocon")

_EMBEDDING_KEYS = {
    "learnedWordEmbeddingSize": "word_size",
    "charEmbeddingSize": "character_size",
    "charRnnStateSize": "character_state",
    "posTagEmbeddingSize": "pos_size",
    "neTagEmbeddingSize": "entity_size",
    "distanceEmbeddingSize": "distance_size",
    "distanceWindowSize": "distance_window",
    "positionEmbeddingSize": "position_size",
    "useIsPredicate": "predicate_flag",
}
_RNN_KEYS = {"numLayers": ("layers", 1), "type": ("rnn", "lstm"), "useHighwayConnections": ("highway", False)}
_TASK_KEYS = {"train": "train", "dev": "dev", "test": "test", "weight": "weight", "layers.final.inference": "inference"}


def read_hocon(path: Path, text: str) -> dict[str, Any]:
    """Read every value of the file, by dotted key."""
    pyhocon = import_extra("pyhocon", extra="hocon", needed_by=f"The HOCON config {path}")
    pyparsing = import_extra("pyparsing", extra="hocon", needed_by=f"The HOCON config {path}")
    allowance = Allowance(str(path))

    class Parser(pyhocon.ConfigParser):  # type: ignore[name-defined, misc]
        @classmethod
        def _do_substitute(cls, substitution: object, value: object, *rest: Any) -> Any:
            # Each ${reference} is copied as the file is parsed.
            allowance.spend(value)
            return super()._do_substitute(substitution, value, *rest)

    try:
        return dict(_flatten(Parser.parse(text, basedir=str(path.parent))))
    except RecursionError:
        raise too_deep(str(path)) from None
    except (pyhocon.ConfigException, pyparsing.ParseBaseException, OSError) as error:
        raise InputError(
            f"{path} is not valid HOCON: {str(error).rstrip('.')}. Check its braces and quotes."
        ) from error


def translate(path: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    """Give the same job in shardfit's dotted keys, with each task as one value. A warning names the rest."""
    left = dict(values)

    def required(key: str) -> Any:
        if key not in left:
            raise InputError(f"{path}: {key} is missing. Add it.")
        return left.pop(key)

    task_count = required("mtl.numberOfTasks")
    if not isinstance(task_count, int):
        raise InputError(f"{path}: mtl.numberOfTasks is {task_count!r}. Give a whole number.")
    tasks: dict[str, dict[str, Any]] = {}
    for prefix in (f"mtl.task{number}." for number in range(1, task_count + 1)):
        name = str(required(prefix + "name"))
        if name in tasks:
            raise InputError(f"{path}: {prefix}name is {name!r}, like an earlier task's. Give each its own name.")
        tasks[name] = {"type": left.pop(prefix + "type", "basic"), "train": required(prefix + "train")}
        tasks[name] |= {ours: left.pop(prefix + key) for key, ours in _TASK_KEYS.items() if prefix + key in left}
    shards = left.pop("mtl.shardsPerEpoch", 10)
    settings = {
        "name": path.stem,
        "tasks": tasks,
        "parallel.shards_per_epoch": shards,
        "parallel.replicas": 1 if shards == 1 else 2,
        "training.max_epochs": left.pop("mtl.maxEpochs", 100),
        "training.patience": left.pop("mtl.epochPatience", 5),
        "training.optimizer.lr": left.pop("mtl.learningRate", 0.001),
        "training.optimizer.name": left.pop("mtl.trainer", "adam"),
    }
    if "mtl.batchSize" in left:
        settings["training.batch_size"] = left.pop("mtl.batchSize")
    if any(task["type"] == "dual" for task in tasks.values()):
        settings["model.head_hidden"] = 0
    settings |= _layers(left)
    settings |= {key.removeprefix("shardfit."): left.pop(key) for key in values if key.startswith("shardfit.")}
    if left:
        logger.warning("%s: shardfit cannot honour these keys, and trains without them: %s.", path, ", ".join(left))
    return settings


def _layers(left: dict[str, Any]) -> dict[str, Any]:
    """Translate the keys of the encoder's layers, and take them out of `left`."""
    initial = "mtl.layers.initial."
    encoder = {ours: left.pop(initial + key) for key, ours in _EMBEDDING_KEYS.items() if initial + key in left}
    # There, -1 turns a feature off, which is our default.
    encoder = {"character_state": 16} | {key: value for key, value in encoder.items() if value != -1}
    prefixes = (f"mtl.layers.intermediate{number}." for number in count(1))
    blocks = list(takewhile(lambda prefix: prefix + "rnnStateSize" in left, prefixes))
    encoder["hidden"] = [left.pop(prefix + "rnnStateSize") for prefix in blocks]
    for key, (ours, default) in _RNN_KEYS.items():
        encoder[ours] = _take_common(left, [prefix + key for prefix in blocks], default)
    dropout = _take_common(left, [key for key in left if key.endswith(".dropoutProb")], 0)
    return {f"model.encoder.{key}": value for key, value in encoder.items()} | {"model.dropout": dropout}


def _take_common(left: dict[str, Any], keys: list[str], default: Any) -> Any:
    """Return the first value of these keys, and take those that have it out of `left`.

    One of our settings stands for them all, so those that differ are left over.
    """
    value = next((left[key] for key in keys if key in left), default)
    for key in keys:
        if left.get(key) == value:
            del left[key]
    return value


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
