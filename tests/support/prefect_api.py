"""Reading a Prefect server back over HTTP."""

import os

import httpx

# A new client for each request would load all certificates again. The server closes connections that idle.
_CLIENT = httpx.Client(timeout=30, headers={"Connection": "close"})
# By the API's URL, for servers other than the suite's.
PASSWORDS = {}


def request(method, api, path, body=None):
    password = PASSWORDS.get(api) or os.environ["PREFECT_API_AUTH_STRING"]
    return _CLIENT.request(method, f"{api}/{path}", json=body, auth=tuple(password.split(":", 1))).raise_for_status()


def status_without_a_password(api):
    return _CLIENT.post(f"{api}/flow_runs/filter").status_code


def search(api, kind, **filters):
    return request("POST", api, f"{kind}/filter", filters).json()


def flow_runs(api, deployment, *states):
    """In the order in which they were due."""
    chosen = {"state": {"type": {"any_": states}}}
    named = {"name": {"any_": [deployment]}}
    return search(api, "flow_runs", deployments=named, flow_runs=chosen, sort="EXPECTED_START_TIME_ASC")


def artifacts_of(api, run):
    found = search(api, "artifacts", flow_runs={"id": {"any_": [run["id"]]}})
    return {artifact["key"]: artifact["data"] for artifact in found}
