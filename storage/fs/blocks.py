"""Blocks: immutable files that are named by their hash. Most of them hold tensors."""

import hashlib
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from shardfit.core.errors import DamageError
from shardfit.core.records import Record
from shardfit.storage.fs.store import DRAFT, Store, whole_file

_NAME_DIGITS = 16
_SUFFIX = ".safetensors"
_LARGE_BYTES = 16 << 20

# It is part of the weights' hash, so it changes only if the layout of tensor files does.
_METADATA = {"format_version": "2"}


class Block(Record):
    """The file name and the hash of a block."""

    name: str
    sha256: str


def pack_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Serialize tensors as the content of a safetensors file."""
    return safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}, metadata=_METADATA)


def block_label(round_number: int, role: str, *position: int) -> str:
    """Build the start of a block's name in a run. The round comes first, since pruning goes by it."""
    return "-".join([f"{round_number:08d}", role, *map(str, position)])


def round_of(block: Block) -> int:
    """Return the round in which a run's block was written."""
    return int(block.name.partition("-")[0])


def block_for(label: str, content: bytes, suffix: str = _SUFFIX) -> Block:
    """Name a block after its label and its content's hash, so that writing it twice is harmless."""
    return _block_with_hash(label, hashlib.sha256(content).hexdigest(), suffix)


def _block_with_hash(label: str, sha256: str, suffix: str = _SUFFIX) -> Block:
    """Describe the block that has this hash. Its file is named by the label and the hash's first digits."""
    return Block(name=f"{label}-{sha256[:_NAME_DIGITS]}{suffix}", sha256=sha256)


def write_block(store: Store, label: str, tensors: Mapping[str, Tensor], *, durable: bool = True) -> Block:
    """Write tensors as a block, which is a safetensors file named by `label` and its hash.

    Unless `durable`, it may not survive a power cut. A large local one is written without first packing it in memory.
    """
    is_large = sum(tensor.nbytes for tensor in tensors.values()) >= _LARGE_BYTES
    if is_large and (folder := store.local_path):
        # After a failure, the usual way tries again and explains it.
        with suppress(OSError, SafetensorError):
            return _write_without_copies(folder, label, tensors, durable=durable)
    content = pack_tensors(tensors)
    block = block_for(label, content)
    store.write(block.name, content, durable=durable)
    return block


def _write_without_copies(folder: Path, label: str, tensors: Mapping[str, Tensor], *, durable: bool) -> Block:
    """Write a block to a local folder straight from the tensors, since packing takes twice their memory."""
    unnamed = folder / f"{label}.{uuid.uuid4().hex[:8]}{DRAFT}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        unnamed.touch()
        # safetensors may replace the file by one that only its owner can read.
        mode = unnamed.stat().st_mode
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(contiguous, unnamed, metadata=_METADATA)
        unnamed.chmod(mode)
        with unnamed.open("rb") as file:
            block = _block_with_hash(label, hashlib.file_digest(file, "sha256").hexdigest())
        with whole_file(folder / block.name, durable=durable) as draft:
            unnamed.rename(draft)
        return block
    finally:
        unnamed.unlink(missing_ok=True)


def read_block(store: Store, block: Block) -> dict[str, Tensor]:
    """Read a block's tensors, after checking its hash."""
    return safetensors.torch.load(read_verified(store, block))


def read_verified(store: Store, block: Block) -> bytes:
    """Read a block's bytes, and raise DamageError if it is missing or does not match its hash."""
    # Twice, since the damage may have happened on the way.
    for _ in range(2):
        try:
            content = store.read(block.name)
        except FileNotFoundError:
            raise DamageError(str(store), block.name, "is missing") from None
        # A block that was found by listing is known only by the digits in its name.
        digits = max(len(block.sha256), _NAME_DIGITS)
        if hashlib.sha256(content).hexdigest()[:digits] == block.sha256:
            return content
    raise DamageError(str(store), block.name, "does not match its hash")


def is_intact(store: Store, block: Block) -> bool:
    """Say whether a block is there and matches its hash."""
    try:
        return store.sha256(block.name) == block.sha256
    except FileNotFoundError:
        return False
