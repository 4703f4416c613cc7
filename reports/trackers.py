"""Logging a run to MLflow and TensorBoard. Each has a thread of its own, so that none can hold up or fail a run."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from queue import SimpleQueue
from typing import Any, Protocol

from shardfit.configs.schema import Config
from shardfit.core.extras import import_extra
from shardfit.core.locations import redacted, redacted_within
from shardfit.reports.mlflow.experiments import experiment_for
from shardfit.storage.fs.store import Store
from shardfit.storage.registry.versions import Version
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.run_history import RunHistory
from shardfit.storage.runs.run_log import EpochEnd

_MOST_SECONDS_TO_WAIT = 30
_MLFLOW_BATCH = 100
# In characters.
_LONGEST_PARAMETER = 500
LONGEST_FAILURE = 300


class Tracker(Protocol):
    """A service that is told of the epochs and the result of a run."""

    def log_epochs(self, run: str, epochs: Sequence[EpochEnd]) -> None:
        """Log those of all epochs so far that the service lacks."""

    def finish(self, result: TrainResult) -> None:
        """Log the test scores, and close the run."""


class Trackers:
    """The trackers that a config names.

    The run's log is the source, so a tracker that missed a run catches up when the command is run again.
    """

    def __init__(self, config: Config) -> None:
        """Set up a thread for each tracker that the config names."""
        kinds: dict[str, Callable[[Config], Tracker]] = {"mlflow": MLflowRun, "tensorboard": _TensorBoard}
        self._threads: list[_TrackerThread] = []
        for key, kind in kinds.items():
            if place := getattr(config.tracking, key):
                self._threads.append(_TrackerThread(key, place, kind(config)))

    def log_epochs(self, run: RunHistory) -> None:
        """Have each tracker log the run's epochs so far, without waiting for it."""
        epochs = run.epochs
        for thread in self._threads:
            thread.send(lambda tracker: tracker.log_epochs(run.name, epochs))

    def finish(self, run: RunHistory, result: TrainResult) -> list[str]:
        """Log the result, wait a while, and return a sentence for each tracker that did not get it all."""
        self.log_epochs(run)
        for thread in self._threads:
            thread.send(lambda tracker: tracker.finish(result))
        deadline = time.monotonic() + _MOST_SECONDS_TO_WAIT
        failures = [thread.wait_until(deadline) for thread in self._threads]
        return [failure for failure in failures if failure]


class _TrackerThread:
    """Makes the calls to one tracker in order, on a thread, until one fails."""

    def __init__(self, key: str, place: str, tracker: Tracker) -> None:
        self._key = key
        self._place = place
        self._tracker = tracker
        self._failure = ""
        self._calls = SimpleQueue[Callable[[Tracker], None] | None]()
        self._thread = threading.Thread(target=self._deliver, daemon=True)

    def send(self, call: Callable[[Tracker], None]) -> None:
        """Queue a call to the tracker, and start the thread at the first one."""
        self._calls.put(call)
        if self._thread.ident is None:
            self._thread.start()

    def wait_until(self, deadline: float) -> str | None:
        """Wait for the calls that were sent, and return a sentence if they failed or did not end in time."""
        self._calls.put(None)
        self._thread.join(max(deadline - time.monotonic(), 0))
        failure = "it does not answer" if self._thread.is_alive() else self._failure
        advice = "The model is not affected, and `shardfit train` logs a finished run again."
        return f"The run was not fully logged to tracking.{self._key}: {failure}. {advice}" if failure else None

    def _deliver(self) -> None:
        """On the thread, make the queued calls until None comes. At the first error, record it and stop."""
        try:
            for call in iter(self._calls.get, None):
                call(self._tracker)
        # Each tracker and database driver has exceptions of its own. `wait_until` passes the failure on.
        except Exception as error:  # noqa: BLE001
            self._failure = redacted(repr(error), self._place)[:LONGEST_FAILURE]


