"""The config that a search writes: the user's own settings, with the best trial's values."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML

from shardfit.configs.loading import Settings
from shardfit.configs.schema import Config
from shardfit.configs.sql.query import database_file, is_database
from shardfit.configs.sql.urls import DatabaseUrl
from shardfit.core.errors import InputError
from shardfit.core.locations import redacted_within
from shardfit.storage.fs.store import Store, whole_file

_SIGNATURE = "# Written by `shardfit tune`, which replaces this file only while it is unedited. Checksum: {}\n"


class TunedConfig:
    """The file that a search writes its best settings to. Making one checks that the file may be written."""

    def __init__(self, written: Settings, config: Config) -> None:
        """Choose the file's path, and try writing beside it, so that a bad path fails before the search."""
        self._written = written
        source = written.path
        home = (Store(config.store) / config.name).local_path or Path()
        beside = source.with_name(f"{source.stem}.tuned.yaml") if source else home / f"{config.name}.tuned.yaml"
        self.path = Path(config.tune.output or beside).absolute()
        self._require_replaceable()
        probe = self.path.with_name(f"{self.path.name}.probe")
        try:
            with whole_file(probe, durable=False) as draft:
                draft.touch()
            probe.unlink(missing_ok=True)
        except OSError as error:
            raise self._unwritable(error) from error

    def write(self, values: Mapping[str, Any]) -> list[str]:
        """Write the config with these values and without `tune`, and return the keys that lost a credential.

        Relative paths are rewritten to mean the same from the new folder. The first line has a checksum, by which a
        later search knows that nobody has edited the file.
        """
        tuned = self._written.with_values(values)
        without_tune = {key: each for key, each in tuned.values.items() if key != "tune"}
        tuned = replace(tuned, values=to_jsonable_python(without_tune))
        settings = _moved(tuned, self.path.parent).values
        public = _without_credentials(settings)
        content = _signed(_to_yaml(public).encode())
        self._require_replaceable()
        try:
            with whole_file(self.path) as draft:
                draft.write_bytes(content)
        except OSError as error:
            raise self._unwritable(error) from error
        return [".".join(path) for path, _ in _differences(settings, public)]

    def _require_replaceable(self) -> None:
        """Refuse to replace a file, unless `tune` wrote it and nobody has edited it since."""
        if not self.path.exists():
            return
        if self._written.path and self.path.samefile(self._written.path):
            raise InputError(f"tune.output is the config itself, {self.path}. Name another file.")
        try:
            content = self.path.read_bytes().replace(b"\r\n", b"\n")
        except OSError as error:
            raise self._unwritable(error) from error
        if content != _signed(content.partition(b"\n")[2]):
            raise InputError(
                f"The tuned config would replace {self.path}, which tune did not write as it is now. Move that file, "
                "or name another with tune.output."
            )

    def _unwritable(self, error: OSError) -> InputError:
        """Make the error for a tuned config that cannot be written."""
        return InputError(f"Cannot write {self.path}: {error.strerror}. Name another file with tune.output.")


def _to_yaml(settings: Mapping[str, Any]) -> str:
    """Write settings as YAML, with their keys in the user's order."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None
    yaml.allow_unicode = True
    yaml.width = 120
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(settings, text)
    return text.getvalue()


def _signed(body: bytes) -> bytes:
    """Put the comment line with the body's checksum before it."""
    return _SIGNATURE.format(hashlib.sha256(body).hexdigest()[:16]).encode() + body


def _moved(settings: Settings, folder: Path) -> Settings:
    """Return settings that mean the same from another folder.

    Whatever would change its meaning is spelt out: relative paths, and defaults such as store.
    """
    moved = replace(settings, base=folder)
    wanted = settings.checked().model_dump(mode="json")
    found = moved.checked().model_dump(mode="json")
    for path, value in _differences(wanted, found):
        moved = moved.with_value(path, value)
    return moved


def _differences(first: Any, second: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path of each key whose value differs between two nested mappings, with its value in the first."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        for key, value in first.items():
            yield from _differences(value, second.get(key), (*path, key))
    elif first != second:
        yield path, first


def _without_credentials(value: Any) -> Any:
    """Return nested settings with their credentials left out or hidden. A query's text stays as it is."""
    if isinstance(value, Mapping):
        return {
            key: each if key == "sql" and isinstance(each, str) else _without_credentials(each)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return list(map(_without_credentials, value))
    if isinstance(value, str) and is_database(value) and not database_file(value):
        # The URL works without its password, which the driver also takes from the environment.
        return DatabaseUrl.parse(value).without_passwords().written()
    return redacted_within(value)
