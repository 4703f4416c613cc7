"""The two kinds of stored file: tensors as safetensors blocks, and records as JSON."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, TypeVar

import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from shardfit.configs.errors import InputError, StoreError
from shardfit.learning.records import Record
from shardfit.storage.store import Store

FORMAT_VERSION = 1
_NAME_DIGITS = 16

Stored = TypeVar("Stored")


class Block(Record):
    """The address of an immutable file of tensors."""

    name: str
    sha256: str


def digest(value: Any) -> str:
    """A short, stable name for a JSON value."""
    return hashlib.sha256(json.dumps([FORMAT_VERSION, value], sort_keys=True).encode()).hexdigest()[:16]


def pack_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        metadata={"format_version": str(FORMAT_VERSION)},
    )


def block_label(round_number: int, role: str, *position: int) -> str:
    """A run's block has a name that starts with its round, which pruning goes by."""
    return "-".join([f"{round_number:08d}", role, *map(str, position)])


def write_block(store: Store, label: str, tensors: Mapping[str, Tensor], *, durable: bool = True) -> Block:
    """The name includes the hash, so it never stands for other content, and writing twice is harmless."""
    content = pack_tensors(tensors)
    sha256 = hashlib.sha256(content).hexdigest()
    block = Block(name=f"{label}-{sha256[:_NAME_DIGITS]}.safetensors", sha256=sha256)
    store.write(block.name, content, durable=durable)
    return block


def read_block(store: Store, block: Block) -> dict[str, Tensor]:
    return safetensors.torch.load(read_verified(store, block))


def read_verified(store: Store, block: Block) -> bytes:
    try:
        content = store.read(block.name)
    except FileNotFoundError as error:
        raise _damaged(store, block.name, "is missing") from error
    # A block that was found by listing is known only by the digits in its name.
    if hashlib.sha256(content).hexdigest()[: max(len(block.sha256), _NAME_DIGITS)] != block.sha256:
        raise _damaged(store, block.name, "does not match its hash")
    return content


def pack_record(record: Record) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **record.model_dump(mode="json")}, indent=1).encode()


def read_record(store: Store, name: str, kind: TypeAdapter[Stored]) -> Stored:
    content = store.read(name)
    try:
        fields = dict(json.loads(content))
        version = fields.pop("format_version")
        if version <= FORMAT_VERSION:
            return kind.validate_python(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(store, name, "is not what shardfit writes") from error
    raise InputError(
        f"{store / name} has format version {version}, and this shardfit reads up to {FORMAT_VERSION}. "
        "Upgrade shardfit."
    )


def _damaged(store: Store, name: str, fault: str) -> StoreError:
    return StoreError(
        f"{store / name} {fault}. Restore it from a copy, or delete the folder of the run, prepared data "
        "or model that it belongs to and train again."
    )
