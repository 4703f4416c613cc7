"""What a flow says as it goes. Events reach Prefect's log, and any listener in the flow's process."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from textwrap import indent
from typing import ClassVar

from prefect.logging import get_run_logger

from shardfit.core.figures import figure
from shardfit.learning.metrics.tallies import headline_of
from shardfit.learning.training.replica import StepRecord
from shardfit.storage.runs.replay_results import IDLE, PROMOTED, ReplayedNight
from shardfit.storage.runs.results import Trial
from shardfit.storage.runs.run_log import EpochEnd, RunCheckpoint


@dataclass(frozen=True)
class Status:
    """What the flow is doing."""

    text: str
    level: ClassVar[int] = logging.INFO

    def __str__(self) -> str:
        return self.text


class Notice(Status):
    """Something that the user should know about their data or model."""

    level = logging.WARNING


@dataclass(frozen=True)
class RoundDone:
    """A round was committed."""

    epoch: int
    epochs_done: float
    max_epochs: int
    loss: float
    rows_per_second: float
    # Each shard's steps, if they are traced.
    records: tuple[list[StepRecord], ...]
    level: ClassVar[int] = logging.DEBUG

    def __str__(self) -> str:
        return f"{self.epochs_done:.2f} epochs done, loss {self.loss:.4f}"


@dataclass(frozen=True)
class EpochDone:
    """An epoch was scored and committed."""

    end: EpochEnd
    max_epochs: int
    is_best: bool
    seconds_left: float
    checkpoint: RunCheckpoint
    # The metric that training.monitor names, without its task.
    monitored: str | None = None
    level: ClassVar[int] = logging.INFO

    @property
    def dev_summary(self) -> str:
        """The main dev metrics on one line, each after its task's name if there are several tasks."""
        shown = ["span_f1", "accuracy", "auc", "rmse"]
        if not self.end.task_scores:
            # Without a skill, it is the loss that picks the best epoch.
            shown.insert(0, "loss")
        if self.monitored:
            shown = list(dict.fromkeys([self.monitored, *shown]))
        parts = []
        for task, metrics in self.end.dev.items():
            prefix = f"{task} " if len(self.end.dev) > 1 else ""
            parts += [f"{prefix}dev {name} {metrics[name]:.4f}" for name in shown if name in metrics]
        return "  ".join(parts)

    def __str__(self) -> str:
        """Write the epoch's line of progress: its loss, dev scores, speed and the time that is left."""
        minutes, seconds = divmod(round(self.seconds_left), 60)
        parts = [
            f"epoch {self.end.epoch}/{self.max_epochs}",
            f"loss {self.end.loss:.4f}",
            self.dev_summary,
            f"{self.end.rows_per_second:,.0f} rows/s",
            f"at most {minutes}:{seconds:02d} left",
            "best so far" if self.is_best and self.end.dev else "",
        ]
        return "  ".join(filter(None, parts))


@dataclass(frozen=True)
class InTrial:
    """Progress within one of several trials."""

    number: int
    event: "Event"
    level: ClassVar[int] = logging.DEBUG

    def __str__(self) -> str:
        return f"trial {self.number}: {self.event}"


@dataclass(frozen=True)
class TrialDone:
    """A trial of a search has ended, as one of `done` out of `total`."""

    trial: Trial
    done: int
    total: int
    is_best: bool
    level: ClassVar[int] = logging.INFO

    def __str__(self) -> str:
        """Write the trial's line of progress: how it ended, its score and its settings."""
        trial = self.trial
        parts = [f"trial {trial.number} ({self.done}/{self.total})"]
        if trial.score is None:
            parts.append(trial.state)
        else:
            parts += [f"{trial.state} at epoch {trial.epochs}", f"score {figure(trial.score)}"]
        for key, value in trial.settings.items():
            short_key = key.rpartition(".")[2]
            parts.append(f"{short_key} {json.dumps(value)}")
        if self.is_best:
            parts.append("best so far")
        return "  ".join(parts)


@dataclass(frozen=True)
class InNight:
    """Progress within one of a backtest's nights."""

    number: int
    total: int
    event: "Event"
    level: ClassVar[int] = logging.DEBUG

    def __str__(self) -> str:
        return f"night {self.number}: {self.event}"


@dataclass(frozen=True)
class NightDone:
    """One of a backtest's `total` nights has ended."""

    night: ReplayedNight
    total: int
    level: ClassVar[int] = logging.INFO

    def __str__(self) -> str:
        """Write the night's decision and its scores on the next rows, and the reason unless it is promoted or idle."""
        night = self.night
        parts = [f"night {night.number}/{self.total}", night.until, night.decision]
        for task, metrics in night.on_next_rows.items():
            if name := headline_of(metrics):
                parts.append(f"{task}: next {name} {figure(metrics[name])}")
        if night.decision in (PROMOTED, IDLE):
            return "  ".join(parts)
        return "  ".join(parts) + "\n" + indent(night.reason, "  ")


Event = Status | RoundDone | EpochDone | InTrial | TrialDone | InNight | NightDone

_listeners: ContextVar[tuple[Callable[[Event], None], ...]] = ContextVar("listeners", default=())
_trial: ContextVar[int | None] = ContextVar("trial", default=None)
_night: ContextVar[tuple[int, int] | None] = ContextVar("night", default=None)
_announced_texts: ContextVar[set[str] | None] = ContextVar("announced", default=None)


@contextmanager
def listening(listener: Callable[[Event], None]) -> Iterator[None]:
    """Call `listener` with each event that is announced within the block."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def in_trial(number: int) -> Iterator[None]:
    """Wrap the events of the block, except notices, as that trial's progress."""
    token = _trial.set(number)
    try:
        yield
    finally:
        _trial.reset(token)


@contextmanager
def in_night(number: int, total: int) -> Iterator[None]:
    """Wrap the events of the block, except notices, as that night's progress."""
    token = _night.set((number, total))
    try:
        yield
    finally:
        _night.reset(token)


@contextmanager
def without_repeats() -> Iterator[None]:
    """Announce each status or notice only once within the block. Every trial would remark on the same data."""
    token = _announced_texts.set(set())
    try:
        yield
    finally:
        _announced_texts.reset(token)


def announce(event: Event) -> None:
    """Send an event to Prefect's log and to the listeners.

    Within a trial or a backtest's night, it is wrapped as the progress of that, unless it is a notice. Within
    `without_repeats`, an unwrapped status or notice that was sent before is dropped.
    """
    if not isinstance(event, Notice):
        trial = _trial.get()
        if trial is not None:
            event = InTrial(trial, event)
        night = _night.get()
        if night is not None:
            event = InNight(*night, event)
    announced = _announced_texts.get()
    if announced is not None and isinstance(event, Status):
        if event.text in announced:
            return
        announced.add(event.text)
    get_run_logger().log(event.level, "%s", event)
    for listener in _listeners.get():
        listener(event)
