"""The keys that a search varies, and the config that each choice of their values gives."""

import json
from collections.abc import Iterator, Mapping
from itertools import combinations, product
from typing import Any

from shardfit.configs.loading import Settings
from shardfit.configs.schema import Config
from shardfit.configs.training import LAST_EPOCH
from shardfit.configs.tuning import Dimension, Range
from shardfit.core.errors import InputError, did_you_mean
from shardfit.flows.tuning.default_space import RATE, default_space
from shardfit.learning.training.optimizers import base_rate

Values = Mapping[str, Any]

_PAIRED_VALUES = 6
_OTHER_ROWS = "changes which rows are held out"
_OTHER_METRIC = "changes the score by which trials are compared"
_FIXED = {
    "training.monitor": _OTHER_METRIC,
    "training.max_minutes": "makes a trial's score depend on timing",
    "model.init_from": "may name a model that has trained on the dev rows",
    "model.import_path": "may change the code that scores a trial",
    "parallel.replay": "repeats the rounds of another run",
}
# The holdout goes by a hash of the inputs.
_INPUT_KEYS = ("ignore", "categorical", "text")


class Space:
    """The keys that a search varies, with their choices or ranges.

    A trial's values act on the config as written, as --set does. Bad ones are refused here, before any training.
    """

    def __init__(self, written: Settings, config: Config) -> None:
        """Take tune.space or the default one, and refuse keys that cannot be searched and values that are invalid."""
        if config.training.monitor == LAST_EPOCH:
            raise InputError("training.monitor is last, which gives trials no score. Name a metric, or remove it.")
        self._written = written
        self._config = config
        self.dimensions = config.tune.space or default_space(config)
        for key in self.dimensions:
            if objection := _objection_to(key, config):
                raise InputError(f"tune.space has {key}, which {objection}. Remove it from the space.")
        for outer, inner in product(self.dimensions, repeat=2):
            if inner.startswith(f"{outer}."):
                raise InputError(f"tune.space has both {outer} and {inner}, which lies within it. Remove either.")
        self._first_values = {key: _probe_values(each)[0] for key, each in self.dimensions.items()}
        for values in (*self.probes(), *self._pairs()):
            self.config_for(values)

    def config_for(self, values: Values) -> Config:
        """Return the checked config with these values set."""
        return self._written.with_values(values, f"tune.space gives {described(values)}").checked()

    def probes(self) -> list[Values]:
        """List values to check the space with. Between them, they have each choice and both ends of each range."""
        probes: list[Values] = [self._first_values]
        for key, dimension in self.dimensions.items():
            for value in _probe_values(dimension)[1:]:
                probes.append(self._first_values | {key: value})
        return probes

    def own_values(self) -> dict[str, Any]:
        """Return the config's own value for each key, with None for what it leaves open."""
        values = {key: _value_at(self._config, key) for key in self.dimensions}
        if RATE in values:
            values[RATE] = base_rate(self._config.training.optimizer)
        return values

    @property
    def includes_config(self) -> bool:
        """Whether the config as it stands is one of the trials.

        It always is with the default space. A space that the user gives is a limit, as on a model's size, so the
        config's own values must then lie within it.
        """
        if not self._config.tune.space:
            return True
        own = self.own_values()
        if not all(_includes(dimension, own[key]) for key, dimension in self.dimensions.items()):
            return False
        # Naming model.hidden turns an ensemble into the plain network.
        return self.config_for(own).model.members == self._config.model.members

    def is_whole(self, key: str) -> bool:
        """Tell whether the range of a key is one of whole numbers, by the type that the config gives to its ends.

        A range from 1 to 5 has whole numbers for a layer's width, but any numbers for a norm.
        """
        for end in _probe_values(self.dimensions[key]):
            config = self.config_for(self._first_values | {key: end})
            if isinstance(_value_at(config, key), float):
                return False
        return True

    def _pairs(self) -> Iterator[Values]:
        """Yield values that vary two keys at once, since one may rule out another, as adam does momentum."""
        for keys in combinations(self.dimensions, 2):
            for values in product(*(_probe_values(self.dimensions[key])[1:_PAIRED_VALUES] for key in keys)):
                yield self._first_values | dict(zip(keys, values, strict=True))


def described(values: Values) -> str:
    """Write values as KEY=VALUE, for a message."""
    return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items())


def _includes(dimension: Dimension, value: Any) -> bool:
    """Tell whether a value lies within a searched range, or is among the searched choices."""
    if isinstance(dimension, Range):
        return isinstance(value, int | float) and dimension.low <= value <= dimension.high
    return value in dimension


def _probe_values(dimension: Dimension) -> tuple[Any, ...]:
    """Return all choices of a list, or both ends of a range."""
    return (dimension.low, dimension.high) if isinstance(dimension, Range) else dimension


def _value_at(config: Config, key: str) -> Any:
    """Look a dotted key up in a config, with None if it is not there."""
    value: Any = config.model_dump(mode="json")
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _objection_to(key: str, config: Config) -> str | None:
    """Say why a key cannot be searched, or return None if it can.

    A key that is no setting is left to the schema, which offers the nearest.
    """
    section, _, rest = key.partition(".")
    if key == "seed":
        # Only a module's dev items are held out by the seed.
        holds_out_by_seed = any(task.module and not task.dev for task in config.tasks.values())
        return _OTHER_ROWS if holds_out_by_seed else None
    if section == "tasks":
        return _objection_to_task_key(rest, config)
    if section in ("model", "training", "parallel"):
        return _FIXED.get(key) if rest else "is a whole section"
    return "has no effect on a trial's model" if section in Config.model_fields else None


def _objection_to_task_key(key: str, config: Config) -> str | None:
    """Say why a key under `tasks`, given as NAME.SETTING, cannot be searched, or return None if it can.

    Keys that choose the input columns need dev files, since a hash of the inputs decides which rows are held out.
    `inference` is refused if trials are compared by a loss. An unknown setting is left for the schema to refuse.
    """
    name, _, rest = key.partition(".")
    setting = rest.partition(".")[0]
    if name not in config.tasks:
        raise InputError(f"tune.space has tasks.{key}, but {name!r} is no task.{did_you_mean(name, config.tasks)}")
    task = config.tasks[name]
    if setting in _INPUT_KEYS:
        return None if task.dev else f"{_OTHER_ROWS} unless tasks.{name}.dev is set"
    if setting == "inference":
        return _OTHER_METRIC if (config.training.monitor or "").endswith("loss") else None
    is_unknown = bool(setting) and setting not in type(task).model_fields
    if setting in ("options", "loss") or is_unknown:
        return None
    return "changes the dev rows, or the score by which trials are compared"
