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

from shardfit.core.errors import InputError
from shardfit.learning.runtime.own_files import imported_packages, is_installed
from shardfit.learning.runtime.user_code import import_function, module_files
from shardfit.serving.endpoint.served import Served
from shardfit.serving.endpoint.served_module import require_rows
from shardfit.serving.module_model import ModuleAddress, origin_of
from shardfit.serving.pyfunc import refuse_old_mlflow
from shardfit.serving.trained_model import ModelAddress
from shardfit.storage.fs.store import Store
from shardfit.storage.models.frozen import copy_frozen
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
    """Write a model into `folder` in MLflow's format, with `facts` as its metadata and the gate's `decision`."""
    # The model would require this very release, and then refuse it.
    refuse_old_mlflow()
    stored = read_description(address.folder)
    with tempfile.TemporaryDirectory(prefix="shardfit-") as scratch:
        data = Path(scratch, "shardfit")
        data.mkdir()
        packages = {"transformers"} if stored.network.encoder.pretrained else set()
        described = {}
        if isinstance(address, ModuleAddress):
            packages |= _copy_module(address, stored, data / "factory")
        else:
            served = Served(address, None)
            described = {"signature": _signature(mlflow, served), "input_example": _example(served)}
        if stored.network.factory:
            _copy_code(stored.network.factory, "model.factory", address.import_path, data / "factory")
        model = Store(str(data / "model"))
        copy_model(address.folder, model)
        if stored.module and stored.module.frozen:
            copy_frozen(stored.module.frozen, address.folder, model)
        write_profiles(model, profiles_of(address.folder, stored))
        _copy_library(data / "shardfit.zip")
        mlflow.pyfunc.save_model(
            folder,
            loader_module=_LOADER_NAME,
            data_path=str(data),
            code_paths=[shutil.copy(_LOADER, f"{scratch}/{_LOADER_NAME}.py")],
            # Left to find them, MLflow would load the model in a new process, and ask PyPI for shardfit.
            pip_requirements=_requirements(packages),
            metadata={f"shardfit.{key}": value for key, value in facts.items()},
            **described,
        )
    (folder / "decision.json").write_text(json.dumps(decision, indent=2))


def _example(served: Served) -> pd.DataFrame | tuple[pd.DataFrame, dict[str, str]]:
    """Make up a row of input, with the name of its task if there are several."""
    task, columns = next(iter(served.columns.items()))
    rows = pd.DataFrame([columns.example])
    return rows if served.default_task else (rows, {"task": task})


def _signature(mlflow: Any, served: Served) -> Any:
    """Describe the inputs and outputs for MLflow.

    Inputs are of type Any. As `double`, MLflow would refuse whole numbers, and as `long`, missing ones. A model with
    several tasks gets a parameter `task` and no output schema, and requires only the inputs that all tasks read.
    """
    types = import_module("mlflow.types.schema")
    tasks = list(served.columns)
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


def _requirements(packages: set[str]) -> list[str]:
    """Pin the packages that predicting needs, and these further ones, to the installed versions."""
    names = {re.split(r"[^\w.-]", each)[0] for each in metadata.requires("shardfit") or () if "extra ==" not in each}
    names = (names - _NOT_FOR_PREDICTING) | packages
    # PyPI has no local versions, such as 2.6.0+cpu.
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in sorted(names)]


def _copy_library(path: Path) -> None:
    """Zip the part of shardfit that predicts."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        archive.writestr("shardfit/__init__.py", "")
        for name in _PREDICTING_FOLDERS:
            root = Path(import_module(f"shardfit.{name}").__path__[0])
            for source in sorted(each for each in root.rglob("*.py") if each.with_name("__init__.py").exists()):
                archive.write(source, f"shardfit/{name}/{source.relative_to(root).as_posix()}")


def _copy_module(address: ModuleAddress, stored: StoredModel, folder: Path) -> set[str]:
    """Copy a torch module's code and its `depends` files into `folder`, and return the packages that it imports.

    `depends` is the setting that lists other files that the module reads. Refuse a module that cannot predict for rows,
    has been edited since training, or lists its training data there.
    """
    require_rows(address)
    origin = origin_of(stored)
    if edits := address.edits(stored):
        raise InputError(f"It would be packaged with {edits[0]}, which has changed since it was trained.")
    if origin.depends_on_data:
        raise InputError("Its training files are under depends, and are not uploaded. Read them in prepare instead.")
    sources = _copy_code(origin.name, "module", address.import_path, folder)
    for name in address.depends(stored):
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(address.import_path or "", name), folder / name)
    installed = metadata.packages_distributions()
    return {each for name in imported_packages(sources) - {"shardfit"} for each in installed.get(name, ())}


def _copy_code(name: str, key: str, import_path: str | None, folder: Path) -> list[Path]:
    """Copy the source of a function or class and of its helpers, and return their paths.

    Other files that it reads are left out, since they may be large or secret.
    """
    import_function(name, key, import_path)
    sources = module_files(name.partition(":")[0], import_path)
    for module, source in sources.items():
        if not is_installed(source):
            parts = module.split(".")
            packages = parts if source.name == "__init__.py" else parts[:-1]
            target = folder.joinpath(*packages, source.name)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
    return list(sources.values())
