"""Prepare a task of type torch: try its module on the items, and count them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, listed
from shardfit.core.seeds import derive_seed
from shardfit.data.datasets.prepared import TaskData
from shardfit.data.rows.marks import RowMark, has
from shardfit.kinds.module.copies import LocalCopies
from shardfit.kinds.module.data import ItemIndex, Selection
from shardfit.kinds.module.files import StoredFile
from shardfit.kinds.module.makers import ModuleMaker
from shardfit.kinds.module.rows import HashedItems, ItemRows
from shardfit.kinds.module.streaming import check_files_stand_alone
from shardfit.kinds.module.trial import TRIED_ITEMS, metric_names, plan_trial, scoring_a_sample, with_unfreezing
from shardfit.learning.modules.built import Built
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner, lazy_tensors
from shardfit.learning.modules.predicting import choose_samples
from shardfit.learning.modules.profile import ItemProfile
from shardfit.learning.modules.traits import Traits, batch_outline, folders_of
from shardfit.learning.trials import first_step, leaks
from shardfit.learning.trials.behaviour import check_behaviour
from shardfit.learning.trials.contract import check_methods
from shardfit.learning.trials.fresh_process import start_template
from shardfit.learning.trials.repeats import event_numbers, occurrences
from shardfit.learning.trials.windows import overlap_of
from shardfit.storage.fs.blocks import Block, write_block
from shardfit.storage.fs.store import Store
from shardfit.storage.models.frozen import write_frozen

# Each is loaded once, and takes 9 bytes.
_MOST_KEYED_ITEMS = 20_000_000
_OUTLINED_ITEMS = 3

Splits = dict[str, tuple[StoredFile, ...]]


@dataclass(frozen=True)
class ModuleJob:
    """What preparing a task of type torch starts from. `previous` is what the champion prepared."""

    config: Config
    task: str
    maker: ModuleMaker
    files: Splits
    previous: Built

    def __str__(self) -> str:
        return self.task

    def fetched(self, version: str) -> LocalCopies:
        """Bring all of the task's files to this worker. Remote ones are linked into a folder named by `version`."""
        copies = LocalCopies(self.config, version)
        copies.paths([each for files in self.files.values() for each in files])
        return copies


def hash_items(job: ModuleJob, copies: LocalCopies) -> tuple[HashedItems, ModuleLearner] | None:
    """Hash the items, and return the module that made them. Return None if they are too many and none is held out.

    If they are too many and some must be held out, refuse the task. The result also tells how far neighbouring items
    overlap as windows, and numbers equal items that are separate events, so that they are not taken for copies.
    """
    holds_out = job.config.tasks[job.task].holds_rows_out
    with job.maker.watching(copies):
        learner = job.maker.build(job.maker.prepare(copies.paths(job.files["train"]), job.previous))
        check_methods(learner, job.config)
        splits: list[str] = [split for split in ("train", "dev") if split in job.files]
        items = {split: _items(job, learner, copies, job.files, split) for split in splits}
        count = sum(map(len, items.values()))
        if count <= _MOST_KEYED_ITEMS:
            hashes = {split: each.keys() for split, each in items.items()}
            overlap = overlap_of(items["train"]) if holds_out else 0
            every_hash = np.concatenate(list(hashes.values()))
            # A window's side follows from its place, so one that comes again is a row of its own.
            numbers = occurrences(every_hash) if overlap else event_numbers(every_hash, items["train"])
            copies.require_unchanged()
            return HashedItems(hashes, numbers, overlap), learner
    if holds_out:
        raise InputError(
            f"tasks.{job}.train has few files, so single items would be held out. That needs at most "
            f"{_MOST_KEYED_ITEMS:,} items, but there are {count:,}. Set tasks.{job}.dev."
        )
    return None


