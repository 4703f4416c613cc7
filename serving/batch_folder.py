"""The folder that batch scoring fills: an output for each input, a receipt for each, and a manifest last."""

import hashlib
import posixpath
from collections.abc import Sequence

from pydantic import Field, TypeAdapter

from shardfit.core.errors import InputError
from shardfit.core.records import Record
from shardfit.data.formats.readers import WORKBOOKS, format_of
from shardfit.storage.fs.filesystems import open_filesystem
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.fs.sources import Source, find_sources, format_suffix
from shardfit.storage.fs.store import Store

# Spark and Arrow pass over names that start with an underscore when they read a folder.
_MANIFEST = "_predictions.json"
_RECEIPTS = "_receipts"


class Receipt(Record):
    """It claims a name for this folder's own use. `made_from` and the output's `stamp` are set once it is whole."""

    output: str
    made_from: str | None = None
    stamp: str | None = None
    has_rows: bool = True
    notices: tuple[str, ...] = ()
    # The notices that came from the data checks.
    faults: tuple[str, ...] = ()


class PredictResult(Record):
    """What `predict` returns, and what _predictions.json holds. An input with no rows has no output."""

    model: str
    version: int | None
    weights_sha256: str
    task: str
    into: str
    outputs: dict[str, str | None]
    # How many of the inputs an earlier run had already scored.
    reused: int
    # What the data checks found, by input.
    warnings: dict[str, tuple[str, ...]] = Field(default_factory=dict)


class BatchFolder:
    def __init__(self, url: str) -> None:
        self.store = Store(url)
        self._receipts = Store(url) / _RECEIPTS

    def name_outputs(self, sources: Sequence[Source], extension: str | None, fallback: str) -> dict[str, Source]:
        """Each input's path below the folder that they share. `fallback` is for files whose names tell no format."""
        shared = posixpath.commonpath([posixpath.dirname(source.path).lstrip("/") for source in sources])
        own = open_filesystem(self.store.url)[1].rstrip("/")
        named = dict[str, Source]()
        for source in sources:
            if source.path.startswith(f"{own}/"):
                raise InputError(f"The input {source} lies in the output folder {self.store}. Choose another folder.")
            name = source.path.partition("?")[0].lstrip("/").removeprefix(shared).lstrip("/")
            written_as = extension or ("csv" if format_of(name) in WORKBOOKS else None)
            if written_as and (suffix := format_suffix(name)):
                name = name[: name.lower().rindex(suffix)]
            name += f".{written_as}" if written_as else "" if format_of(name) else fallback
            if str(other := named.setdefault(name, source)) != str(source):
                raise InputError(f"{other} and {source} would both be written to {name}. Rename one of them.")
        return named

    def receipt_of(self, output: str) -> Receipt | None:
        if self._receipts.exists(_receipt_name(output)):
            return read_record(self._receipts, _receipt_name(output), TypeAdapter(Receipt))
        if self.store.exists(output):
            raise InputError(
                f"{self.store / output} is there already, and predict did not write it. Move it, or choose another "
                "output folder."
            )
        return None

    def finished(self, output: str, made_from: str) -> Receipt | None:
        receipt = self.receipt_of(output)
        is_current = receipt and (receipt.made_from, receipt.stamp) == (made_from, self.stamp_of(output))
        return receipt if is_current else None

    def stamp_of(self, output: str) -> str | None:
        """It changes when the output does."""
        return find_sources([(self.store / output).url], "into")[0].stamp if self.store.exists(output) else None

    def file(self, receipt: Receipt) -> None:
        self._receipts.write(_receipt_name(receipt.output), pack_record(receipt))

    def leftovers(self, outputs: Sequence[str]) -> list[str]:
        """What earlier runs wrote for inputs that this one lacks."""
        others = set(self._receipts.names()) - set(map(_receipt_name, outputs))
        receipts = (read_record(self._receipts, name, TypeAdapter(Receipt)) for name in others if name.endswith("json"))
        return sorted(receipt.output for receipt in receipts if self.store.exists(receipt.output))

    def reopen(self) -> None:
        """While there is a manifest, every output that it lists is of the model that it names."""
        self.store.delete([_MANIFEST] if self.store.exists(_MANIFEST) else [])

    def close(self, result: PredictResult) -> None:
        self.store.write(_MANIFEST, pack_record(result))


def _receipt_name(output: str) -> str:
    return f"{hashlib.sha256(output.encode()).hexdigest()[:32]}.json"
