"""Bringing MLflow's registry up to date with the model's own, which is the source and never waits for it."""

import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardfit.configs.schema import Config
from shardfit.core.errors import ShardfitError
from shardfit.core.locations import redacted, redacted_within
from shardfit.reports.mlflow.experiments import experiment_for
from shardfit.reports.mlflow.packaging import save_for_mlflow
from shardfit.reports.trackers import LONGEST_FAILURE, MLflowRun, import_mlflow
from shardfit.serving.trained_model import ModelAddress
from shardfit.storage.fs.store import Store
from shardfit.storage.registry.registry import Registry
from shardfit.storage.runs.run_history import RunHistory

AddressOf = Callable[[Store, Config], ModelAddress]

_ALIAS = "champion"
_MOST_SECONDS_TO_ANSWER = 30
_MOST_SECONDS_TO_UPLOAD = 600
_LONGEST_TAG = 5_000
_UNITY_CATALOG = ("databricks-uc", "uc")


def mirror_registry(config: Config, address_of: AddressOf) -> list[str]:
    """Register the versions that MLflow lacks, and point the alias at the champion. Return notes, and never raise."""
    if not config.tracking.mlflow:
        return []
    if _is_unity_catalog(config.tracking.mlflow):
        return [
            f"No version is registered in MLflow: tracking.mlflow is {redacted(config.tracking.mlflow)!r}, and its "
            "registry is Unity Catalog, which shardfit does not support. Name another in MLFLOW_REGISTRY_URI, or set "
            "tracking.mlflow to an MLflow server, database or folder."
        ]
    mirror = _Mirror(config, address_of)
    thread = threading.Thread(target=mirror.run, daemon=True)
    thread.start()
    if mirror.has_answer.wait(_MOST_SECONDS_TO_ANSWER):
        thread.join(_MOST_SECONDS_TO_UPLOAD)
    failure = "it does not answer" if thread.is_alive() else mirror.failure
    if not failure:
        return mirror.notes
    behind = (
        f"The registry at tracking.mlflow was not updated: {failure}. Its alias {_ALIAS!r} may name another version "
        "until the next `shardfit retrain`, which catches up even with no new data."
    )
    return [*mirror.notes, behind]


def _is_unity_catalog(tracking_uri: str) -> bool:
    """Tell whether MLflow would register there, as it does by default for a Databricks workspace."""
    if registry_uri := os.environ.get("MLFLOW_REGISTRY_URI"):
        return registry_uri.partition(":")[0] in _UNITY_CATALOG
    return tracking_uri.partition(":")[0] in ("databricks", *_UNITY_CATALOG)


def _is_live_in(client: Any, run: str, experiment: str) -> bool:
    """Tell whether a run is in this experiment, and is not deleted."""
    try:
        facts = client.get_run(run).info
    except import_mlflow().MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
    return bool(facts.experiment_id == experiment and facts.lifecycle_stage == "active")