def prepare_items(job: ModuleJob, rows: ItemRows, data: TaskData, device: torch.device) -> None:
    """Build the module, check its dataset and its training, and publish the index of its items.

    A dataset leaks if an item depends on the other data that comes with it. A few trial steps must come out the same
    when they are resumed, and the saved model must too. With `by_items`, single items are held out, and not whole
    files.
    """
    config = job.config
    copies = job.fetched(data.fingerprint)
    by_items = rows.are_items and config.tasks[job.task].holds_rows_out
    files = _files_by_side(job, rows, by_items=by_items)
    paths = copies.paths(files["train"])
    prepare = partial(job.maker.prepare, paths, job.previous)
    is_importable = job.maker.is_importable()
    if is_importable:
        start_template()
    with job.maker.watching(copies):
        built, learner = _first_build(job, prepare(), copies, files)
        items = {"train": _items(job, learner, copies, files, "train", train=True)}
        after_drawing = learner.after_dataset
        # The same files with train=False, and so without augmentation.
        plain = _items(job, learner, copies, files, "train")
        draws_differ = learner.after_dataset != after_drawing
        for split in sorted(files.keys() & {"dev", "test"}):
            items[split] = plain if by_items and split == "dev" else _items(job, learner, copies, files, split)
        check_files_stand_alone(learner, paths)
        traits = _traits(learner, plain)
        _check_items(learner, items, plain, traits)
        counts = {split: len(each) for split, each in items.items()}
        keys = _write_sides(job, rows, data, counts) if rows.are_items else None

        trial, first = plan_trial(config, job.maker, prepare, built, items["train"], device)
        metrics = metric_names(first.learner, items.get("dev", plain), len(trial.batches[0]))
        devices = {"runs_on_cpu": first.runs_on_cpu, "moves_attributes": trial.moves_attributes}
        traits = traits.model_copy(update=devices)
        # The next copies of the module need its memory.
        del first
        trial = with_unfreezing(trial, job.maker, learner)
        frozen = write_frozen(Store(config.store) / config.name, learner.module)
        by_name = {file.name: path for file, path in zip(files["train"], paths, strict=True)}
        samples = choose_samples(learner, by_name) if job.maker.can_be_retrained else ()
        with scoring_a_sample(trial, samples, by_name) as sampled:
            check_behaviour(sampled, learner, items["train"], is_importable=is_importable)
    if by_items:
        leaks.check_same_order(items["train"], rows.item_hashes().view(np.int64), draws_differ=draws_differ)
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
            has_rate=learner.follows_the_last_step(),
            traits=traits,
            frozen=frozen,
            notices=(*_notices(files, by_items=by_items), *_overlap_notices(rows, counts)),
            is_keyed=True,
            built=write_block(data.folder, "built", trial.built.tensors) if built.tensors else None,
            samples=samples,
            items_by_file=items["train"].items_by_file,
            gathers_outputs=bool(learner.method("metrics")),
        )
    )


def _check_items(learner: ModuleLearner, items: Mapping[str, Items], plain: Items, traits: Traits) -> None:
    """Refuse a dataset that ignores its files, counts its loads, lacks a class's folder or has bad weights.

    `items` has each split's, and `plain` has the training items as they are made when `train` is false.
    """
    leaks.check_files_are_used(learner, plain)
    leaks.check_loading_counts_nothing(items["train"])
    for split, each in items.items():
        traits.require_folders(each.files, split)
    items["train"].weighted_by(learner)


def _first_build(job: ModuleJob, built: Built, copies: LocalCopies, files: Splits) -> tuple[Built, ModuleLearner]:
    """Build the module, and return it with `built` extended by what is needed to build it alike again.

    That is the first values of any lazy layers, and its shapes and attributes, such as a vocabulary that it read.
    """
    learner = job.maker.build(built)
    check_methods(learner, job.config)
    if lazy_tensors(learner.module):
        items = _items(job, learner, copies, files, "train").sample(TRIED_ITEMS)
        built = built.with_lazy(first_step.first_values(learner, items, derive_seed(job.config.seed, "lazy")))
        learner = job.maker.build(built)
    # A class may read files in __init__. A module that a program hands over is only copied, so it needs no record.
    if job.maker.can_be_retrained:
        built = built.with_state_of(learner.module)
    # With nothing to load, this only starts to track what changes in the module from here on.
    learner.load_changed_state({})
    return built, learner


