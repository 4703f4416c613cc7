"""The values that a builder's setters collect, and the config that follows from them."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

from shardfit.builder.callbacks import BatchEndCallback, EpochEndCallback
from shardfit.configs.kvstore import KVStore
from shardfit.configs.loading import load_config, nested
from shardfit.configs.metric_names import METRICS
from shardfit.configs.own_module import TORCH
from shardfit.configs.schema import Config
from shardfit.configs.training import LAST_EPOCH, TrainingConfig
from shardfit.core.errors import InputError
from shardfit.learning.feed_forward.initializers import Initializer
from shardfit.learning.feed_forward.metrics import Metric
from shardfit.learning.networks.learner import Loss

TASK = "main"
_DEFAULT_EPOCHS = 10
_DEFAULT_BATCH_SIZE = 128


@dataclass(frozen=True)
class Choices:
    """What the setters of a builder have collected."""

    # For each setter, the dotted config keys that it sets.
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    num_epoch: int | None = None
    begin_epoch: int = 0
    kvstore: KVStore = field(default_factory=KVStore)
    kvstore_object: KVStore | None = None
    initializer: Initializer | None = None
    arg_params: Mapping[str, Any] = field(default_factory=dict)
    aux_params: Mapping[str, Any] = field(default_factory=dict)
    allow_extra_params: bool = False
    train_data: tuple[Any, Any] | None = None
    eval_data: tuple[Any, Any] | None = None
    loss: Loss | None = None
    metrics: Mapping[str, Metric | None] = field(default_factory=dict)
    batch_end: Sequence[BatchEndCallback] = ()
    epoch_end: Sequence[EpochEndCallback] = ()
    logger: logging.Logger | None = None

    @property
    def has_optimizer_per_layer(self) -> bool:
        """Whether `set_optimizer` was given a mapping with an optimizer for each layer."""
        return "training.parts" in self.settings.get("set_optimizer", {})

    def config(self, temporary_store: str = ".") -> Config:
        """Make a checked config of the settings. An error names the setters behind its keys.

        The defaults here give way to the setters, and those to set_config. `temporary_store` is the store if none was
        set, which is refused for a cluster, since its workers could not reach it.
        """
        kvstore = self.kvstore_object or self.kvstore
        from_set_config = self.settings.get("set_config", {})
        by_setter = {"set_kvstore": kvstore.settings, **self.settings}
        given: dict[str, Any] = {}
        for settings in by_setter.values():
            given.update(settings)
        # set_config wins, in whatever order the setters were called.
        given.update(from_set_config)
        has_cluster = any(key.startswith(("compute.address", "compute.cluster")) for key in given)
        if has_cluster and "store" not in given:
            raise InputError("set_workers names a cluster, so call set_store with a place that its workers can reach.")
        defaults = {
            "name": "feedforward",
            "store": temporary_store,
            # The handover replaces these two, since the module has no name and the data no files yet.
            f"tasks.{TASK}": {"type": TORCH, "module": "builder:module", "train": "arrays", "dev_fraction": 0},
            "training.patience": TrainingConfig().patience,
            "training.max_epochs": self._epoch_count(),
            "training.monitor": LAST_EPOCH,
            "tracking.report": False,
            "training.total_batch_size": None if "training.batch_size" in given else _DEFAULT_BATCH_SIZE,
        }
        try:
            return load_config(nested(defaults | given))
        except InputError as error:
            message = str(error).removeprefix("config: ")
            setters = _setters_behind(message, by_setter) or ["set_config"]
            raise InputError(f"{', '.join(setters)}: {message}") from None

    def from_epoch(self, epoch: int, end: int | None) -> Self:
        """Return the choices for training on from `epoch`, up to `end`.

        Without `end`, training stops at the epoch that the builder planned. If `epoch` has already reached that one, it
        trains for the planned number of epochs again.
        """
        if end is None:
            planned = self.begin_epoch + self._epoch_count()
            end = planned if epoch < planned else epoch + self._epoch_count()
        return replace(self, begin_epoch=epoch, num_epoch=end)

    def monitored_metrics(self, config: Config) -> Mapping[str, Metric | None]:
        """Return the chosen metrics by name, with training.monitor's added if a metric picks the best epoch.

        None in place of a function stands for the built-in metric of that name. A monitor must be built in and needs
        eval data, and a patience without a monitor is refused.
        """
        monitor = config.training.monitor
        from_set_config = self.settings.get("set_config", {})
        if monitor == LAST_EPOCH and "training.patience" in from_set_config:
            raise InputError("set_config: training.patience does nothing unless training.monitor names a metric.")
        if monitor != LAST_EPOCH and (monitor not in METRICS or self.eval_data is None):
            raise InputError(f"set_config: training.monitor is {monitor!r}. Name a metric, and call set_eval_data.")
        if monitor in (None, LAST_EPOCH):
            return self.metrics
        return {str(monitor): None, **self.metrics}

    def _epoch_count(self) -> int:
        """Check the first and the last epoch, and count the epochs to train."""
        first = self.begin_epoch
        if not isinstance(first, Integral) or first < 0:
            raise InputError(f"set_begin_epoch is {first!r}. Give a whole number from 0.")
        end = first + _DEFAULT_EPOCHS if self.num_epoch is None else self.num_epoch
        if not isinstance(end, Integral) or end <= first:
            raise InputError(
                f"num_epoch is {end!r}, but training begins at epoch {first} and ends before that one. "
                f"Give a whole number above {first}."
            )
        return int(end - first)


def _setters_behind(message: str, by_setter: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Find the setters whose keys a config error mentions."""
    complaint = message.partition(" Did you mean")[0]
    words = set(re.findall(r"\w+", complaint))
    setters = []
    for setter, keys in by_setter.items():
        last_parts = {key.rpartition(".")[2] for key in keys}
        if words & last_parts:
            setters.append(setter)
    return setters
