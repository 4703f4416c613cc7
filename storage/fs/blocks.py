"""Immutable files that are named by their hash, as a rule of tensors."""

import hashlib
from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

from shardfit.core.errors import DamageError
from shardfit.core.records import Record
from shardfit.storage.fs.store import Store

_NAME_DIGITS = 16

# It is part of the weights' hash, so it changes only if the layout of tensor files does.
_TENSOR_FORMAT = "2"


class Block(Record):
    """The address of an immutable file, as a rule of tensors."""

    name: str
    sha256: str


def pack_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        metadata={"format_version": _TENSOR_FORMAT},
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