class _Mirror:
    """One update of MLflow's registry, which runs on a thread and leaves its `notes` and any `failure`."""

    def __init__(self, config: Config, address_of: AddressOf) -> None:
        """Prepare the update, without starting it.

        `address_of` says how to load a version's folder. `has_answer` is set once MLflow has listed its versions, or
        the update has ended.
        """
        self._config = config
        self._address_of = address_of
        self._name = config.name
        self.has_answer = threading.Event()
        self.notes = list[str]()
        self.failure = ""

    def run(self) -> None:
        """Update MLflow until its champion is the registry's, and record any error in `failure` instead of raising."""
        try:
            registry = Registry(self._config)
            mirrored = None
            # Another process may move the champion meanwhile, and be the first to set the alias.
            while registry.champion_number not in (mirrored, None):
                mirrored = registry.champion_number
                self._mirror(registry)
                registry.refresh()
        # Each database driver and artifact store has exceptions of its own.
        except Exception as error:  # noqa: BLE001
            text = str(error) if isinstance(error, ShardfitError) else repr(error)
            self.failure = redacted(text, self._config.tracking.mlflow or "")[:LONGEST_FAILURE].rstrip(".")
        finally:
            self.has_answer.set()

    def _mirror(self, registry: Registry) -> None:
        """Register in MLflow the versions that it lacks, and then point its alias at the champion.

        Only the champion and versions newer than all that MLflow has are registered. One that fails gives a note,
        except for a user's module that is not the champion. If MLflow still lacks the champion, the alias is removed.
        """
        client = import_mlflow().MlflowClient(self._config.tracking.mlflow)
        champion = registry.champion_number
        registered = self._registered(client, registry)
        # An older one that is absent was removed there, so only a rollback brings it back.
        newest = max(registered, default=0)
        for number in registry.kept():
            if number not in registered and (number > newest or number == champion):
                try:
                    registered |= self._register(client, registry, number)
                except ShardfitError as error:
                    # A module's older versions often lack their code, and would be named night after night.
                    if number == champion or self._config.model_kind.builds_network:
                        self.notes.append(f"Version {number} was not registered in MLflow. {error}")
        model = self._model(client)
        current = None if model is None else model.aliases.get(_ALIAS)
        if champion in registered and str(current) != registered[champion]:
            client.set_registered_model_alias(self._name, _ALIAS, registered[champion])
        elif champion not in registered and current:
            client.delete_registered_model_alias(self._name, _ALIAS)
            self.notes.append(f"MLflow lacks version {champion}, so its alias {_ALIAS!r} was removed.")

    def _model(self, client: Any) -> Any:
        """Fetch MLflow's registered model of this name, or None."""
        if not client.search_registered_models(f"name = '{self._name}'"):
            return None
        # A search of a server's database leaves the aliases out.
        return client.get_registered_model(self._name)

    def _registered(self, client: Any, registry: Registry) -> dict[int, str]:
        """Find MLflow's number for each version that we keep. They differ if the name has versions from elsewhere.

        A version's files lie in its run. If that was deleted or left behind by a move, the version counts as absent.
        """
        numbers = {registry.promotions[number].folder: number for number in registry.kept()}
        page = client.search_model_versions(f"name = '{self._name}'")
        versions = list(page)
        while page.token:
            page = client.search_model_versions(f"name = '{self._name}'", page_token=page.token)
            versions += page
        self.has_answer.set()
        experiment = experiment_for(client, self._name)
        registered: dict[int, str] = {}
        for version in sorted(versions, key=lambda each: int(each.version)):
            number = numbers.get(version.tags.get("shardfit.folder", ""))
            if number and number not in registered and _is_live_in(client, version.run_id, experiment):
                registered[number] = str(version.version)
        return registered

    def _register(self, client: Any, registry: Registry, number: int) -> dict[int, str]:
        """Upload and register one version, and return {our number: MLflow's number}."""
        found = registry.find(number)
        decision = registry.promotions[number]
        facts: dict[str, Any] = {"version": number, "decision": decision.outcome}
        facts["reason"] = redacted(decision.reason)[:_LONGEST_TAG]
        facts |= {"folder": decision.folder, "weights_sha256": decision.weights_sha256}
        place = f"version-{decision.folder}"
        with tempfile.TemporaryDirectory(prefix="shardfit-") as scratch:
            folder = Path(scratch, "model")
            record = redacted_within(decision.model_dump(mode="json"))
            save_for_mlflow(import_mlflow(), self._address_of(found.folder, self._config), folder, facts, record)
            epochs = RunHistory(registry.home / "runs" / found.version.result.run).epochs
            run = MLflowRun(self._config).catch_up(found.version, epochs)
            client.log_artifacts(run, str(folder), place)
        if self._model(client) is None:
            client.create_registered_model(self._name)
        source = f"{client.get_run(run).info.artifact_uri}/{place}"
        tags = {f"shardfit.{key}": value for key, value in facts.items()}
        # It comes last and in one call, so a version that exists there is whole.
        return {number: str(client.create_model_version(self._name, source, run, tags).version)}
