"""A version: a model folder in the registry that also says where the model came from. It never changes."""

from importlib import metadata
from platform import python_version
from typing import Any

from pydantic import TypeAdapter, model_validator

from shardfit.learning.profiles.profiles import Profile
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.fs.numbered_log import Dated
from shardfit.storage.fs.store import Store
from shardfit.storage.models.migrations import without_holdout_keys
from shardfit.storage.models.model_folder import BEFORE_REFIT, copy_model, write_profiles
from shardfit.storage.runs.results import TrainResult

_VERSION = "version.json"
_LIBRARIES = ("shardfit", "torch", "numpy", "pandas", "pyarrow", "prefect", "distributed", "transformers")


class Version(Dated):
    """The content of version.json. `parent` is the champion that it replaced, and with `warm_start` started from."""

    number: int
    parent: int | None
    warm_start: bool
    data_fingerprint: str
    config: dict[str, Any]
    result: TrainResult
    libraries: dict[str, str]

    _migrate = model_validator(mode="before")(without_holdout_keys)


def library_versions() -> dict[str, str]:
    """Return the versions of Python and of the main libraries that are installed."""
    found = {name: each.version for name in _LIBRARIES for each in metadata.distributions(name=name)}
    return {"python": python_version(), **found}


def write_version(folder: Store, model: Store, version: Version, profiles: dict[str, Profile]) -> None:
    """Copy a model into a version's folder. version.json is written last, and marks the folder as complete."""
    copy_model(model, folder)
    if version.result.refit_run:
        copy_model(model / BEFORE_REFIT, folder / BEFORE_REFIT)
    write_profiles(folder, profiles)
    folder.write(_VERSION, pack_record(version))


def holds_version(folder: Store) -> bool:
    """Say whether the folder has a complete version, which its version.json marks."""
    return folder.exists(_VERSION)


def read_version(folder: Store) -> Version:
    return read_record(folder, _VERSION, TypeAdapter(Version))


def delete_version(folder: Store) -> None:
    """Delete a version's folder."""
    # With this gone first, what a crash leaves is not taken for a version.
    folder.delete([_VERSION])
    folder.delete_all()
