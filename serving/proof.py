"""Making sure that a model can predict, before it becomes the champion."""

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.serving.addresses import trusted_address
from shardfit.serving.endpoint.served import Served
from shardfit.serving.module_model import ModuleAddress
from shardfit.storage.fs.store import Store


def require_predictions(folder: Store, config: Config, subject: str) -> None:
    """Load the model afresh with the code that this config names, and make it predict. `subject` is for the error."""
    address = trusted_address(folder, config)
    try:
        if isinstance(address, ModuleAddress):
            # Opening it repeats the predictions that it made when it was saved.
            address.open(lambda _: None)
        else:
            Served(address, None)
    except InputError as error:
        raise InputError(f"{subject} cannot predict. {error}") from error