def import_mlflow() -> Any:
    """Import MLflow, with settings that keep it quiet and private."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    # Its links to the run would go to standard output, where --json allows nothing else.
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    # From 3.19 on, MLflow refuses a folder such as ./mlruns without this.
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    # It would copy the working directory's uv.lock and pyproject.toml into a model, with any index's password.
    os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")
    return import_extra("mlflow", extra="mlflow", needed_by="tracking.mlflow")


class MLflowRun:
    """Logs a run to its model's experiment, as one MLflow run however often it is resumed."""

    def __init__(self, config: Config) -> None:
        self._mlflow = import_mlflow()
        self._config = config
        self._run_id = ""
        self._logged_epochs = 0
        self._settings = config.model_dump(mode="json")

    def catch_up(self, version: Version, epochs: Sequence[EpochEnd]) -> str:
        """Return the id of a version's run, which is logged now if MLflow missed it."""
        self._settings = version.config
        self.log_epochs(version.result.run, epochs)
        if self._client.get_run(self._run_id).info.status != "FINISHED":
            self.finish(version.result)
        return self._run_id

    def log_epochs(self, run: str, epochs: Sequence[EpochEnd]) -> None:
        """Log the epochs that MLflow lacks. The first call finds or creates the MLflow run."""
        if not self._run_id:
            self._run_id = self._find_or_create(run)
        for end in epochs[self._logged_epochs :]:
            self._log(_scalars(end), end.epoch, end.at.timestamp())
        self._logged_epochs = len(epochs)

    def finish(self, result: TrainResult) -> None:
        """Log the test scores, tag the MLflow run with the saved model, and mark it as finished."""
        self._log(_test_scalars(result), result.best_epoch, time.time())
        for tag in ("model", "weights_sha256", "best_epoch"):
            self._client.set_tag(self._run_id, f"shardfit.{tag}", getattr(result, tag))
        self._client.set_terminated(self._run_id)

    @cached_property
    def _client(self) -> Any:
        return self._mlflow.MlflowClient(self._config.tracking.mlflow)

    def _find_or_create(self, run: str) -> str:
        """Return the id of this run in MLflow, and create it with its settings if it is not there.

        For one that is there, note how many epochs it has logged.
        """
        client = self._client
        experiment = experiment_for(client, self._config.name)
        for earlier in client.search_runs([experiment], f"tags.`shardfit.run` = '{run}'"):
            self._logged_epochs = len(client.get_metric_history(earlier.info.run_id, "train/loss"))
            return str(earlier.info.run_id)
        created = client.create_run(experiment, tags={"shardfit.run": run}, run_name=run).info.run_id
        settings = {key: self._settings.get(key) for key in ("seed", "tasks", "model", "training", "parallel")}
        params = [self._mlflow.entities.Param(_mlflow_key(key), text) for key, text in _flat(redacted_within(settings))]
        for start in range(0, len(params), _MLFLOW_BATCH):
            client.log_batch(created, params=params[start : start + _MLFLOW_BATCH])
        return str(created)

    def _log(self, scalars: dict[str, float], step: int, seconds: float) -> None:
        """Log these metrics at one step, with `seconds` as their Unix time."""
        metric = self._mlflow.entities.Metric
        metrics = [metric(_mlflow_key(key), value, round(1000 * seconds), step) for key, value in scalars.items()]
        self._client.log_batch(self._run_id, metrics=metrics)


class _TensorBoard:
    """Logs a run's epochs and test scores as TensorBoard event files."""

    def __init__(self, config: Config) -> None:
        import_extra("tensorboard", extra="tensorboard", needed_by="tracking.tensorboard")
        self._folder = Store(str(config.tracking.tensorboard)) / config.name
        self._logged_epochs = 0
        self._writer: Any = None

    def log_epochs(self, run: str, epochs: Sequence[EpochEnd]) -> None:
        """Write the epochs that this process has not yet written. The first call opens a new event file."""
        from torch.utils.tensorboard import SummaryWriter

        if self._writer is None:
            # purge_step tells TensorBoard that this file replaces what was logged before a resume.
            self._writer = SummaryWriter((self._folder / run).url, purge_step=0)
        for end in epochs[self._logged_epochs :]:
            for key, value in _scalars(end).items():
                self._writer.add_scalar(key, value, end.epoch, end.at.timestamp())
        self._logged_epochs = len(epochs)
        self._writer.flush()

    def finish(self, result: TrainResult) -> None:
        """Write the test scores at the best epoch, and close the event file."""
        for key, value in _test_scalars(result).items():
            self._writer.add_scalar(key, value, result.best_epoch)
        self._writer.close()


def _scalars(end: EpochEnd) -> dict[str, float]:
    """Collect an epoch's training loss, speed and dev metrics, under the names that trackers show."""
    dev = {f"{task}/dev_{name}": value for task, metrics in end.dev.items() for name, value in metrics.items()}
    return {"train/loss": end.loss, "train/rows_per_second": end.rows_per_second, **dev}


def _test_scalars(result: TrainResult) -> dict[str, float]:
    """Collect each task's test metrics, under the names that trackers show."""
    scalars = {}
    for task, splits in result.metrics.items():
        for name, value in splits["test"].items():
            scalars[f"{task}/test_{name}"] = value
    return scalars


def _mlflow_key(key: str) -> str:
    """Replace the punctuation that MLflow refuses in a key."""
    return "".join(character if character.isalnum() or character in "_-. /" else "_" for character in key)


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each nested setting that has a value, as a dotted key and a text."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", str(value)[:_LONGEST_PARAMETER]
