"""The setters of FeedForward. They only collect; all is checked together by `setup` and `build`."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, Protocol, Self, TypeVar

import torch

from shardfit.builder.callbacks import BatchEndCallback, EpochEndCallback
from shardfit.builder.choices import Choices
from shardfit.configs.kvstore import KVStore
from shardfit.core.errors import InputError, blaming
from shardfit.learning.feed_forward.initializers import Initializer
from shardfit.learning.feed_forward.metrics import Metric
from shardfit.learning.networks.learner import Loss


class _Trainable(Protocol):
    def fit(self) -> Self: ...


Trainable = TypeVar("Trainable", bound=_Trainable)
Item = TypeVar("Item")

_MXNET_KEYS = {"learning_rate": "lr", "wd": "weight_decay"}


class Builder(Generic[Trainable]):
    """The settings of a `FeedForward` model. Each setter returns the builder, so that calls can be chained.

    Example:
        >>> builder = FeedForward.builder(torch.nn.Linear(64, 10))
        >>> model = builder.set_train_data(inputs, labels).set_batch_size(64).build()
    """

    def __init__(self, make: Callable[[Choices], Trainable]) -> None:
        self._make = make
        self._choices = Choices()

    def build(self) -> Trainable:
        """Make the model, and train it."""
        return self.setup().fit()

    def setup(self) -> Trainable:
        """Make the model with its starting weights. Its `fit` trains it, with all that was set here."""
        return self._make(self._choices)

    def set_context(self, devices: str | torch.device | Sequence[str | torch.device]) -> Self:
        """Train a replica on each device, such as `["cpu"] * 4` or `["cuda:0", "cuda:1"]`."""
        try:
            found = [torch.device(device) for device in _as_list(devices)]
        except (RuntimeError, TypeError) as error:
            raise InputError(f"set_context has {devices!r}. Name devices such as 'cpu' or 'cuda:0'.") from error
        if len({device.type for device in found}) != 1:
            raise InputError(f"set_context has {devices!r}. Give one or more devices, all of one type.")
        settings = {"parallel.replicas": len(found), "compute.device": found[0].type}
        if found[0].type == "cuda" and any(device.index is not None for device in found):
            settings["compute.gpus"] = [device.index or 0 for device in found]
        return self._configure("set_context", settings)

    def set_num_epoch(self, epoch: int) -> Self:
        """Set the epoch before which training ends. Epochs count from 0."""
        return self._choose(num_epoch=epoch)

    def set_begin_epoch(self, epoch: int) -> Self:
        """Set the number of the first epoch. It loads nothing."""
        return self._choose(begin_epoch=epoch)

    def set_epoch_size(self, batches: int | None) -> Self:
        """Set the batches in an epoch. With None or -1, an epoch is one pass."""
        return self._configure("set_epoch_size", {"training.epoch_size": None if batches == -1 else batches})

    def set_batch_size(self, rows: int) -> Self:
        """Set the rows in one step of all devices together."""
        return self._configure("set_batch_size", {"training.total_batch_size": rows})

    def set_optimizer(self, name: str | Mapping[str, Mapping[str, Any]], **options: Any) -> Self:
        """Choose the optimizer, by its name and the keys of `training.optimizer`.

        A mapping gives such keys for each layer, and must cover the module.

        Example:
            >>> builder.set_optimizer("sgd", lr=0.1, momentum=0.9)
            >>> builder.set_optimizer({"body": {"name": "adam"}, "head": {"name": "sgd", "lr": 0.1}})
        """
        if not isinstance(name, Mapping):
            optimizer = _with_config_keys({"name": name, **options})
            return self._configure("set_optimizer", {"training.optimizer": optimizer})
        if not all(isinstance(own, Mapping) for own in name.values()):
            raise InputError(
                f"set_optimizer has {name!r}. Call it like set_optimizer('sgd', lr=0.1), or for each layer like "
                "set_optimizer({'head': {'name': 'sgd', 'lr': 0.1}})."
            )
        parts = {}
        for layer, layer_options in name.items():
            parts[layer] = {"parameters": layer, "optimizer": _with_config_keys({**options, **layer_options})}
        return self._configure("set_optimizer", {"training.parts": parts})

    def set_initializer(self, initializer: Initializer) -> Self:
        """Draw the starting weights, except those that are given by name. Unset, the module keeps its own."""
        return self._choose(initializer=_checked_function(initializer, "set_initializer"))

    def set_arg_params(self, parameters: Mapping[str, Any]) -> Self:
        """Give starting values for some or all parameters, by name."""
        return self._choose(arg_params=dict(parameters))

    def set_aux_params(self, buffers: Mapping[str, Any]) -> Self:
        """Give starting values for some or all buffers, by name."""
        return self._choose(aux_params=dict(buffers))

    def set_allow_extra_params(self, allow: bool = True) -> Self:
        """Ignore given names that the module lacks, instead of refusing them."""
        return self._choose(allow_extra_params=allow)

    def set_train_data(self, inputs: Any, targets: Any = None) -> Self:
        """Set the training data.

        Args:
            inputs: An array or a tensor, a frame, the paths or URLs of tables, or a Dataset of (input, target) pairs.
            targets: An array or a tensor, or for a frame or tables the name of the target column.

        Example:
            >>> builder.set_train_data(inputs, labels)
            >>> builder.set_train_data(frame, "price")
        """
        return self._choose(train_data=(inputs, targets))

    def set_eval_data(self, inputs: Any, targets: Any = None) -> Self:
        """Set the data that is scored after each epoch, in a form that `set_train_data` takes."""
        return self._choose(eval_data=(inputs, targets))

    def set_eval_metric(self, metrics: str | Metric | Sequence[str | Metric] | Mapping[str, Metric]) -> Self:
        """Choose metrics by name, or as functions of outputs and targets that return their mean over the rows."""
        named: dict[str, Metric | None] = {}
        pairs = metrics.items() if isinstance(metrics, Mapping) else map(_name_and_function, _as_list(metrics))
        for name, function in pairs:
            if name in named or (name == "loss" and function):
                raise InputError(f"set_eval_metric: the name {name!r} is taken. Give a mapping with other names.")
            named[name] = function
        return self._choose(metrics=named)

    def set_kvstore(self, kvstore: str | KVStore) -> Self:
        """Choose how the devices are combined. An object wins over a name, whichever came first."""
        if isinstance(kvstore, KVStore):
            return self._choose(kvstore_object=kvstore)
        return self._choose(kvstore=KVStore(kvstore))

    def set_work_load_list(self, shares: Sequence[float]) -> Self:
        """Give a number for each device, in proportion to which they share each batch."""
        return self._configure("set_work_load_list", {"parallel.work_load": list(shares)})

    def set_batch_end_callback(self, callbacks: BatchEndCallback | Sequence[BatchEndCallback]) -> Self:
        """Call functions after each batch, with the epoch, the batch's number from 1, and the running metrics."""
        arguments = ("epoch", "batch", "metrics")
        checked = [_checked_callback(each, "set_batch_end_callback", arguments) for each in _as_list(callbacks)]
        return self._choose(batch_end=checked)

    def set_epoch_end_callback(self, callbacks: EpochEndCallback | Sequence[EpochEndCallback]) -> Self:
        """Call functions after each epoch, with the epoch, a copy of the module, and its parameters and buffers."""
        arguments = ("epoch", "module", "arg_params", "aux_params")
        checked = [_checked_callback(each, "set_epoch_end_callback", arguments) for each in _as_list(callbacks)]
        return self._choose(epoch_end=checked)

    def set_logger(self, logger: logging.Logger) -> Self:
        """Send progress and notes to a logger, instead of standard error."""
        if not hasattr(logger, "log"):
            raise InputError(f"set_logger has {logger!r}. Give a logging.Logger.")
        return self._choose(logger=logger)

    def set_loss(self, loss: Loss) -> Self:
        """Train with a function of outputs and targets that returns their mean loss."""
        return self._choose(loss=_checked_function(loss, "set_loss"))

    def set_store(self, store: str | os.PathLike[str]) -> Self:
        """Keep the run in a folder or URL, so that it can resume. Unset, it is in a temporary folder."""
        return self._configure("set_store", {"store": store})

    def set_workers(self, workers: int | str) -> Self:
        """Use a number of local workers, a Dask scheduler's address, or "inline". It changes only the speed."""
        if workers == "inline":
            key = "engine"
        elif isinstance(workers, str):
            key = "address"
        else:
            key = "workers"
        return self._configure("set_workers", {f"compute.{key}": workers})

    def set_seed(self, seed: int) -> Self:
        """Fix the initializer, the order of the rows and dropout."""
        return self._configure("set_seed", {"seed": seed})

    def set_config(self, settings: Mapping[str, Any]) -> Self:
        """Set any other keys, such as `{"training.clip_norm": 1.0}`. They win over the setters."""
        for key in settings:
            if key != "name" and not key.startswith(("training.", "parallel.", "compute.")):
                raise InputError(
                    f"set_config has {key!r}. It takes name, and dotted keys under training, parallel and compute."
                )
        return self._configure("set_config", {**self._choices.settings.get("set_config", {}), **settings})

    def _choose(self, **changes: Any) -> Self:
        """Change fields of the choices, and return the builder."""
        self._choices = replace(self._choices, **changes)
        return self

    def _configure(self, setter: str, settings: Mapping[str, Any]) -> Self:
        """Record the dotted config keys that a setter sets, in place of those of its last call."""
        return self._choose(settings={**self._choices.settings, setter: settings})


