"""The one test of a module's behaviour: a few steps straight through, against the same steps resumed elsewhere.

The first half runs as plain PyTorch would, in a process that has used the module before. The second runs as a worker
does after a crash, and as `predict` does on another day. Whatever the module keeps where it is not stored, or takes
from the process, makes them differ.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, blaming, listed
from shardfit.learning.modules.built import Built
from shardfit.learning.modules.items import Items, Positions, key_of, parts_of
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.on_disk import TensorsOnDisk
from shardfit.learning.modules.predicting import ANSWERED_ITEMS, Answers, answers_to, differing_columns, few_items
from shardfit.learning.modules.state import ModuleState, checksum, name_of
from shardfit.learning.runtime.devices import computing
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.runtime.trees import leaves_of
from shardfit.learning.sync.partitions import is_trained, load_named, named_tensors, saved_buffers
from shardfit.learning.sync.sparse_rows import as_patch, changed_rows, patched, sparse_tables
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.updates import Updater
from shardfit.learning.trials.fresh_process import in_fresh_process
from shardfit.learning.trials.set_order import SetOrder

GLOBAL_GENERATORS = (
    "Draw from the global generators, as in torch.rand, np.random.rand or random.random, or seed yours from them"
)
_FIXES = (
    "Learn vocabularies and scaling in prepare, and sort any set. Keep counters in the module's own attributes, not in "
    f"a dataset, a loss, a global or a library's object, and use the weights only in step. {GLOBAL_GENERATORS}."
)
# The run is resumed before this step, which is its last.
_RESUMED_STEP = 2
TRIED_STEPS = _RESUMED_STEP + 1
_ROUNDING = 1e-5
# Of a loss, under kernels that do not repeat.
_NOISE = 1e-2

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class ModuleTrial:
    """All that it takes to train a module for a few steps, in any process.

    `build` makes the module from `built`, and restores nothing. `prepare` calls the class's own again.
    `batches` has the positions of each step's items in the dataset of `files`. The model is scored on `scored_files`.
    """

    build: Callable[[], ModuleLearner]
    prepare: Callable[[], Built]
    built: Built
    config: Config
    files: Sequence[Path]
    batches: Sequence[Positions]
    scored_files: Sequence[Path]
    steps: int
    device: torch.device
    moves_attributes: bool

    def placed(self, learner: ModuleLearner) -> ModuleLearner:
        """Move a learner to the trial's device, with its plain tensor attributes if those must move too."""
        learner.moves_attributes = self.moves_attributes
        return learner.on(self.device)

    def batch(self, items: Items, collator: ModuleLearner, step: int) -> Any:
        """Load and collate the items of a step."""
        return items.at(self.batches[step]).batch(collator, range(len(self.batches[step])), step)

    def take_step(self, learner: ModuleLearner, updater: Updater, batch: Any, step: int) -> Tensor:
        """Train on the batch, and return its losses."""
        seed_generators(step, self.device)
        losses = learner.step(batch, len(self.batches[step]))["loss"].float()
        fix = "The loss needs a gradient, and the optimizer no closure"
        with blaming("The module's loss or optimizer failed", fix):
            if len(losses):
                losses.mean().backward()
            updater.apply(TrainingContext(), self.config.training.max_epochs * step / self.steps)
        return losses.detach().cpu()

    @property
    def repeats_exactly(self) -> bool:
        """Whether the device gives the same bits each time."""
        return self.device.type == "cpu" or (self.device.type == "cuda" and self.config.compute.deterministic)


@dataclass(frozen=True)
class _Stored:
    """What a checkpoint or a model folder holds. Of each sparse table, it has only the `rows` that were trained."""

    weights: Tensors
    rows: Tensors
    changes: Tensors

    @classmethod
    def of(cls, learner: ModuleLearner, rows: Tensors) -> "_Stored":
        """Copy a module's trained weights to disk, with the state that it has changed beside them.

        `rows` has the numbers of the rows to copy of each sparse embedding table. Other tensors are copied whole.
        """
        weights = TensorsOnDisk(as_patch(_weights_of(learner), rows))
        return cls(weights, rows, {name: each.clone() for name, each in learner.changed_state().items()})

    def load_into(self, learner: ModuleLearner) -> ModuleLearner:
        """Give a module these weights and this changed state, and return it in eval mode."""
        learner.eval().load_changed_state(self.changes)
        load_named(learner.module, patched(_weights_of(learner), self.weights))
        return learner


@dataclass(frozen=True)
class _ScoredItems:
    """Hashes of the parts of some items, and the losses and predictions on them."""

    items: Mapping[str, int]
    losses: Tensor
    answers: Answers


@dataclass(frozen=True)
class _Straight:
    """What the steps gave when they ran straight through. `batch` and `losses` are of the last."""

    first_tensors: Mapping[str, list[Any]]
    checkpoint: _Stored
    optimizer: Tensors
    batch: Mapping[str, int]
    losses: Tensor
    model: _Stored
    scored: _ScoredItems


