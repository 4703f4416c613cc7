"""The champion of a task of type torch, on a worker: whether today's code still runs it as it was trained."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from shardfit.core.errors import InputError
from shardfit.data.rows.marks import RowMark, has
from shardfit.kinds.module.data import ItemData, Selection
from shardfit.kinds.module.evaluations import other_metrics
from shardfit.kinds.module.rows import ItemRows
from shardfit.kinds.module.scoring import OtherModel, Scorer
from shardfit.kinds.protocol import Night
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.scores import Scores
from shardfit.learning.modules.source import ModuleClass
from shardfit.learning.modules.traits import folders_of
from shardfit.promotion.limits import FEWEST_COMPARED_ROWS, FEWEST_ROWS, MOST_COMPARED_ROWS, SAME_LOSS
from shardfit.serving.addresses import trusted_address
from shardfit.serving.module_model import ModuleAddress, origin_of
from shardfit.storage.fs.blocks import pack_tensors
from shardfit.storage.fs.store import Store
from shardfit.storage.models.dev_values import ScoredWeights, read_dev_values
from shardfit.storage.models.frozen import restore_frozen
from shardfit.storage.models.own_module import inherit_weights, load_own_module, read_built


class ModuleChampion:
    """The champion, opened on a worker beside tonight's module.

    `model` is the champion under its own options. It is None unless it runs as it did, and `obstacle` then says why.
    """

    def __init__(self, night: Night, score: Scorer) -> None:
        """Find what was edited since the champion was trained, and open it if it still runs as it did then."""
        champion = night.champion
        assert champion is not None
        ((task, rows),) = night.rows.items()
        old = champion.tasks[task]
        address = trusted_address(champion.folder, score.config)
        assert isinstance(address, ModuleAddress)
        self._address = address
        self._score = score
        self._data = score.data
        self._stored = champion.stored
        self.rows = ItemRows.of(rows)
        self.origin = origin_of(self._stored)
        # Its own prepared data, if that is still there.
        self.data = ItemData(old.prepared.folder, old.prepared.fingerprint) if old.prepared else None
        self.dev = champion.version.result.metrics[old.task]["dev"]
        self.means = Scores(0, {name: (mean, 1) for name, mean in self.dev.items()})
        known = {each.name: each.sha256 for each in self._data.depends()}
        files = [name for name, sha256 in self.origin.depends.items() if known.get(name, sha256) != sha256]
        self.code_edits = [*self._address.edits(self._stored), *files]
        self.has_other_options = self.origin.options != ModuleClass.of(score.config).options
        self._has_only_other_files = not self.has_other_options and all(each in known for each in self.code_edits)
        self.is_edited = bool(self.code_edits) or self.has_other_options
        edited = self.code_edits[0] if self.code_edits else "the options"
        self.edit = f"{edited} changed"
        self.obstacle = f"Since the champion was trained, {self.edit}"
        try:
            self.model = self._as_trained()
        except InputError as error:
            self.model = None
            if not self.is_edited:
                self.obstacle = f"The champion does not fit ({str(error).rstrip('.')})"

    @cached_property
    def with_tonights_loss(self) -> OtherModel | None:
        """The champion as a model that predicts as it did, and whose loss measures what the challenger's does.

        That is `model`, unless an edit has changed its dev loss. Its weights under tonight's code then stand in, if
        they repeat its other dev metrics, which shows that the edit changed only the loss. Otherwise it is None.
        """
        if not self.is_edited or (self.model and not self.has_other_options):
            return self.model
        edited = self.under_tonights_code
        if edited is None:
            return None
        with suppress(InputError):
            repeats = self._repeated_dev_metrics(edited.learner)
            if repeats.pop("loss", False):
                return self.model
            if repeats and all(repeats.values()):
                return edited
        return None

    @property
    def runs_as_trained(self) -> bool:
        """Whether the champion runs, and no edit has changed what its loss measures."""
        return self.model is not None and self.with_tonights_loss is self.model

    @property
    def is_loss_in_doubt(self) -> bool:
        """Whether an edit has left no way to tell that the champion's loss compares with the challenger's."""
        return self.is_edited and not self.with_tonights_loss and not self._has_the_same_loss

    @property
    def other_metrics(self) -> list[str]:
        """The metrics beside the loss that both modules have, and of which it is known which way is better."""
        return other_metrics(self.dev.keys() & self._data.record.metrics, self._score.config)

    @property
    def is_comparable(self) -> bool:
        """Whether the champion's scores include one that means what the challenger's does.

        Files under `depends` may change every night, so they count against the loss only if it is seen to differ.
        """
        if not self.is_loss_in_doubt or self.other_metrics:
            return True
        return self._has_only_other_files and self._has_the_same_loss is None

    @property
    def rival(self) -> OtherModel | None:
        """The champion as the gate runs it: with tonight's loss if possible, or else as it was trained."""
        return self.with_tonights_loss or self.model

    def unseen_dev_items(self) -> Selection:
        """Select tonight's dev items that neither the champion nor the challenger trains on, which are marked FAIR.

        Select none if tonight's rows have no recorded `changes` from the champion's, as when those are lost.
        """
        return self.rows.having(RowMark.FAIR) if self.rows.index.changes else Selection(())

    def new_items(self) -> Selection:
        """Select the data that has arrived since the champion was trained, for the data checks to score it on.

        Where a row is an item, new copies of old items are included, since without them a log of clicks would be left
        with mostly its odd items. Where a row is a file and its folder is its label, the files of a new folder are left
        out, since the champion cannot know that class.
        """
        if not self.rows.index.changes:
            return Selection(())
        found = self.rows.having(RowMark.NEW)
        if found and self.rows.are_items:
            return self.rows.having(RowMark.NEW | RowMark.REPEATED)
        if self.rows.are_items or not (self.data and self._data.record.traits.is_labelled_by_folder):
            return found
        folders = folders_of(each.path for each in self.data.record.files["train"])
        return Selection([each for each in found.files if each.path.parent.name in folders])

    def old_dev_items(self, *, still_held_out: bool) -> Selection:
        """Select those of the champion's dev items that tonight's data has unchanged, in the champion's order.

        If `still_held_out`, they must be among tonight's dev items too.
        """
        marks = self.rows.marks
        is_left = has(marks, RowMark.WAS_DEV) & ~has(marks, RowMark.CHANGED)
        if still_held_out:
            is_left &= has(marks, RowMark.DEV)
        if self.rows.are_items or not self.data:
            return self.rows.selection(is_left)
        left = {each.sha256: each for each in self.rows.selection(is_left).files}
        named = {(each.name, each.sha256): each for each in self.rows.files}
        before = (each for each in self.data.record.files["dev"] if each.sha256 in left)
        return Selection([named.get((each.name, each.sha256), left[each.sha256]) for each in before])

    def has_other_shapes(self) -> bool:
        """Whether the champion runs, with parameters of other shapes than tonight's module has."""
        if not self.model:
            return False
        own = [each.shape for each in self.model.learner.parameters()]
        return own != [each.shape for each in self._score.untrained.parameters()]

    def lead(self, base: Scores) -> float:
        """Measure what the champion learnt: the loss of untrained weights on its dev items, less its own dev loss.

        `base` has the untrained weights' scores on other items, and is used if none of those dev items is left.
        """
        if earlier := self.old_dev_items(still_held_out=False):
            base = self._score(self._score.untrained, earlier, most=MOST_COMPARED_ROWS)
        return base.loss - self.dev["loss"]

    @cached_property
    def under_tonights_code(self) -> OtherModel | None:
        """The champion's weights and what it prepared, in a module with tonight's options. None if they do not fit."""
        with suppress(InputError):
            return OtherModel(self._build_with_tonights_code, self._score, self.origin.traits, is_alike=False)
        return None

    def _build_with_tonights_code(self) -> ModuleLearner:
        """Build tonight's module from what the champion prepared, and load the champion's weights into it."""
        return load_own_module(self._address.folder, self._stored, self.untrained_twin())

    def untrained_twin(self) -> ModuleLearner:
        """Build tonight's module from what the champion prepared, so that it makes the items as the champion did."""
        return self._score.maker.build(read_built(self._address.folder, self._stored))

    def all_stored_dev_scores(self) -> Scores:
        """Read the champion's values on its own dev items, as they were at its promotion. They may be empty."""
        _, batches = read_dev_values(self._address.folder, ScoredWeights.TRAINED)
        return replace(self.means, batches=batches).part(range(len(batches)))

    def is_prepared_as_tonight(self) -> bool:
        """Whether tonight's `prepare` returned what the champion's did, or the module has none."""
        own = read_built(self._address.folder, self._stored).only_prepared()
        return pack_tensors(own.tensors) == pack_tensors(self._data.built().only_prepared().tensors)

    def in_tonights_module(self, *, has_new_rows: bool) -> OtherModel:
        """Load the champion's weights into tonight's module as a warm start does, to see whether they still fit.

        It keeps its own scaling and attributes, so that only the numbering of words, ids and labels differs. Unless
        `has_new_rows`, tensors that have grown, such as an embedding, are cut back to their old shapes.
        """

        def load() -> ModuleLearner:
            """Build the module with tonight's numbering and the champion's scaling, weights and attributes."""
            assert self.model is not None
            own = read_built(self._address.folder, self._stored)
            learner = self._score.maker.build(self._data.built().with_scaling_of(own))
            config = self._score.config
            restore_frozen(learner.module, self._data.record.frozen, Store(config.store) / config.name)
            inherit_weights(learner, self._address.folder, self.origin.options)
            learner.load_changed_state(self.model.learner.stored_attributes)
            learner.moves_attributes = self.origin.traits.moves_attributes
            if not has_new_rows:
                own.restore_shapes(learner.module)
            return learner

        return OtherModel(load, self._score, self.origin.traits, is_alike=has_new_rows)

    def stored_dev_scores(
        self, learner: ModuleLearner, weights: ScoredWeights = ScoredWeights.TRAINED, *, still_held_out: bool
    ) -> tuple[Selection, Scores] | None:
        """Select the champion's dev items that are still there, and return them with its stored scores on those.

        `learner` makes the items of the files. If `still_held_out`, they must be among tonight's dev items too. A score
        may depend on its whole batch, so only whole batches count. Return None if too few are left.
        """
        earlier = self.old_dev_items(still_held_out=still_held_out)
        if not self._data.can_score(earlier):
            return None
        keys, batches = read_dev_values(self._address.folder, weights)
        stored = replace(self.means, batches=batches)
        if self._is_all_of_its_dev(earlier):
            # Format 2 scored them in the order of their files.
            return replace(earlier, is_ordered=not self.origin.built), stored
        items = earlier.items(learner, self._score.copies)
        size = self.origin.batch_size
        present, places = np.unique(items.keys(), return_index=True)
        batch_numbers = np.arange(len(keys)) // size
        broken_batches = batch_numbers[~np.isin(keys, present)]
        is_kept = ~np.isin(batch_numbers, broken_batches)
        if is_kept.sum() < FEWEST_COMPARED_ROWS:
            return None
        positions = items.at(places[present.searchsorted(keys[is_kept])]).positions
        return replace(earlier, positions=positions, is_ordered=True), stored.part(np.unique(batch_numbers[is_kept]))

    def _is_all_of_its_dev(self, earlier: Selection) -> bool:
        """Whether the selection has every one of the champion's dev items."""
        if self.data is None:
            return False
        if not self.rows.are_items:
            return len(earlier.files) == len(self.data.record.files["dev"])
        if earlier.positions is not None:
            return len(earlier.positions) == self.data.rows("dev")
        return [each.sha256 for each in earlier.files] == [each.sha256 for each in self.data.record.files["dev"]]

    def _as_trained(self) -> OtherModel | None:
        """Open the champion with its own options, or return None if an edit has changed its items or its dev loss."""
        is_alike = not self.is_edited and self.origin.built in (None, self._data.record.built)
        model = OtherModel(self._open, self._score, self.origin.traits, is_alike=is_alike)
        self.origin.traits.require_folders((each.path for each in self._data.record.files["train"]), "train")
        if self.is_edited and not self._cuts_the_same_items(model.learner):
            return None
        if self.code_edits and not self._repeated_dev_metrics(model.learner).get("loss"):
            return None
        return model

    def _repeated_dev_metrics(self, learner: ModuleLearner) -> dict[str, bool]:
        """Tell for the loss and each stored dev metric whether the champion, opened as `learner`, repeats it.

        The result is empty if too few of its dev items are left.
        """
        found = self.stored_dev_scores(learner, still_held_out=False)
        if found is None:
            return {}
        items, stored = found
        if not items:
            return {}
        now = self._score(learner, items, batch_size=self.origin.batch_size).metrics()
        before = stored.metrics()
        return {name: math.isclose(now[name], before[name], rel_tol=SAME_LOSS) for name in now.keys() & before.keys()}

    @cached_property
    def _has_the_same_loss(self) -> bool | None:
        """Whether fixed outputs have the same loss on some dev targets under tonight's code as under the champion's.

        That holds after an edit to the layers alone. It is None if those losses were not stored, or their items are
        gone, or tonight's code cannot be run on them.
        """
        with suppress(InputError):
            twin = OtherModel(self.untrained_twin, self._score, self.origin.traits, is_alike=False)
            found = self.stored_dev_scores(twin.learner, ScoredWeights.FIXED, still_held_out=False)
            if found is None:
                return None
            items, stored = found
            if not (items and stored.batches):
                return None
            twin.probe(items.items(twin.learner, self._score.copies), self.origin.batch_size)
            batches = self._score.on_fixed_outputs(twin.learner, items, self.origin.batch_size)
            now = torch.cat([each["loss"] for each in batches])
            before = stored.losses()
            return now.shape == before.shape and torch.allclose(now, before)
        return None

    def _open(self) -> ModuleLearner:
        """Load the champion from its folder, and drop any warnings."""
        return self._address.open(lambda _: None).learner

    def _cuts_the_same_items(self, learner: ModuleLearner) -> bool:
        """Whether the champion's options and tonight's make the same items of the training files.

        Both modules are built from what the champion prepared. Their counts and a few items' hashes are compared.
        """
        if not self.rows.are_items:
            return True
        files = self._data.record.files["train"]
        if self.data:
            known = {each.sha256 for each in self.data.record.files["train"]}
            files = tuple(each for each in files if each.sha256 in known) or files
        twin = self.untrained_twin()
        own = Selection(files).items(learner, self._score.copies)
        tonights = Selection(files).items(twin, self._score.copies)
        if len(own) != len(tonights):
            return False
        return np.array_equal(own.spread(FEWEST_ROWS).keys(), tonights.spread(FEWEST_ROWS).keys())
