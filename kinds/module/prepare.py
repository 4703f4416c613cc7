"""Prepare a task of type torch: try its module on the items, and count them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, listed
from shardfit.data.datasets.prepared import Prepared
from shardfit.data.rows.marks import RowMark, has
from shardfit.kinds.module.copies import LocalCopies
from shardfit.kinds.module.data import ItemIndex, Selection
from shardfit.kinds.module.files import StoredFile
from shardfit.kinds.module.makers import ModuleMaker
from shardfit.kinds.module.rows import ItemRows
from shardfit.learning.modules import dataset_checks, trial
from shardfit.learning.modules.items import Items, Positions
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.profile import ItemProfile
from shardfit.learning.modules.traits import Traits, batch_outline, folders_of
from shardfit.storage.fs.blocks import Block, write_block
from shardfit.storage.fs.store import Store
from shardfit.storage.models.frozen import write_frozen

# Each is loaded once, and takes 9 bytes.
_MOST_KEYED_ITEMS = 20_000_000
_OUTLINED_ITEMS = 3

Splits = dict[str, tuple[StoredFile, ...]]


@dataclass(frozen=True)
class ModuleJob:
    config: Config
    task: str
    maker: ModuleMaker
    files: Splits

    def __str__(self) -> str:
        return self.task


def hash_items(job: ModuleJob, version: str) -> dict[str, Positions] | None:
    """A hash of each item of train and dev. Return None if they are too many and none has to be held out."""
    copies = _fetched(job, version)
    with job.maker.watching(copies):
        learner = _built(job)
        trial.check_methods(learner, job.config)
        splits: list[str] = [split for split in ("train", "dev") if split in job.files]
        items = {split: _items(job, learner, copies, job.files, split) for split in splits}
        trial.check_items(learner, *items.values())
        if (count := sum(map(len, items.values()))) <= _MOST_KEYED_ITEMS:
            hashes = {split: each.keys() for split, each in items.items()}
            copies.require_unchanged()
            return hashes
    if job.config.tasks[job.task].holds_rows_out:
        raise InputError(
            f"tasks.{job}.train has few files, so single items would be held out. That needs at most "
            f"{_MOST_KEYED_ITEMS:,} items, but there are {count:,}. Set tasks.{job}.dev."
        )
    return None


def prepare_items(job: ModuleJob, rows: ItemRows, data: Prepared) -> None:
    config = job.config
    copies = _fetched(job, data.fingerprint)
    by_items = rows.are_items and config.tasks[job.task].holds_rows_out
    files = _files_by_side(job, rows, by_items=by_items)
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
        keys = _write_sides(job, rows, data, counts) if rows.are_items else None
    if by_items:
        stored = rows.item_hashes().view(np.int64)
        dataset_checks.check_same_order(items["train"], stored, draws_differ=draws_differ)
    if rows.are_items and rows.index.counts.forgotten and traits.is_labelled_by_folder:
        raise InputError(
            f"tasks.{job}.train has a few files in a folder for each class, so its items have no order of arrival, and "
            "the oldest would be whole classes. Remove window and half_life, or give 20 or more files to each class."
        )
    copies.require_unchanged()
    data.publish(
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
            is_keyed=True,
        )
    )


def _built(job: ModuleJob) -> ModuleLearner:
    learner = job.maker.build()
    learner.load_changed_state({})
    return learner


def _items(
    job: ModuleJob, learner: ModuleLearner, copies: LocalCopies, files: Splits, split: str, *, train: bool = False
) -> Items:
    try:
        items = Selection(files[split]).items(learner, copies, train=train)
    except InputError:
        dataset_checks.name_the_bad_file(learner, copies.paths(files[split]))
        raise
    if not len(items):
        raise InputError(f"tasks.{job}.{split}: the module's dataset finds no item in its {len(files[split])} files.")
    return items


def _fetched(job: ModuleJob, version: str) -> LocalCopies:
    copies = LocalCopies(job.config, version)
    copies.paths([each for files in job.files.values() for each in files])
    return copies


def _files_by_side(job: ModuleJob, rows: ItemRows, *, by_items: bool) -> Splits:
    if rows.are_items:
        return job.files | {"dev": job.files["train"]} if by_items else job.files
    sides = {"train": rows.having(RowMark.TRAIN).files, "dev": rows.having(RowMark.DEV).files}
    return job.files | {split: tuple(files) for split, files in sides.items() if files}


def _write_sides(job: ModuleJob, rows: ItemRows, data: Prepared, counts: dict[str, int]) -> Block:
    """Store the positions of the items of each side that has only some of its files' items, and correct `counts`."""
    count = rows.index.training_file_rows
    is_dev = has(rows.marks, RowMark.DEV)
    stored = {"keys": rows.item_hashes()[:count].view(np.int64), "held": is_dev[:count]}
    sides = {"train": has(rows.marks, RowMark.TRAIN)[:count], "dev": is_dev[count:] if "dev" in job.files else is_dev}
    for split, is_used in sides.items():
        if split not in counts or is_used.all():
            continue
        if counts[split] != len(is_used):
            raise InputError(
                f"tasks.{job}.train has few files, so single items would be held out. That needs the same items with "
                f"train true and false, but there are {counts[split]:,} and {len(is_used):,}. Set tasks.{job}.dev."
            )
        stored[f"{split} positions"] = np.flatnonzero(is_used)
        counts[split] = int(is_used.sum())
    return write_block(data.folder, "keys", {name: torch.from_numpy(each.copy()) for name, each in stored.items()})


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
