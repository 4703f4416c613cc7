"""Reading a Prefect server back over HTTP."""

import httpx

# A new client for each request would load all certificates again. The server closes connections that idle.
_CLIENT = httpx.Client(timeout=30, headers={"Connection": "close"})


def search(api, kind, **filters):
    return _CLIENT.post(f"{api}/{kind}/filter", json=filters).raise_for_status().json()


def flow_runs(api, deployment, *states):
    """In the order in which they were due."""
    chosen = {"state": {"type": {"any_": states}}}
    named = {"name": {"any_": [deployment]}}
    return search(api, "flow_runs", deployments=named, flow_runs=chosen, sort="EXPECTED_START_TIME_ASC")


def artifacts_of(api, run):
    found = search(api, "artifacts", flow_runs={"id": {"any_": [run["id"]]}})
    return {artifact["key"]: artifact["data"] for artifact in found}