def _items(
    job: ModuleJob, learner: ModuleLearner, copies: LocalCopies, files: Splits, split: str, *, train: bool = False
) -> Items:
    """Make a split's items. Refuse a split that has none, and name the file on which the dataset fails."""
    try:
        items = Selection(files[split]).items(learner, copies, train=train)
    except InputError:
        leaks.name_the_bad_file(learner, copies.paths(files[split]))
        raise
    if not len(items):
        raise InputError(f"tasks.{job}.{split}: the module's dataset finds no item in its {len(files[split])} files.")
    return items


def _files_by_side(job: ModuleJob, rows: ItemRows, *, by_items: bool) -> Splits:
    """List the files of each split, once the dev rows are held out.

    With `by_items`, single items of the training files are held out, so dev has the same files as train. If items are
    tracked but none is held out, the files stay as configured. Otherwise each file goes to the split that it is marked
    for, and a split with no marked file keeps its own.
    """
    if by_items:
        return job.files | {"dev": job.files["train"]}
    if rows.are_items:
        return job.files
    sides = {"train": rows.having(RowMark.TRAIN).files, "dev": rows.having(RowMark.DEV).files}
    return job.files | {split: tuple(files) for split, files in sides.items() if files}


def _write_sides(job: ModuleJob, rows: ItemRows, data: TaskData, counts: dict[str, int]) -> Block:
    """Store the items' hashes and which of them are in train and dev, and correct `counts` to match.

    A split that uses only some of its files' items gets their positions. Refuse a dataset whose number of items depends
    on its `train` flag, and overlapping windows that leave no dev item.
    """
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
    if rows.listing.overlap and not counts["dev"]:
        raise InputError(
            f"tasks.{job}.train has too few overlapping windows to hold any out. Add data, or set tasks.{job}.dev."
        )
    return write_block(data.folder, "keys", {name: torch.from_numpy(each.copy()) for name, each in stored.items()})


def _traits(learner: ModuleLearner, plain: Items) -> Traits:
    """Probe the dataset for leaks, and record what later nights and predictions must know of its items."""
    sample = plain.sample(_OUTLINED_ITEMS)
    few = sample.load(range(len(sample)), 0)
    batch = learner.collate(few)
    leaks.check_loading_sets_nothing(learner)
    numbers_folders = leaks.depends_on_folders(learner, plain)
    return Traits(
        profile=ItemProfile.of(plain.profiled()),
        folders=folders_of(plain.files) if numbers_folders else None,
        is_labelled_by_folder=numbers_folders or leaks.is_labelled_by_folder(learner, plain.files),
        batch=batch_outline(batch, len(few)),
    )


def _notices(files: Splits, *, by_items: bool) -> Iterator[str]:
    """Warn of dev or test files that have the same content as training files.

    With `by_items`, the dev items are held out of the training files themselves, so only test is checked.
    """
    trained = {each.sha256 for each in files["train"]}
    splits = ["test"] if by_items else ["dev", "test"]
    for split in splits:
        if copied := [each.name for each in files.get(split, ()) if each.sha256 in trained]:
            names = split if len(copied) == len(files[split]) else listed(copied, 3)
            yield f"train has the same content as {names}, so the {split} scores flatter the model."


def _overlap_notices(rows: ItemRows, counts: dict[str, int]) -> Iterator[str]:
    """Say how many held-out items are not scored, if the items are overlapping windows of a sequence.

    Those at the ends of a held-out run share values with training items, so scoring them would flatter the model.
    """
    if rows.listing.overlap:
        unused = rows.index.counts.dev - counts["dev"]
        yield f"The items overlap, so whole stretches are held out. {unused:,} items at their ends are not scored."
