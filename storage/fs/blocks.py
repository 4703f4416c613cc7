"""The two kinds of stored file: tensors as safetensors blocks, and records as JSON."""

import hashlib
import json
from collections.abc import Mapping
from importlib import metadata
from typing import Any, TypeVar

import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from shardfit.core.errors import DamageError, InputError
from shardfit.core.records import Record
from shardfit.storage.fs.store import Store

FORMAT_VERSION = 3
# What was worked out from input files is remembered under it, since another release may read them otherwise.
RELEASE = metadata.version("shardfit")
_NAME_DIGITS = 16

Stored = TypeVar("Stored")


class Block(Record):
    """The address of an immutable file, as a rule of tensors."""

    name: str
    sha256: str


def digest(value: Any) -> str:
    """A short name for a JSON value. Stored runs are found by it, so it must survive format versions."""
    return hashlib.sha256(json.dumps([1, value], sort_keys=True).encode()).hexdigest()[:16]


def pack_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        metadata={"format_version": str(FORMAT_VERSION)},
    )


def block_label(round_number: int, role: str, *position: int) -> str:
    """A run's block has a name that starts with its round, which pruning goes by."""
    return "-".join([f"{round_number:08d}", role, *map(str, position)])


def round_of(block: Block) -> int:
    return int(block.name.partition("-")[0])


def block_for(label: str, content: bytes, suffix: str = ".safetensors") -> Block:
    """The name includes the hash, so it never stands for other content, and writing twice is harmless."""
    sha256 = hashlib.sha256(content).hexdigest()
    return Block(name=f"{label}-{sha256[:_NAME_DIGITS]}{suffix}", sha256=sha256)


def write_block(store: Store, label: str, tensors: Mapping[str, Tensor], *, durable: bool = True) -> Block:
    content = pack_tensors(tensors)
    block = block_for(label, content)
    store.write(block.name, content, durable=durable)
    return block


def read_block(store: Store, block: Block) -> dict[str, Tensor]:
    return safetensors.torch.load(read_verified(store, block))


def read_verified(store: Store, block: Block) -> bytes:
    # Twice, since the damage may have happened on the way.
    for _ in range(2):
        try:
            content = store.read(block.name)
        except FileNotFoundError:
            raise DamageError(str(store), block.name, "is missing") from None
        # A block that was found by listing is known only by the digits in its name.
        if hashlib.sha256(content).hexdigest()[: max(len(block.sha256), _NAME_DIGITS)] == block.sha256:
            return content
    raise DamageError(str(store), block.name, "does not match its hash")


def is_intact(store: Store, block: Block) -> bool:
    try:
        return store.sha256(block.name) == block.sha256
    except FileNotFoundError:
        return False


def pack_record(record: Record) -> bytes:
    fields = record.model_dump(mode="json")
    return json.dumps({"format_version": FORMAT_VERSION, **fields, "checksum": _checksum(fields)}, indent=1).encode()


def read_record(store: Store, name: str, kind: TypeAdapter[Stored]) -> Stored:
    content = store.read(name)
    try:
        fields = dict(json.loads(content))
        version, checksum = fields.pop("format_version"), fields.pop("checksum", None)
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


def _checksum(fields: Mapping[str, Any]) -> str:
    """Of the values, so that a tool which only changes spaces or line ends does no harm."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:_NAME_DIGITS]
