"""Prepare a task of type torch: try its module, hold files or items out, and count them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, listed
from shardfit.learning.modules import trial
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.profile import ItemProfile
from shardfit.learning.modules.source import ModuleClass
from shardfit.learning.modules.traits import Traits, batch_outline, folders_of
from shardfit.learning.runtime.factory_files import noting_reads
from shardfit.storage.fs.blocks import Block, write_block
from shardfit.storage.fs.store import Store
from shardfit.storage.items.copies import LocalCopies
from shardfit.storage.items.data import ItemData, ItemIndex, Selection
from shardfit.storage.items.files import DEPENDS, StoredFile
from shardfit.storage.items.holdout import FEWEST_FILES, groups_of, held_out_files, held_out_items
from shardfit.storage.models.frozen import write_frozen

# Each is loaded once, and takes 9 bytes.
_MOST_KEYED_ITEMS = 20_000_000
_OUTLINED_ITEMS = 3

Splits = dict[str, tuple[StoredFile, ...]]


@dataclass(frozen=True)
class PrepareItemsJob:
    """`past` is the champion's data."""

    config: Config
    files: Mapping[str, tuple[StoredFile, ...]]
    data: ItemData
    past: ItemData | None

    def __str__(self) -> str:
        return next(iter(self.config.tasks))


def prepare_items(job: PrepareItemsJob, device: torch.device) -> None:
    config, copies, read = job.config, LocalCopies(job.config, job.data.fingerprint), set[Path]()
    listed_files = copies.paths([each for files in job.files.values() for each in files])
    files, by_items = _hold_out(job)
    ModuleClass.of(config).code()
    with noting_reads(read):
        learner = _built(config)
        trial.check_methods(learner, config)
        frozen = write_frozen(Store(config.store) / config.name, learner.module)
        items = {
            split: Selection(own).items(learner, copies, train=split == "train")
            for split, own in files.items()
            if split != DEPENDS
        }
        for split in (split for split in items if not len(items[split])):
            raise InputError(f"tasks.{job}.{split}: the module's dataset finds no item in {len(files[split])} files.")
        plain = items["dev"] if by_items else Selection(files["train"]).items(learner, copies)
        trial.check_items(learner, *items.values())
    traits = _traits(learner, plain)
    for split in items:
        traits.require_folders(items[split].files, split)
    metrics = tuple(plain.sample(_OUTLINED_ITEMS).score(learner, _OUTLINED_ITEMS).sums)
    trial.try_a_step(lambda: _built(config), items["train"], config)
    counts = {split: len(each) for split, each in items.items()}
    keys = _write_keys(job, plain, counts, by_items=by_items) if by_items or _are_few(files["train"]) else None
    copies.require_unchanged()
    root = Path(config.model.import_path or "")
    unlisted = sorted(
        str(each.relative_to(root)) for each in read - set(listed_files) if _is_beside(each, root, config)
    )
    job.data.publish(
        ItemIndex(
            files=files,
            counts=counts,
            keys=keys,
            holds_items_out=by_items,
            metrics=metrics,
            has_rate=bool(learner.method("rate")),
            traits=traits,
            frozen=frozen,
            notices=_notices(files, unlisted, by_items=by_items),
        )
    )


def _built(config: Config) -> ModuleLearner:
    learner = ModuleClass.of(config).build()
    learner.load_changed_state({})
    return learner


def _are_few(files: tuple[StoredFile, ...]) -> bool:
    return len(groups_of(files)) < FEWEST_FILES


def _hold_out(job: PrepareItemsJob) -> tuple[Splits, bool]:
    """Each split's files, and whether items are to be held out instead. That goes as it did for the champion."""
    (task,), files, past = job.config.tasks.values(), dict(job.files), job.past and job.past.record
    if not task.holds_rows_out:
        return files, False
    held = set[str]()
    if not (past.holds_items_out if past else _are_few(files["train"])):
        sides = (past.files["train"], past.files.get("dev", ())) if past else ()
        held = held_out_files(files["train"], task.dev_fraction, job.config.seed, *sides)
    if not held:
        return files | {"dev": files["train"]}, True
    train, dev = (tuple(each for each in files["train"] if (each.name in held) == side) for side in (False, True))
    return files | {"train": train, "dev": dev}, False


def _write_keys(job: PrepareItemsJob, plain: Items, counts: dict[str, int], *, by_items: bool) -> Block | None:
    """If items are held out, it corrects `counts`."""
    (task,), key = job.config.tasks.values(), f"tasks.{job}"
    if by_items and (len(plain) != counts["train"] or len(plain) > _MOST_KEYED_ITEMS):
        raise InputError(
            f"{key}.train has few files, so single items would be held out. That needs the same items with train true "
            f"and false, and at most {_MOST_KEYED_ITEMS:,}, but there are {counts['train']:,} and {len(plain):,}. "
            f"Set {key}.dev."
        )
    if len(plain) > _MOST_KEYED_ITEMS:
        return None
    keys, held = plain.keys(), np.zeros(len(plain), dtype=bool)
    if by_items:
        known, was_held = job.past.keys() if job.past else (keys[:0], held[:0])
        held = held_out_items(keys, task.dev_fraction, job.config.seed, known[~was_held], known[was_held])
        if held.all():
            held[:] = False
        counts |= {"train": int((~held).sum()), "dev": int(held.sum())}
    return write_block(job.data.folder, "keys", {"keys": torch.from_numpy(keys), "held": torch.from_numpy(held)})


def _traits(learner: ModuleLearner, plain: Items) -> Traits:
    sample = plain.sample(_OUTLINED_ITEMS)
    few = sample.load(range(len(sample)), 0)
    return Traits(
        profile=ItemProfile.of(plain.profiled()),
        folders=folders_of(plain.files) if trial.depends_on_folders(learner, plain.files) else None,
        batch=batch_outline(learner.collate(few), len(few)),
    )


def _is_beside(path: Path, root: Path, config: Config) -> bool:
    is_hidden = any(part.startswith(".") for part in path.parts[len(root.parts) :])
    return path.is_relative_to(root) and path.is_file() and not (is_hidden or path.is_relative_to(config.store))


def _notices(files: Splits, unlisted: list[str], *, by_items: bool) -> tuple[str, ...]:
    notices = []
    if unlisted:
        notices.append(f"The module reads {listed(unlisted, 3)}. List that under depends, or an edit to it is missed.")
    trained = {each.sha256 for each in files["train"]}
    for split in ("test",) if by_items else ("dev", "test"):
        if copied := [each.name for each in files.get(split, ()) if each.sha256 in trained]:
            notices.append(
                f"train has the same content as {listed(copied, 3)}, so the {split} scores flatter the model."
            )
    return tuple(notices)
