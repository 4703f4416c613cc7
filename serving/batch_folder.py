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
    """The record that an output is shardfit's to replace. `made_from` and `stamp` are set once it is whole."""

    output: str
    made_from: str | None = None
    stamp: str | None = None
    has_rows: bool = True
    notices: tuple[str, ...] = ()
    # The notices that came from the data checks.
    faults: tuple[str, ...] = ()


class PredictResult(Record):
    """What `shardfit.predict` returns, and what _predictions.json holds.

    Attributes:
        model: The model's folder.
        version: Its number in the registry, if it has one.
        weights_sha256: The hash of its weights.
        task: The task that was predicted.
        into: The output folder, or the table.
        outputs: The output of each input, or None for one with no rows.
        reused: How many of the inputs an earlier run had already scored.
        warnings: What the data checks found, by input.

    Example:
        >>> result = shardfit.predict("income.yaml", "new/*.csv", into="scored")
        >>> print(result.version, result.outputs)
    """

    model: str
    version: int | None
    weights_sha256: str
    task: str
    into: str
    outputs: dict[str, str | None]
    reused: int
    warnings: dict[str, tuple[str, ...]] = Field(default_factory=dict)


class BatchFolder:
    """The output folder of batch scoring."""

    def __init__(self, url: str) -> None:
        self.store = Store(url)
        self._receipts = Store(url) / _RECEIPTS

    def name_outputs(self, sources: Sequence[Source], extension: str | None, fallback: str) -> dict[str, Source]:
        """Name each output by its input's path below the folder that all inputs share.

        `fallback` is the suffix for files whose names tell no format.
        """
        shared = posixpath.commonpath([posixpath.dirname(source.path).lstrip("/") for source in sources])
        own = open_filesystem(self.store.url)[1].rstrip("/")
        named = dict[str, Source]()
        for source in sources:
            if source.path.startswith(f"{own}/"):
                raise InputError(f"The input {source} lies in the output folder {self.store}. Choose another folder.")
            relative = source.path.partition("?")[0].lstrip("/").removeprefix(shared).lstrip("/")
            name = _output_name(relative, extension, fallback)
            other = named.setdefault(name, source)
            if str(other) != str(source):
                raise InputError(f"{other} and {source} would both be written to {name}. Rename one of them.")
        return named

    def receipt_of(self, output: str) -> Receipt | None:
        """Read the record that shardfit wrote this output, if there is one.

        A file of that name without such a receipt is refused, since it is someone else's and must not be replaced.
        """
        if self._receipts.exists(_receipt_name(output)):
            return read_record(self._receipts, _receipt_name(output), TypeAdapter(Receipt))
        if self.store.exists(output):
            raise InputError(
                f"{self.store / output} is there already, and predict did not write it. Move it, or choose another "
                "output folder."
            )
        return None

    def finished(self, output: str, made_from: str) -> Receipt | None:
        """Return the receipt of an output that is whole, unchanged, and made from the same model and input."""
        receipt = self.receipt_of(output)
        if receipt and receipt.made_from == made_from and receipt.stamp == self.stamp_of(output):
            return receipt
        return None

    def stamp_of(self, output: str) -> str | None:
        """Return a text that changes when the output does."""
        if not self.store.exists(output):
            return None
        return find_sources([(self.store / output).url], "into")[0].stamp

    def file(self, receipt: Receipt) -> None:
        """Store the receipt of an output, which records that shardfit wrote it and from what."""
        self._receipts.write(_receipt_name(receipt.output), pack_record(receipt))

    def leftovers(self, outputs: Sequence[str]) -> list[str]:
        """List what earlier runs wrote for inputs that this one lacks."""
        others = set(self._receipts.names()) - set(map(_receipt_name, outputs))
        receipts = (read_record(self._receipts, name, TypeAdapter(Receipt)) for name in others if name.endswith("json"))
        return sorted(receipt.output for receipt in receipts if self.store.exists(receipt.output))

    def reopen(self) -> None:
        """Remove the manifest before any output changes, so that it never lists those of another model."""
        if self.store.exists(_MANIFEST):
            self.store.delete([_MANIFEST])

    def close(self, result: PredictResult) -> None:
        """Write the manifest, _predictions.json, which marks the folder's outputs as complete."""
        self.store.write(_MANIFEST, pack_record(result))


def _output_name(name: str, extension: str | None, fallback: str) -> str:
    """Give an input's name the suffix of the format that its predictions are written in."""
    if not extension and format_of(name) in WORKBOOKS:
        extension = "csv"
    if not extension:
        return name if format_of(name) else name + fallback
    if suffix := format_suffix(name):
        name = name[: name.lower().rindex(suffix)]
    return f"{name}.{extension}"


def _receipt_name(output: str) -> str:
    """Name the file of an output's receipt by a hash, since the output's own name may have folders in it."""
    return f"{hashlib.sha256(output.encode()).hexdigest()[:32]}.json"
