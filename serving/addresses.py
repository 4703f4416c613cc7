"""From a model folder to the address that loads it, for any kind of model."""

from pathlib import Path
from pkgutil import resolve_name

from shardfit.configs.schema import Config
from shardfit.learning.networks.network import Factory
from shardfit.serving.trained_model import ModelAddress
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import StoredModel, read_description


def trusted_address(folder: Store, config: Config) -> ModelAddress:
    """Return the address that loads a model folder, with the right to import the code that this config names."""
    stored = read_description(folder)
    address = _address_class(stored)
    code = address.code_named_in(config, stored)
    return address(folder, code, config.model.import_path, config.retrain, config.compute.device)


def address_with_code(folder: Store, code: str | Factory | None) -> ModelAddress:
    """Return the address that loads a model folder, with the factory or module that its user has named."""
    return _address_class(read_description(folder))(folder, code, str(Path.cwd()))


def _address_class(stored: StoredModel) -> type[ModelAddress]:
    """Import the class that loads this kind of model."""
    found: type[ModelAddress] = resolve_name(stored.kind.model.address)
    return found
