"""A finished shard's result in the store, so that neither a retry nor a resumed run trains it again."""

from collections.abc import Iterator

from pydantic import TypeAdapter

from shardfit.core.errors import DamageError
from shardfit.core.records import Record
from shardfit.storage.fs.blocks import Block, is_intact, pack_record, read_record
from shardfit.storage.fs.store import Store


class Receipt(Record):
    gradients: tuple[Block, ...]
    optimizer_state: Block
    private_state: Block | None
    module_state: Block | None = None
    loss_sum: float
    targets: int
    began: float
    seconds: float
    worker: str
    environment: str

    def blocks(self) -> Iterator[Block]:
        return filter(None, (*self.gradients, self.optimizer_state, self.private_state, self.module_state))


_RECEIPT = TypeAdapter(Receipt)


def write_receipt(blocks: Store, name: str, receipt: Receipt) -> None:
    blocks.write(name, pack_record(receipt), durable=False)


def find_receipt(blocks: Store, name: str) -> Receipt | None:
    """One that is damaged, or names a block that is, counts as none."""
    try:
        receipt = read_record(blocks, name, _RECEIPT)
    except (FileNotFoundError, DamageError):
        return None
    return receipt if all(is_intact(blocks, block) for block in receipt.blocks()) else None
