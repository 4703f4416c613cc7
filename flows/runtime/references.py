"""What MODEL stands for: a model folder, a config's champion, or CONFIG@VERSION."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeGuard

from shardfit.configs.formats import hocon
from shardfit.configs.loading import ConfigSource, load_config
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.core.locations import anchored, redacted
from shardfit.flows.runtime.credentials import store_credentials
from shardfit.learning.networks.network import Factory
from shardfit.serving.addresses import address_with_code, trusted_address
from shardfit.serving.trained_model import ModelAddress
from shardfit.storage.fs.store import Store
from shardfit.storage.registry.registry import Registry
from shardfit.storage.registry.versions import holds_version, read_version

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", *hocon.SUFFIXES)


@dataclass(frozen=True)
class Reference:
    """A model that was found: how to load it, its version if it has one, and the config that led to it if one did."""

    address: ModelAddress
    version: int | None
    config: Config | None


@contextmanager
def reaching(
    model: ConfigSource, overrides: Sequence[str] = (), factory: str | Factory | None = None
) -> Iterator[Reference]:
    """Find a model, given as a folder, a config or CONFIG@3, and keep its config's credentials in force for the block.

    A factory or module that the config names is trusted, as is `factory`.
    """
    source, number = split_version(model)
    if _is_folder(source):
        if overrides:
            raise InputError(f"--set changes a config, but {redacted(str(source))} is a model folder. Remove it.")
        folder = Store(anchored(source, Path()))
        version = read_version(folder).number if holds_version(folder) else None
        yield Reference(address_with_code(folder, factory), version, None)
        return
    config = load_config(source, overrides)
    with store_credentials(config):
        found = Registry(config).find(number)
        yield Reference(_address_in(found.folder, config, factory), found.version.number, config)


@contextmanager
def following(
    model: ConfigSource, overrides: Sequence[str] = (), factory: str | Factory | None = None
) -> Iterator[Callable[[], tuple[ModelAddress, int | None] | None]]:
    """Yield a function that returns a model's address and version, as they are when it is called.

    For a config, that is its current champion, or None if it has none. A folder or CONFIG@3 always gives the same.
    """
    source, number = split_version(model)
    if number is not None or _is_folder(source):
        with reaching(model, overrides, factory) as reference:
            yield lambda: (reference.address, reference.version)
        return
    config = load_config(source, overrides)

    # The folder's name is in the key, since a registry that is begun anew uses the same numbers.
    @lru_cache(maxsize=1)
    def open_version(number: int, _: str | None) -> tuple[ModelAddress, int]:
        """Return a version's address and number. The second argument, its folder's name, is only for the cache."""
        return _address_in(registry.find(number).folder, config, factory), number

    def champion() -> tuple[ModelAddress, int] | None:
        """Read the registry's log again, and return the champion's address and number, or None if there is none."""
        registry.refresh()
        number = registry.champion_number
        return open_version(number, registry.promotions[number].folder) if number else None

    with store_credentials(config):
        registry = Registry(config)
        yield champion


def _is_folder(source: ConfigSource) -> TypeGuard[str | os.PathLike[str]]:
    """Tell whether a model was given as the location of its folder, and not as a config."""
    return isinstance(source, str | os.PathLike) and not is_config_file(source)


def _address_in(folder: Store, config: Config, factory: str | Factory | None) -> ModelAddress:
    """Return a version's address, trusting the code that the user passed, or else that which the config names."""
    return address_with_code(folder, factory) if factory else trusted_address(folder, config)


def split_version(model: ConfigSource) -> tuple[ConfigSource, int | None]:
    """Split CONFIG@3 into the config and the number. Anything else comes back whole, with None."""
    if isinstance(model, Config | Mapping):
        return model, None
    path, _, number = os.fspath(model).rpartition("@")
    if not is_config_file(path) or is_config_file(model) or "/" in number:
        return model, None
    if not number.isdecimal():
        raise InputError(f"{model} names the version {number!r}. Write its number, as in {path}@3.")
    return path, int(number)


def is_config_file(location: str | os.PathLike[str]) -> bool:
    """Tell whether a location names a local config file, and not a model."""
    path = Path(location).expanduser()
    is_local = "://" not in os.fspath(location)
    return is_local and path.suffix.lower() in _CONFIG_SUFFIXES and path.name != "model.json" and not path.is_dir()