def _as_list(given: Any) -> list[Any]:
    """Return the items of a list or a tuple, and anything else as a list of one."""
    return list(given) if isinstance(given, list | tuple) else [given]


def _checked_function(given: Item, setter: str) -> Item:
    """Return `given` if it is a function or an instance that can be called, and else refuse it."""
    if not callable(given) or isinstance(given, type):
        raise InputError(f"{setter} has {given!r}. Give a function, or an instance that can be called.")
    return given


def _checked_callback(given: Any, setter: str, arguments: Sequence[str]) -> Any:
    """Return `given` if it can be called with these arguments, and else refuse it."""
    with blaming(f"{setter} has a function that cannot be called", f"It must take {', '.join(arguments)}"):
        # A built-in function, such as print, may have no signature.
        if not inspect.isbuiltin(_checked_function(given, setter)):
            inspect.signature(given).bind(*arguments)
    return given


def _with_config_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    """Rename MXNet's keys of an optimizer to the config's."""
    return {_MXNET_KEYS.get(key, key): value for key, value in options.items()}


def _name_and_function(metric: str | Metric) -> tuple[str, Metric | None]:
    """Pair a metric's name with its function, which is None for a built-in metric."""
    if isinstance(metric, str):
        return metric, None
    # A lambda's name is <lambda>.
    name = getattr(metric, "__name__", type(metric).__name__).strip("<>")
    return name, _checked_function(metric, "set_eval_metric")
