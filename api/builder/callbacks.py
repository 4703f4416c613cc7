"""Callbacks of a FeedForward model. They run in the caller's process, as each round and epoch is committed."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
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
        """The metrics by name, which are worked out only if a callback reads one."""
        return self._tally.metrics()


class EpochParams(dict[str, Tensor]):
    """A module's parameters by name, as an epoch-end callback gets them.

    `usage` has what a checkpoint stores beside them: the input columns, and whether the loss is the user's own.
    """

    usage = Usage()


BatchEndCallback = Callable[[int, int, RunningMetrics], object]
EpochEndCallback = Callable[[int, nn.Module, EpochParams, dict[str, Tensor]], object]


class BatchEndCaller:
    """Calls the batch-end callbacks for the steps of each finished round. A batch is one step of each replica."""

    def __init__(self, callbacks: Sequence[BatchEndCallback]) -> None:
        self._callbacks = callbacks
        # The running totals of the epoch.
        self._epoch: int | None = None
        self._batch = 0
        self._seconds = 0.0
        self._tally: Tally | None = None

    def call_for_round(self, epoch: int, records: Sequence[Sequence[StepRecord]], rows_per_second: float) -> None:
        """Call the batch-end callbacks once for each batch of a finished round, with the epoch's metrics so far.

        A round is the training between two reports from the workers. `records` has each replica's steps in it, and the
        replicas' nth steps together count as one batch.
        """
        if epoch != self._epoch:
            self._start_epoch(epoch)
        # A replica that took fewer steps than the others has no part in the last batches.
        batches = [list(filter(None, steps)) for steps in zip_longest(*records)]
        rows = sum(step.tally.rows for steps in batches for step in steps)
        seconds_in_steps = sum(step.seconds for steps in batches for step in steps)
        # The steps share out the round's whole time, so that a speed counts its overhead too.
        round_seconds = rows / rows_per_second
        time_scale = round_seconds / (seconds_in_steps or 1)
        for steps in batches:
            self._batch += 1
            self._seconds += time_scale * sum(step.seconds for step in steps)
            for step in steps:
                self._tally = step.tally if self._tally is None else self._tally + step.tally
            assert self._tally is not None
            metrics = RunningMetrics(self._tally, self._seconds)
            for callback in self._callbacks:
                callback(epoch, self._batch, metrics)

    def _start_epoch(self, epoch: int) -> None:
        """Set the running totals back to nothing, for a new epoch."""
        self._epoch = epoch
        self._batch = 0
        self._seconds = 0.0
        self._tally = None


class Speedometer:
    """A batch-end callback that reports the speed and the running metrics.

    Args:
        frequent: The batches between two reports.
        logger: Where the reports go. Unset, they go to standard error.

    Example:
        >>> builder.set_batch_end_callback(Speedometer(frequent=100))
    """

    def __init__(self, *, frequent: int = 50, logger: logging.Logger | None = None) -> None:
        self._frequent = _require_positive(frequent, "frequent")
        self._logger = logger
        self._rows = 0
        self._seconds = 0.0

    def __call__(self, epoch: int, batch: int, metrics: RunningMetrics) -> None:
        """Report the speed since the last report, if one is due at this batch."""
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
        _require_positive(self.period, "period")

    def __call__(self, epoch: int, module: nn.Module, arg_params: EpochParams, aux_params: object) -> None:
        """Save the module, if a save is due after this epoch."""
        epochs_done = epoch + 1
        if epochs_done % self.period == 0:
            save_module(module_folder(self.prefix, epochs_done), module, epochs_done, arg_params.usage)


def module_folder(prefix: str | os.PathLike[str], epoch: int | None) -> Store:
    """Return the folder `prefix`, or with an epoch `prefix-0007`."""
    if epoch is not None:
        prefix = f"{os.fspath(prefix)}-{epoch:04d}"
    return Store(anchored(prefix, Path()))


def metrics_line(metrics: Mapping[str, float], prefix: str = "") -> str:
    """Format metrics on one line, with `prefix` before each name."""
    return "  ".join(f"{prefix}{name} {value:.4f}" for name, value in metrics.items())


def _require_positive(count: int, name: str) -> int:
    """Return `count`, or refuse it if it is below 1. `name` is its argument's, for the error."""
    if count < 1:
        raise InputError(f"{name} is {count}. Give 1 or more.")
    return count
