"""Obeying Prefect's Cancel, which by itself only reaches a flow that a worker or a runner started."""

import logging
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import wraps
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled

from shardfit.core.cancellation import cancellable
from shardfit.core.errors import StoppedError

_POLL_SECONDS = 2.0


def with_cancel_watch(body: Callable[..., Any], is_reachable: Callable[[], bool]) -> Callable[..., Any]:
    """Wrap a flow's body, so that it stops and ends as Cancelled once its run is cancelled in Prefect.

    `is_reachable` says whether anyone could cancel the run, which nobody can on a temporary server.
    """

    @wraps(body)
    def watched(*args: Any, **kwargs: Any) -> Any:
        """Run the body, while a thread polls Prefect for a cancellation."""
        context = FlowRunContext.get()
        ended = threading.Event()
        cancelled = threading.Event()
        if context and context.flow_run and is_reachable():
            watch = (_watch, context.flow_run.id, ended, cancelled)
            threading.Thread(target=copy_context().run, args=watch, daemon=True).start()
        try:
            with cancellable(cancelled.is_set):
                return body(*args, **kwargs)
        except StoppedError as error:
            return Cancelled(message=str(error))
        finally:
            ended.set()

    return watched


def _watch(flow_run: UUID, ended: threading.Event, cancelled: threading.Event) -> None:
    """Poll the run's state until the body has `ended`, and set `cancelled` if the run is being cancelled."""
    if ended.wait(_POLL_SECONDS):
        return
    with get_client(sync_client=True) as client:
        while not (ended.is_set() or cancelled.is_set()):
            try:
                state = client.read_flow_run(flow_run).state
                if state and (state.is_cancelling() or state.is_cancelled()):
                    cancelled.set()
            except (httpx.HTTPError, ObjectNotFound) as error:
                logging.getLogger(__name__).info("Prefect's server did not give the run's state: %r", error)
            ended.wait(_POLL_SECONDS)
