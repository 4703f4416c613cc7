"""Flows that bring their own Prefect server when none is configured."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, ParamSpec, TypeVar

from httpx import HTTPStatusError
from prefect import Flow, get_client
from prefect.settings import PREFECT_API_URL, PREFECT_LOGGING_TO_API_ENABLED, temporary_settings

from shardfit.core.errors import InputError
from shardfit.core.locations import redacted, redacted_within
from shardfit.flows.runtime.cancelling import with_cancel_watch
from shardfit.flows.runtime.local_server import has_temporary_server, temporary_server
from shardfit.flows.runtime.prefect_internals import outlive_lost_slots, without_events

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def server_is_temporary() -> bool:
    """Tell whether flows report to this process's temporary server."""
    return has_temporary_server() and PREFECT_API_URL.value() == temporary_server().api_url


def settle_on_a_server() -> None:
    """Start the temporary Prefect server in the background if none is configured, or else stop one that has begun."""
    if not PREFECT_API_URL.value():
        temporary_server()
    elif has_temporary_server():
        temporary_server().stop()
        temporary_server.cache_clear()


@contextmanager
def _prefect_api() -> Iterator[None]:
    """Check the configured server, or point Prefect at the temporary one for the block."""
    if url := PREFECT_API_URL.value():
        check_reachable(url)
        yield
    else:
        # It has no UI and no later reader, so logs and events would only take CPU from training.
        settings = temporary_server().client_settings | {PREFECT_LOGGING_TO_API_ENABLED: "false"}
        with temporary_settings(settings), without_events():
            yield


def check_reachable(url: str) -> None:
    """Refuse a Prefect server that does not answer, or that does not take our password."""
    with get_client(sync_client=True) as client:
        error = client.api_healthcheck()
        if error is not None:
            raise InputError(
                redacted(f"PREFECT_API_URL is {url!r}, but no Prefect server answers there ({error}). ")
                + "Start it, or unset the variable to use a temporary one."
            ) from error
        try:
            # Unlike the health check, this needs the server's password.
            client.hello()
        except HTTPStatusError as refusal:
            if refusal.response.status_code == HTTPStatus.UNAUTHORIZED:
                raise InputError(
                    f"PREFECT_API_URL is {redacted(url)!r}, but that server wants a password, or refuses this one. Set "
                    "PREFECT_API_AUTH_STRING. For `shardfit serve`, it is in .shardfit-prefect/NAME/password."
                ) from None


def _without_a_traceback_for_bad_input(record: logging.LogRecord) -> bool:
    """Filter Prefect's log so that an InputError shows once, as its message alone.

    Prefect would print the traceback once for each level that it passes.
    """
    if record.exc_info and isinstance(record.exc_info[1], InputError):
        record.exc_info = None
        return record.name != "prefect.engine"
    return True


for _name in ("prefect.engine", "prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_without_a_traceback_for_bad_input)


class HostedFlow(Flow[Parameters, Returned]):
    """A flow that starts shardfit's temporary server when none is configured.

    Prefect's own temporary server is slower to start, shares one database between runs, and outlives a kill.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the flow, on the configured Prefect server or else on the temporary one."""
        with _prefect_api():
            return super().__call__(*args, **kwargs)

    def with_options(self, **options: Any) -> "HostedFlow[Parameters, Returned]":
        """Return a copy with other options, which is still a HostedFlow."""
        flow: Any = super().with_options(**options)
        flow.__class__ = type(self)
        return flow  # type: ignore[no-any-return]

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Return what Prefect records of a call, less any credentials in its URLs."""
        return dict(redacted_within(super().serialize_parameters(parameters)))


outlive_lost_slots(HostedFlow)


def hosted_flow(body: Callable[Parameters, Returned]) -> HostedFlow[Parameters, Returned]:
    """Make a function a `HostedFlow` that can be cancelled from Prefect."""
    # A flow checks its config itself, with better messages than Prefect's validation gives.
    watched = with_cancel_watch(body, lambda: not server_is_temporary())
    return HostedFlow(watched, validate_parameters=False, persist_result=False)
