"""Reading clulab's `mtl.*` HOCON configs as shardfit settings."""

import logging
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from shardfit.configs.formats.files import SizeCounter, too_deep
from shardfit.core.errors import InputError
from shardfit.core.extras import import_extra

logger = logging.getLogger("shardfit")

SUFFIXES = (".conf", ".hocon")

# The size with which clulab turns a feature off. Such a key keeps our default.
_OFF = -1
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
# For each of clulab's keys, ours and clulab's default.
_RNN_KEYS = {"numLayers": ("layers", 1), "type": ("rnn", "lstm"), "useHighwayConnections": ("highway", False)}
_TASK_KEYS = {"train": "train", "dev": "dev", "test": "test", "weight": "weight", "layers.final.inference": "inference"}


def read_hocon(path: Path, text: str) -> dict[str, Any]:
    """Parse the text of a HOCON config, and return its values by dotted key. `path` anchors its includes."""
    pyhocon = import_extra("pyhocon", extra="hocon", needed_by=f"The HOCON config {path}")
    pyparsing = import_extra("pyparsing", extra="hocon", needed_by=f"The HOCON config {path}")
    size = SizeCounter(str(path))

    class Parser(pyhocon.ConfigParser):  # type: ignore[name-defined, misc]
        @classmethod
        def _do_substitute(cls, substitution: object, value: object, *rest: Any) -> Any:
            """Count a referenced value against the size limits, before pyhocon copies it into place."""
            # Each ${reference} is copied as the file is parsed.
            size.add(value)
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
    """Translate a clulab config's `mtl.*` values into shardfit's dotted keys, and warn of those that have no match."""
    unused = dict(values)

    tasks = _take_tasks(path, unused)
    shards = unused.pop("mtl.shardsPerEpoch", 10)
    settings = {
        "name": path.stem,
        "tasks": tasks,
        "parallel.shards_per_epoch": shards,
        "parallel.replicas": 1 if shards == 1 else 2,
        "training.max_epochs": unused.pop("mtl.maxEpochs", 100),
        "training.patience": unused.pop("mtl.epochPatience", 5),
        "training.optimizer.lr": unused.pop("mtl.learningRate", 0.001),
        "training.optimizer.name": unused.pop("mtl.trainer", "adam"),
    }
    if "mtl.batchSize" in unused:
        settings["training.batch_size"] = unused.pop("mtl.batchSize")
    if any(task["type"] == "dual" for task in tasks.values()):
        settings["model.head_hidden"] = 0
    settings |= _take_layers(unused)
    for key in values:
        if key.startswith("shardfit."):
            settings[key.removeprefix("shardfit.")] = unused.pop(key)
    if unused:
        logger.warning("%s: shardfit cannot honour these keys, and trains without them: %s.", path, ", ".join(unused))
    return settings


def _take_tasks(path: Path, unused: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Translate the numbered tasks to tasks by name, and take their keys out of `unused`."""

    def required(key: str) -> Any:
        """Take a key's value out of `unused`, or raise InputError if it is missing."""
        if key not in unused:
            raise InputError(f"{path}: {key} is missing. Add it.")
        return unused.pop(key)

    task_count = required("mtl.numberOfTasks")
    if not isinstance(task_count, int):
        raise InputError(f"{path}: mtl.numberOfTasks is {task_count!r}. Give a whole number.")
    tasks: dict[str, dict[str, Any]] = {}
    for number in range(1, task_count + 1):
        prefix = f"mtl.task{number}."
        name = str(required(prefix + "name"))
        if name in tasks:
            raise InputError(f"{path}: {prefix}name is {name!r}, like an earlier task's. Give each its own name.")
        tasks[name] = {"type": unused.pop(prefix + "type", "basic"), "train": required(prefix + "train")}
        tasks[name] |= _take_renamed(unused, prefix, _TASK_KEYS)
    return tasks


def _take_layers(unused: dict[str, Any]) -> dict[str, Any]:
    """Translate clulab's keys for embeddings, RNN layers and dropout, and take them out of `unused`.

    A size of -1 turns a feature off there, and keeps our default. Where one of our settings stands for all layers, the
    first value wins, and keys that differ stay in `unused`.
    """
    encoder: dict[str, Any] = {"character_state": 16}
    for key, value in _take_renamed(unused, "mtl.layers.initial.", _EMBEDDING_KEYS).items():
        if value != _OFF:
            encoder[key] = value
    prefixes = (f"mtl.layers.intermediate{number}." for number in count(1))
    blocks = list(takewhile(lambda prefix: prefix + "rnnStateSize" in unused, prefixes))
    encoder["hidden"] = [unused.pop(prefix + "rnnStateSize") for prefix in blocks]
    for key, (ours, default) in _RNN_KEYS.items():
        encoder[ours] = _take_common(unused, [prefix + key for prefix in blocks], default)
    settings = {f"model.encoder.{key}": value for key, value in encoder.items()}
    dropout_keys = [key for key in unused if key.endswith(".dropoutProb")]
    settings["model.dropout"] = _take_common(unused, dropout_keys, 0)
    return settings


def _take_renamed(unused: dict[str, Any], prefix: str, our_keys: Mapping[str, str]) -> dict[str, Any]:
    """Take the keys under `prefix` that `our_keys` translates out of `unused`, and return their values by our keys."""
    return {ours: unused.pop(prefix + key) for key, ours in our_keys.items() if prefix + key in unused}


def _take_common(unused: dict[str, Any], keys: list[str], default: Any) -> Any:
    """Return the first value of these keys, and take those that have it out of `unused`.

    One of our settings stands for them all, so those that differ are left over.
    """
    value = next((unused[key] for key in keys if key in unused), default)
    for key in keys:
        if unused.get(key) == value:
            del unused[key]
    return value


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested sections with its dotted key."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
