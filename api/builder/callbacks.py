"""Callbacks of a FeedForward model. They run in the caller's process, as each round and epoch is committed."""

import logging
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import zip_longest
from pathlib import Path

from torch import Tensor, nn

from shardfit.core.errors import InputError
from shardfit.core.locations import anchored
from shardfit.learning.metrics.tallies import Metrics, Tally
from shardfit.learning.training.replica import StepRecord
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import Usage, save_module
from shardfit.terminal import show_status


class RunningMetrics(Mapping[str, float]):
    """The metrics of the epoch's training batches so far, which held `rows` rows and took `seconds`."""

    def __init__(self, tally: Tally, seconds: float) -> None:
        self._tally = tally
        self.rows = tally.rows
        self.seconds = seconds

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)

    @cached_property
    def _values(self) -> Metrics:
        return self._tally.metrics()


class EpochParams(dict[str, Tensor]):
    """An epoch's parameters by name, and in `usage` how the module is trained, which a checkpoint records."""

    usage = Usage()


BatchEndCallback = Callable[[int, int, RunningMetrics], object]
EpochEndCallback = Callable[[int, nn.Module, EpochParams, dict[str, Tensor]], object]


class BatchEnds:
    """Plays a round's steps back to the callbacks. A batch is one step of each replica in the round."""

    def __init__(self, callbacks: Sequence[BatchEndCallback]) -> None:
        self._callbacks = callbacks
        self._epoch = -1

    def play(self, epoch: int, records: Sequence[Sequence[StepRecord]], rows_per_second: float) -> None:
        """Call back for each batch of a round. `records` has each replica's steps."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._batch = 0
            self._seconds = 0.0
            self._tallies = list[Tally]()
        steps = [list(filter(None, step)) for step in zip_longest(*records)]
        # The steps share out the round's whole time, so that a speed counts its overhead too.
        rows = sum(record.tally.rows for step in steps for record in step)
        seconds_in_steps = sum(record.seconds for step in steps for record in step)
        stretch = rows / rows_per_second / (seconds_in_steps or 1)
        for step in steps:
            self._batch += 1
            self._seconds += stretch * sum(record.seconds for record in step)
            self._tallies = [reduce(operator.add, [*self._tallies, *(record.tally for record in step)])]
            metrics = RunningMetrics(self._tallies[0], self._seconds)
            for callback in self._callbacks:
                callback(epoch, self._batch, metrics)


class Speedometer:
    """A batch-end callback that reports the speed and the running metrics.

    Args:
        frequent: The batches between two reports.
        logger: Where the reports go. Unset, they go to standard error.

    Example:
        >>> builder.set_batch_end_callback(Speedometer(frequent=100))
    """

    def __init__(self, *, frequent: int = 50, logger: logging.Logger | None = None) -> None:
        self._frequent = _positive(frequent, "frequent")
        self._logger = logger
        self._rows = 0
        self._seconds = 0.0

    def __call__(self, epoch: int, batch: int, metrics: RunningMetrics) -> None:
        if batch == 1:
            self._rows = 0
            self._seconds = 0.0
        if batch % self._frequent == 0:
            speed = (metrics.rows - self._rows) / (metrics.seconds - self._seconds)
            line = f"epoch {epoch}  batch {batch}  {speed:,.0f} rows/s  {metrics_line(metrics)}"
            if self._logger:
                self._logger.info("%s", line)
            else:
                show_status(line)
            self._rows = metrics.rows
            self._seconds = metrics.seconds


@dataclass(frozen=True)
class Checkpoint:
    """An epoch-end callback that saves the model as `prefix-0001` and so on, by the epochs that are done.

    Args:
        prefix: The path or URL that the folders' names start with.
        period: The epochs between two saves.

    Example:
        >>> builder.set_epoch_end_callback(Checkpoint("models/digits", period=5)).build()
        >>> model = FeedForward.load("models/digits", module, epoch=5)
    """

    prefix: str | os.PathLike[str]
    period: int = 1

    def __post_init__(self) -> None:
        _positive(self.period, "period")

    def __call__(self, epoch: int, module: nn.Module, arg_params: EpochParams, aux_params: object) -> None:
        if (epoch + 1) % self.period == 0:
            save_module(module_folder(self.prefix, epoch + 1), module, epoch + 1, arg_params.usage)


def module_folder(prefix: str | os.PathLike[str], epoch: int | None) -> Store:
    """Return the folder `prefix`, or with an epoch `prefix-0007`."""
    return Store(anchored(prefix if epoch is None else f"{os.fspath(prefix)}-{epoch:04d}", Path()))


def metrics_line(metrics: Mapping[str, float], prefix: str = "") -> str:
    return "  ".join(f"{prefix}{name} {value:.4f}" for name, value in metrics.items())


def _positive(count: int, name: str) -> int:
    if count < 1:
        raise InputError(f"{name} is {count}. Give 1 or more.")
    return count
