"""The engine that a flow run's tasks hand their jobs to."""

import sys
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context

from prefect.context import FlowRunContext
from prefect.task_runners import ThreadPoolTaskRunner

from shardfit.core.errors import InputError
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.flows.runtime.rehearsal import rehearsal_engine
from shardfit.tasks.dask.cluster import Workforce
from shardfit.tasks.engines import Engine, open_engine


def engine_for(config: Workforce) -> AbstractContextManager[Engine]:
    """Under a task runner that has workers of its own, each task does its job where it runs."""
    if lent := rehearsal_engine():
        return nullcontext(lent)
    flow_run = FlowRunContext.get()
    context = copy_context()
    runner = flow_run and flow_run.task_runner
    is_users = not isinstance(runner, ThreadPoolTaskRunner)
    if is_users and config.compute.is_remote:
        key = "compute.address" if config.compute.address else "compute.cluster"
        raise InputError(f"{key} is set, but the flow's {type(runner).__name__} brings its own workers. Remove either.")
    return open_engine(config, lambda text: context.copy().run(announce, Notice(text)), has_runner=is_users)


def tasks_at_once() -> int:
    """Tasks that wait for each other must not outnumber the task runner's threads."""
    flow_run = FlowRunContext.get()
    return int(getattr(flow_run and flow_run.task_runner, "_max_workers", sys.maxsize))
