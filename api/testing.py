"""Fixtures for testing a config, or a flow that calls shardfit. pytest finds them wherever shardfit is installed.

pytest imports this module at every start, so all else is imported only when a fixture is used.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pytest

# What would let a test reach the team's own systems.
_CLEARED_KEYS = (
    "credentials",
    "compute.address",
    "compute.cluster",
    "compute.resources",
    "compute.tls",
    "notify",
    "tracking.mlflow",
    "tracking.tensorboard",
)


@dataclass(frozen=True)
class Sandbox:
    """What the fixture `shardfit_sandbox` gives a test.

    Attributes:
        api_url: The address of the temporary Prefect server.
        store: The store of every config that this process loads while the test runs.
        overrides: The settings that are forced on those configs, each as KEY=VALUE.
    """

    api_url: str
    store: Path
    overrides: list[str] = field(default_factory=list)

    def set(self, *overrides: str) -> None:
        """Change more settings of every config, as `--set` does.

        Example:
            >>> shardfit_sandbox.set("training.max_epochs=2", "seed=1")
        """
        self.overrides.extend(overrides)


@pytest.fixture(scope="session")
def shardfit_server() -> Iterator[str]:
    """Start a temporary Prefect server, which all flows report to from then on, and yield its API's URL.

    Its password is in PREFECT_API_AUTH_STRING, where the processes that a test starts find it too.
    """
    from prefect.settings import (
        PREFECT_API_AUTH_STRING,
        PREFECT_API_URL,
        PREFECT_SERVER_API_AUTH_STRING,
        temporary_settings,
    )
    from prefect.testing.utilities import prefect_test_harness

    from shardfit.core.environment import environment_with
    from shardfit.flows.runtime.local_server import new_password

    password = new_password()
    with (
        environment_with({"PREFECT_API_AUTH_STRING": password}),
        temporary_settings({PREFECT_API_AUTH_STRING: password, PREFECT_SERVER_API_AUTH_STRING: password}),
        prefect_test_harness(server_startup_timeout=180),
    ):
        yield PREFECT_API_URL.value()


@pytest.fixture
def shardfit_sandbox(shardfit_server: str, tmp_path: Path) -> Iterator[Sandbox]:
    """Give a test the temporary Prefect server, and an empty store in place of the config's own.

    Example:
        def test_the_first_night_promotes(shardfit_sandbox):
            shardfit_sandbox.set("training.max_epochs=2")
            assert shardfit.retrain("income.yaml").decision == "promoted"
    """
    from shardfit.configs.loading import forcing

    sandbox = Sandbox(shardfit_server, tmp_path / "shardfit-store")
    sandbox.set(f"store={json.dumps(str(sandbox.store))}", *(f"{key}=null" for key in _CLEARED_KEYS))
    sandbox.set(f"tune.output={json.dumps(str(tmp_path / 'tuned.yaml'))}")
    with forcing(sandbox.overrides):
        yield sandbox
