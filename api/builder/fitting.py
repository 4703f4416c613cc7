"""Running the train flow for a FeedForward model, and passing its events to the logger and the callbacks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch

from shardfit.builder.callbacks import BatchEndCaller, EpochParams, metrics_line
from shardfit.builder.choices import TASK, Choices
from shardfit.configs.schema import Config
from shardfit.flows.runtime.progress import EpochDone, Event, RoundDone, listening
from shardfit.flows.train import train
from shardfit.flows.training.recipe import Recipe, SuppliedConfig
from shardfit.kinds.module.files import ItemFiles
from shardfit.kinds.module.kind import ModuleKind
from shardfit.kinds.module.makers import GivenModule
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.sync.partitions import saved_buffers
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.run import Run
from shardfit.terminal import show_notice, show_status


def run_flow(config: Config, given: GivenModule, choices: Choices) -> tuple[TrainResult, Run]:
    """Train the module with the `train` flow, and return its result and its run."""
    kind = ModuleKind(config, ItemFiles.find(config), given, traced=bool(choices.batch_end))
    recipe = Recipe.for_training(kind)
    with _quiet_prefect(), listening(_Relay(recipe, given, choices).handle):
        result: TrainResult = train(SuppliedConfig.model_construct(**dict(config), recipe=recipe))
    _, run = recipe.find_run()
    return result, run


class _Relay:
    """Passes a flow's events to the logger and the callbacks.

    The flow counts epochs from 1, and the builder from its begin epoch.
    """

    def __init__(self, recipe: Recipe, given: GivenModule, choices: Choices) -> None:
        self._recipe = recipe
        self._given = given
        self._choices = choices
        self._batch_ends = BatchEndCaller(choices.batch_end)
        # Added to the flow's epoch, which counts from 1, it gives the builder's.
        self._epoch_offset = choices.begin_epoch - 1

    def handle(self, event: Event) -> None:
        """Pass a finished round to the batch-end callbacks, an epoch to the epoch-end ones, and all else to the log."""
        if isinstance(event, RoundDone):
            self._batch_ends.call_for_round(event.epoch + self._epoch_offset, event.records, event.rows_per_second)
        elif isinstance(event, EpochDone):
            self._end_epoch(event)
        else:
            self._log(event.level, str(event))

    def _end_epoch(self, event: EpochDone) -> None:
        """Log the epoch's line, and call each epoch-end callback with its own copy of the module."""
        end = event.end
        epoch = end.epoch + self._epoch_offset
        scores = metrics_line(end.dev.get(TASK, {}), "eval ")
        parts = [f"epoch {epoch}", f"loss {end.loss:.4f}", scores, f"{end.rows_per_second:,.0f} rows/s"]
        self._log(event.level, "  ".join(filter(None, parts)))
        for callback in self._choices.epoch_end:
            spec, run = self._spec_and_run
            learner = replace(spec, size=run.start.size).network_at(event.checkpoint, torch.device("cpu")).eval()
            assert isinstance(learner, ModuleLearner)
            parameters = EpochParams((name, each.detach()) for name, each in learner.module.named_parameters())
            parameters.usage = self._given.usage_of(learner)
            callback(epoch, learner.module, parameters, saved_buffers(learner.module))

    @cached_property
    def _spec_and_run(self) -> tuple[RunSpec, Run]:
        """The spec and the run that the flow is training, looked up when a callback first needs them."""
        return self._recipe.find_run()

    def _log(self, level: int, line: str) -> None:
        """Send a line to the user's logger, or else to standard error."""
        if self._choices.logger:
            self._choices.logger.log(level, "%s", line)
        elif level >= logging.WARNING:
            show_notice(line)
        else:
            show_status(line)


@contextmanager
def _quiet_prefect() -> Iterator[None]:
    """Keep Prefect's log off the console.

    Its server still gets the log, and a failure reaches the caller as an exception.
    """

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
