"""The engine that a flow run's tasks hand their jobs to."""

import sys
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context

from prefect.context import FlowRunContext
from prefect.task_runners import ThreadPoolTaskRunner

from shardfit.core.errors import InputError
from shardfit.flows.runtime.prefect_internals import thread_limit
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.flows.runtime.rehearsal import rehearsal_engine
from shardfit.tasks.dask.cluster import EngineConfig
from shardfit.tasks.engines import Engine, open_engine


def engine_for(config: EngineConfig) -> AbstractContextManager[Engine]:
    """Open the engine, which runs this flow's jobs on workers. A night of a backtest borrows the backtest's.

    Under a task runner that has workers of its own, each task does its job where it runs.
    """
    if borrowed := rehearsal_engine():
        return nullcontext(borrowed)
    runner = _task_runner()
    has_runner = not isinstance(runner, ThreadPoolTaskRunner)
    if has_runner and config.compute.is_remote:
        key = "compute.address" if config.compute.address else "compute.cluster"
        raise InputError(f"{key} is set, but the flow's {type(runner).__name__} brings its own workers. Remove either.")
    context = copy_context()

    def notify(text: str) -> None:
        """Announce a notice from one of the engine's threads."""
        # The engine's threads lack the flow's context, which has the logger and the listeners.
        context.copy().run(announce, Notice(text))

    return open_engine(config, notify, has_runner=has_runner)


def tasks_at_once() -> int:
    """Return how many tasks can be in progress at once. Tasks that wait for each other must not be more."""
    runner = _task_runner()
    return thread_limit(runner) if isinstance(runner, ThreadPoolTaskRunner) else sys.maxsize


def _task_runner() -> object:
    """Return the Prefect task runner of the flow that is running, or None outside a flow."""
    flow_run = FlowRunContext.get()
    return flow_run.task_runner if flow_run else None
