"""`retrain` as a scheduled deployment that this process runs."""

import fcntl
import os
import socket
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.deployments.runner import RunnerDeployment
from prefect.schedules import Schedule
from prefect.settings import PREFECT_API_URL, PREFECT_SERVER_API_AUTH_STRING, PREFECT_UI_URL, temporary_settings
from prefect.states import Crashed
from prefect.types.entrypoint import EntrypointType

from shardfit.core.errors import InputError
from shardfit.flows.retrain import retrain
from shardfit.flows.runtime.hosting import check_reachable
from shardfit.flows.runtime.local_server import LocalServer, new_password
from shardfit.flows.scheduling.waiting_runs import adopt_waiting_runs
from shardfit.storage.fs.store import whole_file

_USUAL_PORT = 4200


@contextmanager
def serving_api(home: Path, port: int | None) -> Iterator[str | None]:
    """Provide a Prefect server for the block: the configured one, or our own, which keeps its history in `home`.

    For our own, it yields where its password is.
    """
    if url := PREFECT_API_URL.value():
        if port is not None:
            raise InputError(f"--port is {port}, but PREFECT_API_URL names a server to use. Remove one of them.")
        check_reachable(url)
        yield None
        return
    with _locking(home):
        given = PREFECT_SERVER_API_AUTH_STRING.value()
        file = home / "password"
        server = LocalServer(_listen(port), str(home), given or _password_in(file), lasting=True)
        with temporary_settings(server.client_settings | {PREFECT_UI_URL: server.api_url.removesuffix("/api")}):
            _close_stale_runs()
            yield "PREFECT_SERVER_API_AUTH_STRING" if given else str(file)


def deploy_retrain(
    name: str, config: Path, overrides: Sequence[str], schedule: Schedule
) -> tuple[RunnerDeployment, UUID]:
    """Create or update the deployment that retrains this config on the schedule, and return it with its id."""
    deployment: RunnerDeployment = retrain.to_deployment(  # type: ignore[assignment]
        name,
        schedule=schedule,
        parameters={"config": str(config.expanduser().absolute()), "overrides": list(overrides)},
        # The runner's own limit and the registry's lease are enough. Unlike a slot, they end with a killed process.
        concurrency_limit=None,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    identifier: UUID = deployment.apply()  # type: ignore[assignment]
    adopt_waiting_runs(identifier, deployment.parameters)
    return deployment, identifier


def queue_run(deployment: UUID) -> None:
    """Schedule a run of the deployment for now."""
    with get_client(sync_client=True) as client:
        client.create_flow_run_from_deployment(deployment)


@contextmanager
def _locking(home: Path) -> Iterator[None]:
    """Make the server's private folder and lock it for the block, or refuse if another `serve` has it."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        home.chmod(0o700)
        (home / ".gitignore").write_text("*\n")
        lock = (home / "lock").open("w")
    except OSError as error:
        raise InputError(
            f"Cannot keep Prefect's history in {home}: {error.strerror}. Move the config to a folder that you can "
            "write to, or set PREFECT_API_URL."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"Another `shardfit serve` already serves {home.name!r}. Stop that one first.") from error
        yield


def _password_in(file: Path) -> str:
    """Return the password in the file, or write a new one if there is none or another user may have seen it."""
    if file.exists():
        status = file.stat()
        is_private = status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        if is_private and (kept := file.read_text().strip()):
            return kept
    password = new_password()
    with whole_file(file) as draft:
        draft.touch(0o600)
        draft.write_text(f"{password}\n")
    return password


def _listen(port: int | None) -> socket.socket:
    """Listen on this port of loopback. Without one, take Prefect's usual port, or else any that is free."""
    try:
        return socket.create_server(("127.0.0.1", _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        raise InputError(f"--port is {port}, which cannot be used: {error.strerror}. Choose another.") from error


def _close_stale_runs() -> None:
    """Mark as crashed the runs that were under way when an earlier `shardfit serve` ended."""
    alive = FlowRunFilter.model_validate({"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}})
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=alive):
            message = "shardfit serve ended during this run. The next run goes on from its last round."
            client.set_flow_run_state(run.id, Crashed(message=message), force=True)
