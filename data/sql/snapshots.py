"""The rows that a config's queries gave, kept in the store for as long as a run may need them."""

import logging
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from pydantic import TypeAdapter

from shardfit.configs.schema import Config
from shardfit.configs.sql.query import Query
from shardfit.core.errors import DamageError, DivergedError, InputError, LeaseError, StoppedError, StoreError
from shardfit.core.locations import redacted
from shardfit.data.sql.connections import without_password
from shardfit.data.sql.delta import DeltaQuery
from shardfit.data.sql.exports import exported, make_private
from shardfit.data.values.rows import counted
from shardfit.storage.fs.blocks import Block, is_intact
from shardfit.storage.fs.json_records import digest, pack_record, read_record
from shardfit.storage.fs.numbered_log import Dated
from shardfit.storage.fs.store import Store

Tell = Callable[[str], None]

_LOG = logging.getLogger(__name__)
# Rows that get every run killed, as by a lack of memory, must give way in the end.
LONGEST_PIN = timedelta(days=7)


class Pin(Dated):
    """The snapshots of a flow that is running or was cut short, by the key of their setting."""

    files: dict[str, Block]
    has_failed: bool = False


class Snapshots:
    """Turns a config's queries into files.

    A `flow` that was cut short gets the same rows again, under the same settings. With None, they are always new.
    """

    def __init__(self, config: Config, flow: str | None, tell: Tell = _LOG.info, warn: Tell = _LOG.warning) -> None:
        """Find the folder of the snapshots. A named `flow` can resume from those that it pinned on an earlier try."""
        self._config = config
        self._queries = config.queries()
        self._tell = tell
        self._warn = warn
        self._folder = Store(config.store) / config.name / "snapshots"
        self._pins = self._folder / "pins"
        # The names of this flow's pins start with it.
        self._subject = digest([flow, _settings(config), _described(self._queries)]) if flow else uuid.uuid4().hex
        self.is_resumed = False

    @contextmanager
    def held(self) -> Iterator[Config]:
        """Yield the config, with a Parquet file of its rows in place of each query.

        A record in the store, the pin, keeps those files while the block runs. A kill or a stop leaves the pin, so that
        the next run goes on with the same rows.
        """
        resumed = self._resume()
        self.is_resumed = bool(resumed)
        name, pin = resumed or self._take_snapshots()
        try:
            yield self._with_files(pin.files)
        except StoppedError:
            raise
        except Exception as error:
            # The store may be what failed, and its second error would hide the first.
            with suppress(StoreError):
                self._settle_failure(name, pin, error)
            raise
        self._release(pin)

    def _settle_failure(self, name: str, pin: Pin, error: Exception) -> None:
        """Keep or remove the pin of a run that failed, which decides whether the next run gets the same rows.

        Bad input, a diverged training or a second failure releases the rows, and any other error keeps them for one
        more try. A run that was refused the lease removes only a pin that it wrote itself.
        """
        if isinstance(error, LeaseError):
            # Another process is at work, perhaps on these very rows.
            if not self.is_resumed:
                self._pins.delete([name])
        elif isinstance(error, InputError | DivergedError) or pin.has_failed:
            self._release(pin)
        elif self._pins.exists(name):
            # A lost worker or store is seldom the rows' fault, so they get one more try.
            self._pins.write(name, pack_record(pin.model_copy(update={"has_failed": True})))

    def _resume(self) -> tuple[str, Pin] | None:
        """Find the snapshots that an unfinished run of this flow left, and return the name of their pin and the pin.

        Return None if there are none, or if they are damaged.
        """
        pins = sorted(self._own_pins().items(), key=lambda each: each[1].at)
        if not pins:
            return None
        name, pin = pins[-1]
        if not all(is_intact(self._folder, file) for file in pin.files.values()):
            self._warn("The snapshot of an unfinished run is missing or damaged, so the database is read anew.")
            return None
        self._warn(
            f"Going on with the rows that were read on {pin.at:%Y-%m-%d at %H:%M} UTC, whose run has not "
            f"ended. To read the database anew, delete {self._pins / name}."
        )
        return name, pin

    def _take_snapshots(self) -> tuple[str, Pin]:
        """Run the queries, store their rows, and write a pin that keeps those files. Return its name and the pin."""
        times = {
            f"tasks.{name}.{split}": task.time_column
            for name, task in self._config.tasks.items()
            for split in task.queries()
        }
        self._tell(f"Reading from {', '.join(sorted({redacted(each.url) for each in self._queries.values()}))}")
        with exported(self._queries, times) as exports:
            for key, export in exports.items():
                if not export.rows:
                    raise InputError(
                        f"{key}: the query returns no rows. Check its conditions, and that the table is filled."
                    )
            files = {
                key: Block(name=f"{key.rpartition('.')[2]}-{export.sha256[:16]}.parquet", sha256=export.sha256)
                for key, export in exports.items()
            }
            make_private(self._folder)
            # The pin comes first, so that no other process takes the files for spare.
            name = f"{self._subject}-{uuid.uuid4().hex[:8]}.json"
            pin = Pin(files=files)
            self._pins.write(name, pack_record(pin))
            for key, export in exports.items():
                # Another process may be reading an equal file, and would see it change.
                if not is_intact(self._folder, files[key]):
                    export.save(self._folder, files[key].name)
                version = "" if export.version is None else f" of version {export.version}"
                self._tell(f"{key}: {counted(export.rows)}{version}, in {self._folder / files[key].name}")
        return name, pin

    def _release(self, pin: Pin) -> None:
        """Remove a run's pin and this flow's older ones, and delete the snapshots that no pin keeps any longer.

        The run's own files stay until the next release, so that a row which a message names can be looked up.
        """
        files = self._folder.names()
        names = self._pins.names()
        superseded = {name for name, each in self._own_pins().items() if each.at <= pin.at}
        standing = {name: each for name, each in self._standing_pins().items() if name not in superseded}
        self._pins.delete(name for name in names if name.endswith(".json") and name not in standing)
        needed = {file.name for each in (pin, *standing.values()) for file in each.files.values()}
        for name in files:
            if name.endswith(".parquet") and name not in needed:
                self._folder.delete([name])

    def _own_pins(self) -> dict[str, Pin]:
        """Read the pins of this flow with these settings and queries, by name.

        A pin records which saved query results a run uses, so that it gets the same rows if it is resumed.
        """
        return {name: pin for name, pin in self._standing_pins().items() if name.startswith(self._subject)}

    def _standing_pins(self) -> dict[str, Pin]:
        """Read the pins of all flows, by name, without those that are damaged or expired. A pin keeps a run's files."""
        pins = {}
        for name in self._pins.names():
            if not name.endswith(".json"):
                continue
            # One that is gone or damaged pins nothing.
            with suppress(FileNotFoundError, DamageError):
                pins[name] = read_record(self._pins, name, TypeAdapter(Pin))
        return {name: pin for name, pin in pins.items() if datetime.now(UTC) - pin.at < LONGEST_PIN}

    def _with_files(self, files: Mapping[str, Block]) -> Config:
        """Return the config with each query replaced by the URL of its snapshot in `files`."""
        tasks = {}
        for name, task in self._config.tasks.items():
            urls = {split: ((self._folder / files[f"tasks.{name}.{split}"].name).url,) for split in task.queries()}
            tasks[name] = task.model_copy(update=urls)
        return self._config.model_copy(update={"tasks": tasks})


def _described(queries: Mapping[str, Query]) -> dict[str, list[str]]:
    """Give each query's text and URL, without any password."""
    return {
        key: [query.sql, query.url if isinstance(query, DeltaQuery) else without_password(query, key)]
        for key, query in queries.items()
    }


def _settings(config: Config) -> object:
    """Return the settings that identify a run. Its limits are left out, so that raising one resumes the same run."""
    return config.model_dump(
        mode="json",
        include={"seed", "tasks", "model", "training", "parallel"},
        exclude={
            "tasks": {"__all__": {"train", "dev", "test", "depends"}},
            "model": {"import_path"},
            "training": {"max_epochs", "max_minutes", "patience"},
        },
    )
