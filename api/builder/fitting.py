"""Running the train flow for a FeedForward model, and passing its events to the logger and the callbacks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from shardfit.builder.callbacks import BatchEnds, EpochParams, metrics_line
from shardfit.builder.choices import Choices
from shardfit.flows.runtime.progress import EpochDone, Event, RoundDone, listening
from shardfit.flows.train import train
from shardfit.flows.training.array_recipe import TASK, ArrayRecipe
from shardfit.flows.training.recipes import SuppliedConfig
from shardfit.learning.sync.partitions import saved_buffers
from shardfit.storage.runs.results import TrainResult
from shardfit.terminal import show_notice, show_status


def run_flow(recipe: ArrayRecipe, choices: Choices) -> TrainResult:
    config = SuppliedConfig.model_construct(**dict(recipe.config), recipe=recipe)
    with _quiet_prefect(), listening(_Relay(recipe, choices).take):
        result: TrainResult = train(config)
    return result


class _Relay:
    """The flow counts epochs from 1, and the builder from its begin epoch."""

    def __init__(self, recipe: ArrayRecipe, choices: Choices) -> None:
        self._recipe, self._choices, self._batch_ends = recipe, choices, BatchEnds(choices.batch_end)
        self._offset = choices.begin_epoch - 1

    def take(self, event: Event) -> None:
        if isinstance(event, RoundDone):
            self._batch_ends.play(event.epoch + self._offset, event.records, event.rows_per_second)
        elif isinstance(event, EpochDone):
            self._end_epoch(event)
        else:
            self._say(event.level, str(event))

    def _end_epoch(self, event: EpochDone) -> None:
        end, epoch = event.end, event.end.epoch + self._offset
        scores = metrics_line(end.dev.get(TASK, {}), "eval ")
        parts = [f"epoch {epoch}", f"loss {end.loss:.4f}", scores, f"{end.rows_per_second:,.0f} rows/s"]
        self._say(event.level, "  ".join(filter(None, parts)))
        for callback in self._choices.epoch_end:
            module, usage = self._recipe.module_at(event.checkpoint)
            parameters = EpochParams((name, each.detach()) for name, each in module.named_parameters())
            parameters.usage = usage
            callback(epoch, module, parameters, saved_buffers(module))

    def _say(self, level: int, line: str) -> None:
        if self._choices.logger:
            self._choices.logger.log(level, "%s", line)
        else:
            (show_notice if level >= logging.WARNING else show_status)(line)


@contextmanager
def _quiet_prefect() -> Iterator[None]:
    """Its server still gets the log, and a failure reaches the caller as an exception."""

    def is_not_prefects(record: logging.LogRecord) -> bool:
        return record.name.partition(".")[0] != "prefect"

    loggers = [logging.getLogger(name) for name in (None, "prefect", "prefect.flow_runs", "prefect.task_runs")]
    handlers = {each for logger in loggers for each in logger.handlers if isinstance(each, logging.StreamHandler)}
    for handler in handlers:
        handler.addFilter(is_not_prefects)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_not_prefects)