def check_behaviour(trial: ModuleTrial, owner: ModuleLearner, items: Items, *, is_importable: bool) -> None:
    """Refuse a module whose resumed steps, or whose saved model, differ from those that ran straight through.

    The comparison runs in a fresh process with the user's sets iterating in sorted order, and again in reverse order if
    the code iterated over any. A module that is not importable is compared in this process. `owner` is the copy of the
    module that made the dataset of the `items`, and its weights are overwritten.
    """
    straight = _straight_through(trial, owner, items)
    if not is_importable:
        _compare(trial, straight)
        return
    if trial.device.type == "cuda":
        # The other process needs the memory.
        torch.cuda.empty_cache()
    order_matters = in_fresh_process(partial(_compare_as_a_job, trial, straight, is_falling=False))
    if order_matters:
        in_fresh_process(partial(_compare_as_a_job, trial, straight, is_falling=True))


def _straight_through(trial: ModuleTrial, owner: ModuleLearner, items: Items) -> _Straight:
    """Take the steps in one go, and record what a resumed run and a loaded model must repeat.

    A checkpoint is taken before the last step, and the model after it. `owner` is the copy of the module that made the
    dataset, which may read its attributes, so both are loaded into it. Of a sparse embedding table, only the rows that
    training changed are kept.
    """
    learner = trial.build()
    first_tensors = _checksums(learner)
    trial.placed(learner).eval().load_changed_state({})
    updater = Updater(learner.train(), trial.config.training, {}, (0, trial.steps))
    collator = learner.collator(train=True)
    for step in range(_RESUMED_STEP):
        trial.take_step(learner, updater, trial.batch(items, collator, step), step)
    checkpoint = _Stored.of(learner, _differing_rows(learner, owner))
    optimizer = TensorsOnDisk(updater.state())

    # In plain PyTorch the dataset belongs to the very module that trains.
    checkpoint.load_into(owner)
    batch = trial.batch(items, learner.collator(train=True), _RESUMED_STEP)
    hashes = _hashes(batch)
    losses = trial.take_step(learner, updater, batch, _RESUMED_STEP)
    last_rows = _differing_rows(learner, owner)
    rows = {name: torch.cat([checkpoint.rows[name], last_rows[name]]).unique() for name in checkpoint.rows}
    model = _Stored.of(learner, rows)
    scored = _score(trial, learner, model.load_into(owner))
    return _Straight(first_tensors, checkpoint, optimizer, hashes, losses, model, scored)


def _weights_of(learner: ModuleLearner) -> dict[str, Tensor]:
    """Name the trained tensors, on the CPU. Those that are there already are not copied."""
    return {name: each.cpu() for name, each in learner.trained_tensors().items()}


def _differing_rows(learner: ModuleLearner, other: ModuleLearner) -> dict[str, Tensor]:
    """Find, for each trained sparse table, the rows in which two modules differ."""
    tables = sparse_tables(learner.module)
    theirs = dict(other.module.named_parameters())
    return {
        name: changed_rows(theirs[name].detach(), each.detach().cpu())
        for name, each in learner.module.named_parameters()
        if each in tables and is_trained(each) and each.dtype == torch.float32 and each.shape == theirs[name].shape
    }


def _compare_as_a_job(trial: ModuleTrial, straight: _Straight, *, is_falling: bool) -> bool:
    """Check that the module repeats the `straight`, uninterrupted run, with PyTorch set up as on a worker.

    Raise if it does not. The sets in the user's code iterate in rising or falling order here. Return whether the code
    went through such a set, so that the other order is worth trying too.
    """
    order = SetOrder(is_falling=is_falling)
    order.impose()
    with computing(trial.config.compute.model_copy(update={"device": trial.device.type})):
        _compare(trial, straight)
    return order.is_used


def _compare(trial: ModuleTrial, straight: _Straight) -> None:
    """Build, load, resume and prepare the module anew, and raise if it differs from the unbroken run, `straight`."""
    learner = trial.build()
    suspects = [name_of(place) for place in trial.built.differences(learner.module)]
    fault = _first_difference(straight.first_tensors, _checksums(learner), "it starts with another {}")
    # This comes first, since a dataset may learn from the first files that it is given.
    loading_fault = fault or _loading_fault(trial, straight, learner)
    del learner
    fault = fault or _resuming_fault(trial, straight) or loading_fault or _preparing_fault(trial)
    if fault:
        cause = f" Built again, it has another {listed(suspects, 3)}." if suspects else ""
        raise InputError(f"The module does not repeat in another process: {fault}.{cause} {_FIXES}")


