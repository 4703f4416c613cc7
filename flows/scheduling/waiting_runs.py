"""The runs of a deployment that an earlier `serve` left waiting, with the parameters that it had."""

from collections.abc import Mapping
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Cancelled

_FOR_ANOTHER_CONFIG = "This run was queued for another config file than the one that is served now."


def adopt_waiting_runs(deployment: UUID, parameters: Mapping[str, Any]) -> None:
    """Give the schedule's missed runs today's parameters, and cancel any that someone queued for another config.

    Prefect renews only the runs that are not yet due. In a copied project, the others would retrain the original.
    """
    with get_client(sync_client=True) as client:
        for run in _waiting_runs(client, deployment):
            if run.auto_scheduled:
                if run.parameters != parameters:
                    client.update_flow_run(run.id, parameters=dict(parameters))
            elif run.parameters.get("config") != parameters["config"]:
                client.set_flow_run_state(run.id, Cancelled(message=_FOR_ANOTHER_CONFIG), force=True)


def _waiting_runs(client: SyncPrefectClient, deployment: UUID) -> list[FlowRun]:
    """Fetch all of the deployment's scheduled runs, a page at a time."""
    waiting = FlowRunFilter.model_validate(
        {"deployment_id": {"any_": [deployment]}, "state": {"type": {"any_": ["SCHEDULED"]}}}
    )
    runs: list[FlowRun] = []
    while page := client.read_flow_runs(
        flow_run_filter=waiting, sort=FlowRunSort.EXPECTED_START_TIME_ASC, offset=len(runs)
    ):
        runs += page
    return runs
