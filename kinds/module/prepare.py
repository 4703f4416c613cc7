"""Prepare a task of type torch: try its module, hold files or items out, and count them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, listed
from shardfit.kinds.module.copies import LocalCopies
from shardfit.kinds.module.data import ItemData, ItemIndex, Selection
from shardfit.kinds.module.files import StoredFile
from shardfit.kinds.module.holdout import FEWEST_FILES, groups_of, held_out_files, held_out_items
from shardfit.kinds.module.makers import ModuleMaker
from shardfit.learning.modules import dataset_checks, trial
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.profile import ItemProfile
from shardfit.learning.modules.traits import Traits, batch_outline, folders_of
from shardfit.storage.fs.blocks import Block, read_block, write_block
from shardfit.storage.fs.store import Store
from shardfit.storage.models.frozen import write_frozen

# Each is loaded once, and takes 9 bytes.
_MOST_KEYED_ITEMS = 20_000_000
_OUTLINED_ITEMS = 3

Splits = dict[str, tuple[StoredFile, ...]]


@dataclass(frozen=True)
class PrepareItemsJob:
    """`past` is the champion's data."""

    config: Config
    maker: ModuleMaker
    files: Mapping[str, tuple[StoredFile, ...]]
    data: ItemData
    past: ItemData | None

    def __str__(self) -> str:
        return next(iter(self.config.tasks))


def prepare_items(job: PrepareItemsJob, device: torch.device) -> None:
    config, copies = job.config, LocalCopies(job.config, job.data.fingerprint)
    copies.paths([each for files in job.files.values() for each in files])
    files, by_items = _hold_out(job)
    with job.maker.watching(copies):
        learner = _built(job)
        trial.check_methods(learner, config)
        frozen = write_frozen(Store(config.store) / config.name, learner.module)
        items = {"train": _items(job, learner, copies, files, "train", train=True)}
        after_drawing = learner.after_dataset
        plain = _items(job, learner, copies, files, "train")
        draws_differ = learner.after_dataset != after_drawing
        for split in sorted(files.keys() & {"dev", "test"}):
            items[split] = plain if by_items and split == "dev" else _items(job, learner, copies, files, split)
        trial.check_items(learner, *items.values())
        dataset_checks.check_files_are_used(learner, plain)
        trial.check_loading_keeps_nothing(learner, items["train"], partial(_built, job))
        traits = _traits(learner, plain)
        for split in items:
            traits.require_folders(items[split].files, split)
        metrics = tuple(plain.sample(_OUTLINED_ITEMS).score(learner, _OUTLINED_ITEMS).sums)
        trial.try_a_step(partial(_built, job), items["train"], config)
        counts = {split: len(each) for split, each in items.items()}
        is_keyed = by_items or (job.maker.can_be_retrained and _are_few(files["train"]))
        keys = _write_keys(job, plain, items.get("dev"), counts, by_items=by_items) if is_keyed else None
    if keys and by_items:
        stored = read_block(job.data.folder, keys)["keys"].numpy()
        dataset_checks.check_same_order(items["train"], stored, draws_differ=draws_differ)
    copies.require_unchanged()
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
            notices=tuple(_notices(files, by_items=by_items)),
        )
    )


def _built(job: PrepareItemsJob) -> ModuleLearner:
    learner = job.maker.build()
    learner.load_changed_state({})
    return learner


def _items(
    job: PrepareItemsJob, learner: ModuleLearner, copies: LocalCopies, files: Splits, split: str, *, train: bool = False
) -> Items:
    try:
        items = Selection(files[split]).items(learner, copies, train=train)
    except InputError:
        dataset_checks.name_the_bad_file(learner, copies.paths(files[split]))
        raise
    if not len(items):
        raise InputError(f"tasks.{job}.{split}: the module's dataset finds no item in its {len(files[split])} files.")
    return items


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


def _write_keys(
    job: PrepareItemsJob, plain: Items, dev: Items | None, counts: dict[str, int], *, by_items: bool
) -> Block | None:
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
    apart = {"dev": dev.keys()} if dev and not by_items and len(dev) <= _MOST_KEYED_ITEMS else {}
    stored = {"keys": keys, "held": held} | apart
    return write_block(job.data.folder, "keys", {name: torch.from_numpy(each) for name, each in stored.items()})


def _traits(learner: ModuleLearner, plain: Items) -> Traits:
    sample = plain.sample(_OUTLINED_ITEMS)
    few = sample.load(range(len(sample)), 0)
    numbers_folders = dataset_checks.depends_on_folders(learner, plain)
    return Traits(
        profile=ItemProfile.of(plain.profiled()),
        folders=folders_of(plain.files) if numbers_folders else None,
        is_labelled_by_folder=numbers_folders or dataset_checks.is_labelled_by_folder(learner, plain.files),
        batch=batch_outline(learner.collate(few), len(few)),
    )


def _notices(files: Splits, *, by_items: bool) -> Iterator[str]:
    trained = {each.sha256 for each in files["train"]}
    for split in ("test",) if by_items else ("dev", "test"):
        if copied := [each.name for each in files.get(split, ()) if each.sha256 in trained]:
            names = split if len(copied) == len(files[split]) else listed(copied, 3)
            yield f"train has the same content as {names}, so the {split} scores flatter the model."
