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
    """The block of a module's frozen tensors, and a checksum by which to tell that a module already has them."""

    block: Block
    checksum: str


def keep_block(folder: Store, label: str, tensors: Mapping[str, Tensor]) -> Block:
    """Write tensors as a block, unless the folder already has it intact."""
    content = pack_tensors(tensors)
    block = block_for(label, content)
    if not is_intact(folder, block):
        folder.write(block.name, content)
    return block


def write_frozen(home: Store, module: nn.Module) -> Frozen | None:
    """Store a module's frozen parameters and unsaved tensors. Return None if it has none.

    Unsaved tensors are constants that the state dict lacks, such as a fixed random projection. The file is named by its
    hash, so models with the same tensors share it.
    """
    tensors = _frozen_parameters(module) | {name: each.clone() for name, each in unsaved_tensors(module).items()}
    if not tensors:
        return None
    return Frozen(block=keep_block(home / FROZEN, FROZEN, tensors), checksum=_checksum(module))


def holds_frozen(home: Store, frozen: Frozen | None) -> bool:
    """Say whether the store has these frozen tensors. It is true if there are none."""
    return not frozen or (home / FROZEN).exists(frozen.block.name)


def delete_unused_frozen(home: Store, least_seconds: float) -> None:
    """Delete the frozen tensors that no prepared data, run or version names.

    Those younger than `least_seconds` stay, since they may belong to data that is being prepared.
    """
    folder = home / FROZEN
    unused = {name for name in folder.names() if folder.age(name) > least_seconds}
    for pattern in ("prepared/*/index.json", "registry/versions/*/model.json", "runs/*/models/*/model.json"):
        if not unused:
            return
        for content in _contents(home, pattern.split("/")):
            unused = {name for name in unused if name.encode() not in content}
    folder.delete(unused)


def _contents(folder: Store, pattern: list[str]) -> Iterator[bytes]:
    """Yield the content of each file whose path has these parts, where * stands for any folder."""
    first, *rest = pattern
    if not rest:
        with suppress(FileNotFoundError):
            yield folder.read(first)
        return
    names = folder.folders() if first == "*" else [first]
    for name in names:
        yield from _contents(folder / name, rest)


def restore_frozen(module: nn.Module, frozen: Frozen | None, near: Store) -> None:
    """Load the stored frozen tensors into a module, unless it has just built the same ones, as most do."""
    if not frozen or _checksum(module) == frozen.checksum:
        return
    tensors = read_frozen(frozen, near)
    own = _frozen_parameters(module)
    for name in own.keys() & tensors.keys():
        if own[name].shape != tensors[name].shape:
            raise MisfitError(f"The module's frozen {name} has another shape than it was trained with. Use that code.")
    parameters = dict(module.named_parameters())
    load_named(module, {name: tensor for name, tensor in tensors.items() if name in parameters})
    restore_unsaved(module, tensors)


def read_frozen(frozen: Frozen, near: Store) -> dict[str, Tensor]:
    """Read frozen tensors. `near` is STORE/NAME, or a folder below it."""
    return read_block(_folder_of(frozen, near), frozen.block)


def copy_frozen(frozen: Frozen, model: Store, copy: Store) -> None:
    """Give the copy of a model folder its own frozen tensors, so that it opens without the store."""
    (copy / FROZEN).write(frozen.block.name, read_verified(_folder_of(frozen, model), frozen.block))


def _folder_of(frozen: Frozen, near: Store) -> Store:
    """Find the folder that holds the frozen tensors, in `near` or above it."""
    for levels_up in range(_DEEPEST + 1):
        folder = Store(near.url.rsplit("/", levels_up)[0] or "/") / FROZEN
        if folder.exists(frozen.block.name):
            return folder
    raise MisfitError(
        f"{near} needs the frozen weights that it was trained with. Copy {FROZEN}/{frozen.block.name} from its store "
        f"into {near / FROZEN}."
    )


def _frozen_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: each.detach() for name, each in module.named_parameters() if not is_trained(each)}


def _checksum(module: nn.Module) -> str:
    """Hash a module's frozen parameters and its tensors outside the state dict, to tell whether they have changed."""
    tensors = _frozen_parameters(module) | unsaved_tensors(module)
    return digest({name: checksum(tensor) for name, tensor in tensors.items()})
