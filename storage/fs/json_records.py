"""Records as JSON files, with a format version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from importlib import metadata
from typing import Any, TypeVar

from pydantic import TypeAdapter

from shardfit.core.errors import DamageError, InputError
from shardfit.core.records import Record
from shardfit.storage.fs.store import Store

FORMAT_VERSION = 3
# What was worked out from input files is remembered under it, since another release may read them otherwise.
RELEASE = metadata.version("shardfit")
_CHECKSUM_DIGITS = 16
# The checksum is a record's second field, so it lies within these.
_START_BYTES = 80
_MOST_KEPT_RECORDS = 64
Stored = TypeVar("Stored")


def digest(value: Any) -> str:
    """Hash a JSON value to a short name. Stored runs are found by it, so it must not change between formats."""
    return hashlib.sha256(json.dumps([1, value], sort_keys=True).encode()).hexdigest()[:16]


def pack_record(record: Record) -> bytes:
    """Serialize a record as JSON, with the format version and a checksum."""
    fields = record.model_dump(mode="json")
    return json.dumps({"format_version": FORMAT_VERSION, "checksum": _checksum(fields), **fields}, indent=1).encode()


def read_record(store: Store, name: str, kind: TypeAdapter[Stored]) -> Stored:
    """Read and validate a record. Raise DamageError if it is damaged, and InputError if its format is newer."""
    content = store.read(name)
    try:
        fields = dict(json.loads(content))
        version = fields.pop("format_version")
        checksum = fields.pop("checksum", None)
        if version <= FORMAT_VERSION:
            if checksum != _checksum(fields):
                raise DamageError(str(store), name, "does not match its checksum")
            return kind.validate_python(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise DamageError(str(store), name, "is not what shardfit writes") from error
    raise InputError(
        f"{store / name} has format version {version}, and this shardfit reads up to {FORMAT_VERSION}. "
        "Upgrade shardfit."
    )


def reread_record(store: Store, name: str, kind: TypeAdapter[Stored]) -> Stored:
    """Read a record that is large and often needed. While its checksum stays the same, only that is fetched."""
    record: Stored = _record_starting_with(store.read_start(name, _START_BYTES), store, name, kind)
    return record


@lru_cache(maxsize=_MOST_KEPT_RECORDS)
def _record_starting_with(start: bytes, store: Store, name: str, kind: TypeAdapter[Any]) -> Any:
    """Read a record, and cache it under the `start` of its file, which holds the checksum."""
    return read_record(store, name, kind)


def _checksum(fields: Mapping[str, Any]) -> str:
    """Hash a record's values, so that a tool which only changes spaces or line ends does no harm."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:_CHECKSUM_DIGITS]
