"""Every use of a name that Prefect does not document.

pyproject.toml bounds Prefect at the last release that these were tested with. To raise that bound, run
tests/flows/test_prefect_internals.py and the rest of the suite on the new release.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import wraps
from typing import Any

from prefect import Flow
from prefect.concurrency import _leases
from prefect.context import FlowRunContext
from prefect.events.clients import NullEventsClient
from prefect.events.worker import EventsWorker
from prefect.task_runners import ThreadPoolTaskRunner


def thread_limit(runner: ThreadPoolTaskRunner[Any]) -> int:
    """Return how many tasks the runner can have in progress at once."""
    return runner._max_workers


@contextmanager
def without_events() -> Iterator[None]:
    """Drop the events that Prefect would send for each change of a task's state."""
    EventsWorker.set_client_override(NullEventsClient)
    try:
        yield
    finally:
        EventsWorker.set_client_override(None)


def flush_events() -> None:
    """Wait until the events that were emitted have been sent."""
    EventsWorker.instance().wait_until_empty()


def outlive_lost_slots(flow_class: type[Flow[Any, Any]]) -> None:
    """Let runs of these flows go on, with a warning, when they cannot renew a deployment's concurrency slot.

    The server keeps the slot's lease in memory, so its restart would end every such run within minutes. Prefect has
    no setting for this. The server still frees the slot when the run ends.
    """
    handle = _leases._handle_lease_renewal_failure

    @wraps(handle)
    def handle_gently(error: BaseException, lease: Any, is_fatal: bool, *rest: Any, **options: Any) -> None:
        context = FlowRunContext.get()
        if context and isinstance(context.flow, flow_class):
            is_fatal = False
        handle(error, lease, is_fatal, *rest, **options)

    _leases._handle_lease_renewal_failure = handle_gently  # type: ignore[assignment]


# Prefect's server takes seconds to import, so each function below imports it only when it is called.


def next_cron_time(cron: str, timezone: str) -> datetime:
    """Return when the server would first run this schedule. Raise ValueError if that is never."""
    from prefect.server.schemas.schedules import CronSchedule

    dates: list[datetime] = list(asyncio.run(CronSchedule(cron=cron, timezone=timezone).get_dates(n=1)))
    return dates[0]


def server_app(*, is_temporary: bool) -> Any:
    """Build the ASGI app of Prefect's server. A temporary one has no UI and no background services."""
    from prefect.server.api.server import create_app

    return create_app(ephemeral=is_temporary, webserver_only=is_temporary)


async def create_server_tables() -> None:
    """Create the tables of a throwaway database. Replaying Prefect's migrations would take several seconds."""
    from prefect.server.database import provide_database_interface
    from sqlalchemy.schema import CreateIndex, CreateTable

    database = provide_database_interface()
    engine = await database.engine()
    async with engine.begin() as connection:
        for table in database.Base.metadata.tables.values():
            await connection.execute(CreateTable(table, if_not_exists=True))
            for index in table.indexes:
                await connection.execute(CreateIndex(index, if_not_exists=True))
