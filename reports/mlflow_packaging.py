"""A version as an MLflow model. It holds no pickle, and opens with neither the store nor an installed shardfit."""

import json
import re
import shutil
import tempfile
import zipfile
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import pandas as pd

from shardfit.learning.runtime.own_files import is_installed
from shardfit.learning.runtime.user_code import import_function, module_files
from shardfit.serving.endpoint.served import Served
from shardfit.serving.pyfunc import refuse_old_mlflow
from shardfit.serving.trained_model import ModelAddress
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import (
    StoredModel,
    copy_model,
    profiles_of,
    read_description,
    write_profiles,
)

_LOADER = Path(__file__).with_name("mlflow_loader.py")
_LOADER_NAME = "shardfit_loader"
_PREDICTING_FOLDERS = ("core", "configs", "learning", "storage", "data", "promotion", "serving")
_NOT_FOR_PREDICTING = {"cloudpickle", "cryptography", "distributed", "matplotlib", "prefect", "typer", "uvicorn"}
_DATA_TYPES = {bool: "boolean", int: "long", float: "double", str: "string"}


def save_for_mlflow(
    mlflow: Any, address: ModelAddress, folder: Path, facts: dict[str, Any], decision: dict[str, Any]
) -> None:
    # The model would require this very release, and then refuse it.
    refuse_old_mlflow()
    stored, served = read_description(address.folder), Served(address, None)
    with tempfile.TemporaryDirectory(prefix="shardfit-") as scratch:
        (data := Path(scratch, "shardfit")).mkdir()
        copy_model(address.folder, model := Store(str(data / "model")))
        write_profiles(model, profiles_of(address.folder, stored))
        _copy_library(data / "shardfit.zip")
        if stored.network.factory:
            _copy_factory(stored.network.factory, address.import_path, data / "factory")
        mlflow.pyfunc.save_model(
            folder,
            loader_module=_LOADER_NAME,
            data_path=str(data),
            code_paths=[shutil.copy(_LOADER, f"{scratch}/{_LOADER_NAME}.py")],
            signature=_signature(mlflow, served),
            input_example=_example(served),
            # Left to find them, MLflow would load the model in a new process, and ask PyPI for shardfit.
            pip_requirements=_requirements(stored),
            metadata={f"shardfit.{key}": value for key, value in facts.items()},
        )
    (folder / "decision.json").write_text(json.dumps(decision, indent=2))


def _example(served: Served) -> pd.DataFrame | tuple[pd.DataFrame, dict[str, str]]:
    """A made-up row."""
    task, columns = next(iter(served.columns.items()))
    rows = pd.DataFrame([columns.example])
    return rows if served.default_task else (rows, {"task": task})


def _signature(mlflow: Any, served: Served) -> Any:
    """Inputs are of type Any. As `double`, MLflow would refuse whole numbers, and as `long`, missing ones."""
    types, tasks = import_module("mlflow.types.schema"), list(served.columns)
    names = dict.fromkeys(name for each in served.columns.values() for name in each.example)
    inputs = [
        types.ColSpec(types.AnyType(), name, required=all(name in each.example for each in served.columns.values()))
        for name in names
    ]
    if len(tasks) > 1:
        params = types.ParamSchema([types.ParamSpec("task", "string", "")])
        return mlflow.models.ModelSignature(types.Schema(inputs), params=params)
    outputs = [
        types.ColSpec(_DATA_TYPES.get(type(value)) or types.Array(types.AnyType()), name)
        for name, value in served.examples[tasks[0]].items()
    ]
    return mlflow.models.ModelSignature(types.Schema(inputs), types.Schema(outputs))


def _requirements(stored: StoredModel) -> list[str]:
    names = {re.split(r"[^\w.-]", each)[0] for each in metadata.requires("shardfit") or () if "extra ==" not in each}
    if stored.network.encoder.pretrained:
        names.add("transformers")
    # PyPI has no local versions, such as 2.6.0+cpu.
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in sorted(names - _NOT_FOR_PREDICTING)]


def _copy_library(path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        archive.writestr("shardfit/__init__.py", "")
        for name in _PREDICTING_FOLDERS:
            root = Path(import_module(f"shardfit.{name}").__path__[0])
            for source in sorted(each for each in root.rglob("*.py") if each.with_name("__init__.py").exists()):
                archive.write(source, f"shardfit/{name}/{source.relative_to(root).as_posix()}")


def _copy_factory(name: str, import_path: str | None, folder: Path) -> None:
    """Its source and helpers alone. Other files that it reads may be large or secret."""
    import_function(name, "model.factory", import_path)
    for module, source in module_files(name.partition(":")[0], import_path).items():
        if not is_installed(source):
            parts = module.split(".")
            target = folder.joinpath(*(parts if source.name == "__init__.py" else parts[:-1]), source.name)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
