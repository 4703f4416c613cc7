"""A module's frozen tensors, such as the base of LoRA. They are stored once for all runs and versions of a model."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from torch import Tensor, nn

from shardfit.core.errors import MisfitError
from shardfit.core.records import Record
from shardfit.learning.modules.state import checksum
from shardfit.learning.modules.unsaved import restore_unsaved, unsaved_tensors
from shardfit.learning.sync.partitions import is_trained, load_named
from shardfit.storage.fs.blocks import Block, block_for, is_intact, pack_tensors, read_block, read_verified
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.store import Store

FROZEN = "frozen"
# From a run's model folder up to STORE/NAME.
_DEEPEST = 4


class Frozen(Record):
    block: Block
    checksum: str


def keep_block(folder: Store, label: str, tensors: Mapping[str, Tensor]) -> Block:
    """It is written only if the folder lacks it."""
    block = block_for(label, content := pack_tensors(tensors))
    if not is_intact(folder, block):
        folder.write(block.name, content)
    return block


def write_frozen(home: Store, module: nn.Module) -> Frozen | None:
    tensors = _frozen_parameters(module) | {name: each.clone() for name, each in unsaved_tensors(module).items()}
    return Frozen(block=keep_block(home / FROZEN, FROZEN, tensors), checksum=_checksum(module)) if tensors else None


def holds_frozen(home: Store, frozen: Frozen | None) -> bool:
    return not frozen or (home / FROZEN).exists(frozen.block.name)


def delete_unused_frozen(home: Store, least_seconds: float) -> None:
    """Those that no prepared data, run or version names. A younger one may belong to data that is being prepared."""
    unused = {name for name in (home / FROZEN).names() if (home / FROZEN).age(name) > least_seconds}
    for pattern in ("prepared/*/index.json", "registry/versions/*/model.json", "runs/*/models/*/model.json"):
        for content in _contents(home, pattern.split("/")) if unused else ():
            unused = {name for name in unused if name.encode() not in content}
    (home / FROZEN).delete(unused)


def _contents(folder: Store, pattern: list[str]) -> Iterator[bytes]:
    first, *rest = pattern
    if not rest:
        with suppress(FileNotFoundError):
            yield folder.read(first)
        return
    for name in folder.folders() if first == "*" else [first]:
        yield from _contents(folder / name, rest)


def restore_frozen(module: nn.Module, frozen: Frozen | None, near: Store) -> None:
    """As a rule the module has just built the same tensors, and nothing is read."""
    if frozen and _checksum(module) != frozen.checksum:
        tensors = read_frozen(frozen, near)
        own = _frozen_parameters(module)
        for name in (name for name in own.keys() & tensors.keys() if own[name].shape != tensors[name].shape):
            raise MisfitError(f"The module's frozen {name} has another shape than it was trained with. Use that code.")
        load_named(module, {name: each for name, each in tensors.items() if name in dict(module.named_parameters())})
        restore_unsaved(module, tensors)


def read_frozen(frozen: Frozen, near: Store) -> dict[str, Tensor]:
    """`near` is STORE/NAME, or a folder below it."""
    return read_block(_folder_of(frozen, near), frozen.block)


def copy_frozen(frozen: Frozen, model: Store, copy: Store) -> None:
    """Give the copy of a model folder its own frozen tensors, so that it opens without the store."""
    (copy / FROZEN).write(frozen.block.name, read_verified(_folder_of(frozen, model), frozen.block))


def _folder_of(frozen: Frozen, near: Store) -> Store:
    for up in range(_DEEPEST + 1):
        if (folder := Store(near.url.rsplit("/", up)[0] or "/") / FROZEN).exists(frozen.block.name):
            return folder
    raise MisfitError(
        f"{near} needs the frozen weights that it was trained with. Copy {FROZEN}/{frozen.block.name} from its store "
        f"into {near / FROZEN}."
    )


def _frozen_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: each.detach() for name, each in module.named_parameters() if not is_trained(each)}


def _checksum(module: nn.Module) -> str:
    return digest(
        {name: checksum(each) for name, each in (_frozen_parameters(module) | unsaved_tensors(module)).items()}
    )
