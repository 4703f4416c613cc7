"""The MLflow experiment that a model's runs and versions go to."""

import re
from itertools import count
from pathlib import Path
from typing import Any

_HOME_TAG = "shardfit.artifacts_home"
_DATABASE_FILE = re.compile(r"sqlite(?:\+\w+)?:///([^?]+)")


def experiment_for(client: Any, name: str) -> str:
    """Find or create the first of NAME, `NAME (2)` and so on that is neither deleted nor left behind by a move.

    MLflow keeps a deleted experiment's name taken, and never changes the folder of an experiment's artifacts.
    """
    home = _artifacts_home(client.tracking_uri)
    titles = (name if number == 1 else f"{name} ({number})" for number in count(1))
    while True:
        title = next(titles)
        found = client.get_experiment_by_name(title)
        if found is None:
            return _create(client, title, home)
        if found.lifecycle_stage == "active" and not _is_left_behind(found, home):
            return str(found.experiment_id)


def _create(client: Any, title: str, home: Path | None) -> str:
    """Create an experiment and return its id. A local one is tagged with `home`, its artifacts' folder."""
    if home is None:
        return str(client.create_experiment(title))
    # For a database, MLflow would choose a folder in the working directory.
    location = str(home / title) if _DATABASE_FILE.match(client.tracking_uri) else None
    return str(client.create_experiment(title, location, {_HOME_TAG: str(home)}))


def _artifacts_home(uri: str) -> Path | None:
    """Find the folder for the artifacts of a local registry. A server chooses its own."""
    if database := _DATABASE_FILE.match(uri):
        return Path(database[1]).resolve().with_name("mlruns")
    return _local_path(uri)


def _is_left_behind(experiment: Any, home: Path | None) -> bool:
    """Tell whether an experiment was made while the registry lay in another folder."""
    if home is None:
        return False
    if _HOME_TAG in experiment.tags:
        return Path(experiment.tags[_HOME_TAG]).resolve() != home
    # Unless someone chose its folder, MLflow named that by the id.
    location = _local_path(experiment.artifact_location)
    return location is not None and location.name == experiment.experiment_id and location.parent != home


def _local_path(uri: str) -> Path | None:
    """Turn a file URI or an absolute path into a resolved path, and anything else into None."""
    from mlflow.utils.file_utils import local_file_uri_to_path

    return Path(local_file_uri_to_path(uri)).resolve() if uri.startswith(("/", "file:")) else None