def _loading_fault(trial: ModuleTrial, straight: _Straight, learner: ModuleLearner) -> str | None:
    """Say how the saved and loaded model differs from the one in memory, if it does."""
    trial.placed(straight.model.load_into(learner))
    scored = _score(trial, learner, learner)
    name = trial.scored_files[0].name
    fault = _first_difference(
        straight.scored.items, scored.items, f"once saved and loaded, it reads {name} with another {{}}"
    )
    if fault:
        return fault
    if not _are_close(straight.scored.losses, scored.losses, trial):
        return f"once saved and loaded, it has another loss on {name}"
    if trial.repeats_exactly:
        columns = differing_columns(straight.scored.answers, scored.answers)
        if columns:
            return f"once saved and loaded, it predicts another {listed(columns, 3)} for {name}"
    return None


def _resuming_fault(trial: ModuleTrial, straight: _Straight) -> str | None:
    """Take the last step from the checkpoint, and say how it differs from the uninterrupted one, if it does.

    `straight` is the record of the uninterrupted run. The batch and the loss must match it, and so must the new weights
    if the device is deterministic. The dataset is made by a second copy of the module, `owner`, which gets the
    checkpoint's buffers and attributes but not its weights.
    """
    learner = straight.checkpoint.load_into(trial.placed(trial.build())).train()
    updater = Updater(learner, trial.config.training, straight.optimizer, (_RESUMED_STEP, trial.steps))
    owner = trial.build()
    items = Items(owner.dataset(trial.files, train=True), trial.files)
    load_named(owner.module, saved_buffers(learner.module))
    ModuleState(owner.module).load(learner.state.attributes(learner.state.changed_attributes()))

    load = partial(trial.batch, items, learner.collator(train=True), _RESUMED_STEP)
    batch = load()
    if fault := _first_difference(straight.batch, _hashes(batch), "a resumed run loads a batch with another {}"):
        return fault
    if not _are_close(straight.losses, trial.take_step(learner, updater, batch, _RESUMED_STEP), trial):
        return "a resumed run has another loss on the same batch"
    if trial.repeats_exactly:
        for name, tensor in as_patch(_weights_of(learner), straight.model.rows).items():
            if not _are_close(straight.model.weights[name], tensor, trial):
                return f"a resumed run updates {name.partition('/')[0]} otherwise"
    # A batch may be loaded before or after the steps that come before it.
    return _first_difference(
        straight.batch, _hashes(load()), "after a step, the same items give a batch with another {}"
    )


def _preparing_fault(trial: ModuleTrial) -> str | None:
    """Call the module's `prepare` again, and say how its result differs, if it does."""
    first = trial.built.prepared or {}
    again = trial.prepare().prepared or {}
    return _first_difference(_prepared_hashes(first), _prepared_hashes(again), "its prepare returns another {}")


def _score(trial: ModuleTrial, learner: ModuleLearner, owner: ModuleLearner) -> _ScoredItems:
    """Load a few items with the dataset of `owner`, and score and predict them with `learner`.

    Hashes of the first item's parts, and of all the items, show later whether another run read the same.
    """
    loaded = few_items(owner, trial.scored_files, min(len(trial.batches[0]), ANSWERED_ITEMS))
    hashes = _hashes(loaded[0]) | {"item": key_of(loaded)}
    answers = answers_to(learner, loaded) if learner.method("predict") else {}
    (scored,) = Items(loaded).scored(learner, len(loaded))
    return _ScoredItems(hashes, scored.values["loss"].float().cpu(), answers)


def _checksums(learner: ModuleLearner) -> dict[str, list[Any]]:
    """Compute a checksum of each parameter and saved buffer, by name."""
    return {name: checksum(each) for name, each in named_tensors(learner.module).items()}


def _hashes(tree: Any) -> dict[str, int]:
    """Hash each part of an item or batch, under the words by which a message names it."""
    return {f"part {name!r}" if name else "value": key_of(part) for name, part in parts_of(tree)}


def _prepared_hashes(prepared: Mapping[str, Any]) -> dict[str, int]:
    """Hash each value that `prepare` returned. Sets are sorted first, since their order does not count."""
    hashes = {}
    for key, value in prepared.items():
        leaves = {name: sorted(leaf, key=repr) if isinstance(leaf, set) else leaf for name, leaf in leaves_of(value)}
        hashes[repr(key)] = key_of(sorted(leaves.items()))
    return hashes


def _first_difference(first: Mapping[str, Any], second: Mapping[str, Any], sentence: str) -> str | None:
    """Return the sentence, with {} replaced by the first key whose values differ, or None if none does."""
    for name in {**first, **second}:
        if first.get(name) != second.get(name):
            return sentence.replace("{}", name)
    return None


def _are_close(first: Tensor, second: Tensor, trial: ModuleTrial) -> bool:
    """Whether two tensors are equal, within the rounding or noise of the trial's device."""
    if first.shape != second.shape:
        return False
    # This takes no memory, while allclose takes several times a large table's.
    if torch.equal(first, second):
        return True
    tolerance = _ROUNDING if trial.repeats_exactly else _NOISE
    return torch.allclose(first.float(), second.float(), tolerance, tolerance**2, equal_nan=True)
