"""Importing what only an extra installs."""

from importlib import import_module
from types import ModuleType

from shardfit.core.errors import InputError


def import_extra(module: str, *, extra: str, needed_by: str) -> ModuleType:
    """Import a module, or raise an `InputError` that names the extra which installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{needed_by} needs the package {error.name}, which is not installed. "
            f'Install shardfit with its {extra} extra: pip install ".[{extra}]" in its folder.'
        ) from error
