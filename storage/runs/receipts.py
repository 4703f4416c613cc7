"""Finished work in the store, so that neither a retry nor a resumed run does it again."""

from collections.abc import Iterator
from functools import cache
from typing import TypeVar

from pydantic import TypeAdapter

from shardfit.core.errors import DamageError
from shardfit.core.records import Record
from shardfit.storage.fs.blocks import Block, is_intact
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.run_log import StateAddress


class StateReceipt(Record):
    """Proof that a replica's state was stored."""

    state: StateAddress

    def blocks(self) -> Iterator[Block]:
        """Yield the blocks that must be intact for the receipt to count."""
        return filter(None, (self.state.optimizer, self.state.private))


class ShardReceipt(StateReceipt):
    """Proof that a shard was trained, with its gradients, its loss and its timing."""

    gradients: tuple[Block, ...]
    module_state: Block | None = None
    loss_sum: float
    targets: int
    began: float
    seconds: float
    worker: str
    environment: str

    def blocks(self) -> Iterator[Block]:
        """Yield the blocks that must be intact for the receipt to count."""
        return filter(None, (*self.gradients, *super().blocks(), self.module_state))


Receipt = TypeVar("Receipt", bound=StateReceipt)
_adapter = cache(TypeAdapter)


def write_receipt(blocks: Store, name: str, receipt: StateReceipt) -> None:
    """Record that some work is done. The write is not durable, since losing it only means doing the work again."""
    blocks.write(name, pack_record(receipt), durable=False)


def find_receipt(blocks: Store, name: str, kind: type[Receipt]) -> Receipt | None:
    """Read a receipt. Return None if it is missing or damaged, or if a block that it names is."""
    try:
        receipt: Receipt = read_record(blocks, name, _adapter(kind))
    except (FileNotFoundError, DamageError):
        return None
    return receipt if all(is_intact(blocks, block) for block in receipt.blocks()) else None
