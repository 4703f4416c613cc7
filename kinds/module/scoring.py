"""Scoring models on tonight's items, of which an earlier model may not know every label, id or word."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.kinds.module.alignment import aligned
from shardfit.kinds.module.copies import LocalCopies
from shardfit.kinds.module.data import ItemData, Selection
from shardfit.kinds.module.labels import with_fewer_targets
from shardfit.kinds.module.makers import ModuleMaker, untrained
from shardfit.learning.modules.constant_output import ConstantModel, losses_on_fixed_outputs
from shardfit.learning.modules.items import Items, Positions, array_of, parts_of
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.scores import Scores
from shardfit.learning.modules.spread import measured
from shardfit.learning.modules.traits import Traits
from shardfit.learning.modules.values import Values

# Up to this width, each column of a batch may hold ids of its own kind, as (user, item) does.
_MOST_ID_COLUMNS = 64
# PyTorch says this if a step squeezes the output for a single item, though the loss is right.
_SQUEEZED_ITEM = re.escape("Using a target size (torch.Size([1])) that is different to the input size (torch.Size([]))")


class Scorer:
    """Scores any model on tonight's files, and never twice on the same items."""

    def __init__(self, config: Config, maker: ModuleMaker, data: ItemData, device: torch.device) -> None:
        self.config = config
        self.maker = maker
        self.data = data
        self.device = device
        self.copies = LocalCopies(config, data.fingerprint)
        self.copies.paths(data.depends())
        self._cached_scores: WeakKeyDictionary[ModuleLearner, dict[object, Scores]] = WeakKeyDictionary()
        self._constant_models: WeakKeyDictionary[ModuleLearner, ConstantModel] = WeakKeyDictionary()

    @cached_property
    def untrained(self) -> ModuleLearner:
        """Tonight's module, with the weights that it had before training."""
        return untrained(self.maker, self.config, self.data, self.copies).on(self.device)

    def __call__(
        self, learner: ModuleLearner, selection: Selection, *, most: int | None = None, batch_size: int | None = None
    ) -> Scores:
        """Score a module on the selected items, or on a sample of `most`. The result is cached."""
        known = self._cached_scores.setdefault(learner, {})
        positions = None if selection.positions is None else selection.positions.tobytes()
        key = tuple(selection.files), positions, selection.is_ordered, most, batch_size or self.data.batch_size
        if key not in known:
            items = selection.items(learner, self.copies)
            if most:
                items = items.sample(most)
            known[key] = self.of_items(learner, items if selection.is_ordered else items.shuffled(), batch_size)
        return known[key]

    def on_fixed_outputs(self, learner: ModuleLearner, selection: Selection, batch_size: int) -> list[Values]:
        """Compute a module's losses on several fixed outputs, for each of the first batches of the selected items."""
        items = selection.items(learner, self.copies)
        return losses_on_fixed_outputs(learner, items if selection.is_ordered else items.shuffled(), batch_size)

    def constant_model(self, trained: ModuleLearner) -> ConstantModel:
        """Estimate how a constant prediction does on the dev items. The result is cached."""
        if trained not in self._constant_models:
            items = self.data.selection("dev").items(trained, self.copies).shuffled()
            self._constant_models[trained] = ConstantModel.of(trained, items, self.data.batch_size)
        return self._constant_models[trained]

    def batch_size_for_pairs(self, trained: ModuleLearner) -> int:
        """Give the batch size at which two models' errors are compared, item by item if possible.

        It is 1 if the step returns only the mean of a batch's squared errors, and takes a single item.
        """
        dev = self.data.selection("dev")
        if self.constant_model(trained).has_squared_loss and not self(trained, dev).is_by_target:
            warnings.filterwarnings("ignore", _SQUEEZED_ITEM)
            with suppress(InputError):
                self(trained, dev, most=1, batch_size=1)
                return 1
        return self.data.batch_size

    def of_items(self, learner: ModuleLearner, items: Items, batch_size: int | None = None) -> Scores:
        """Score a module on items, in their order."""
        return measured(learner, items, batch_size or self.data.batch_size, self.config.compute.loaders)


@dataclass(frozen=True)
class Match:
    """Of `count` items, those that a model can take, as it makes them, and its `scores` on them.

    `taken` selects the same items for tonight's module, and `rest` the others.
    """

    score: Scorer
    count: int
    items: Items
    scores: Scores
    taken: Selection
    rest: Selection
    batch_size: int | None

    @property
    def taken_count(self) -> int:
        """How many of the `count` items the model can take, which excludes those with labels or ids unknown to it.

        It took `items` and failed on `rest`. If those were only a sample, their ratio is scaled up to an estimate.
        """
        if self.rest.positions is None or not self.rest:
            return self.count
        return round(self.count * len(self.items) / (len(self.items) + len(self.rest.positions)))

    def scores_of(self, learner: ModuleLearner) -> Scores:
        """Score one of tonight's modules on all the items: those that the earlier model can take, and the rest."""
        parts = (self.score(learner, each, batch_size=self.batch_size) for each in (self.taken, self.rest) if each)
        return sum(parts, Scores(0, {}))

    def all_scores(self) -> Scores:
        """Return the model's scores, with those of untrained weights on the items that it cannot take."""
        if not self.rest:
            return self.scores
        return self.scores + self.score(self.score.untrained, self.rest, batch_size=self.batch_size)


class OtherModel:
    """A stored model, which `load` opens on the CPU. If it `is_alike`, it must take every item that tonight's does."""

    def __init__(self, load: Callable[[], ModuleLearner], score: Scorer, traits: Traits, *, is_alike: bool) -> None:
        """Load the model onto the scorer's device, and keep `load` to make a CPU copy for trying doubtful items.

        `is_alike` means that it is built as tonight's module is, and so knows the same labels and ids.
        """
        self.is_alike = is_alike
        self._load = load
        self._score = score
        self._runs_on_cpu = traits.runs_on_cpu
        self.learner = load().on(score.device)

    def match(self, selection: Selection, *, most: int | None = None, batch_size: int | None = None) -> Match:
        """Score this stored model on those selected items that it can take, or on those of a sample of `most`.

        It may not know some of tonight's labels, ids or words, unless it `is_alike`: built as tonight's module is. If
        it cuts whole files into other items, it is scored on its own. The result tells which items it took, so that
        tonight's module can be scored on the same.
        """
        score = self._score
        paths = score.copies.paths(selection.files)
        if self.is_alike:
            whole = Items(self.learner.dataset(paths, train=False), paths)
            is_made = np.ones(len(whole), bool)
        else:
            count = len(score.untrained.dataset(paths, train=False))
            whole, is_made = aligned(self.learner, score.untrained, paths, count)
            if selection.positions is None and not is_made.all():
                own = self._on_its_own_items(selection, batch_size)
                if own:
                    return own
        wanted = whole.at(range(len(whole)) if selection.positions is None else selection.positions)
        sample = wanted.sample(most) if most else wanted
        positions = (sample if selection.is_ordered else sample.shuffled()).positions
        assert positions is not None
        items, scores = self._scored(whole.at(positions[is_made[positions]]), batch_size)
        if not self.is_alike:
            unknown = self._with_ignored_labels(items, selection)
            if len(unknown):
                items, scores = self._scored(items.at(np.setdiff1d(np.arange(len(items)), unknown)), batch_size)
        assert items.positions is not None
        taken = Selection(selection.files, items.positions, is_ordered=True)
        rest = replace(taken, positions=positions[~np.isin(positions, items.positions)])
        if len(items) == len(wanted):
            taken = selection
        return Match(score, len(wanted), items, scores, taken, rest, batch_size)

    def probe(self, items: Items, batch_size: int | None = None) -> None:
        """Raise `InputError` if a label or an id is out of its range. On CUDA, that would ruin the process.

        So the batches with the highest and the lowest numbers are first scored on the CPU. A module that needs a GPU
        cannot be tried, so it is refused unless it is built as tonight's is.
        """
        if self._score.device.type == "cpu":
            return
        size = batch_size or self._score.data.batch_size
        if self._runs_on_cpu:
            for number in _extreme_batches(items, self._on_cpu, size):
                list(items.scored(self._on_cpu, size, batches=range(number, number + 1)))
        elif not self.is_alike:
            raise InputError("The module does not run on a CPU, where it would be tried on these items.")

    @cached_property
    def _on_cpu(self) -> ModuleLearner:
        """The model on the CPU, where an id that is out of range raises an error and does not ruin the process."""
        return self.learner if self._score.device.type == "cpu" else self._load()

    def _on_its_own_items(self, selection: Selection, batch_size: int | None) -> Match | None:
        """Score the model on the items that its own dataset makes of whole files, or return None if it fails.

        That is for a model that cuts files otherwise than tonight's does, as with another tokenizer.
        """
        with suppress(InputError):
            items = selection.items(self.learner, self._score.copies).shuffled()
            items, scores = self._scored(items, batch_size)
            return Match(self._score, len(items), items, scores, selection, Selection(()), batch_size)
        return None

    def _with_ignored_labels(self, items: Items, selection: Selection) -> Positions:
        """Find the places of the items with a label that only this model ignores, which would flatter its loss.

        It is compared with tonight's untrained module on the same items, to see where its loss counts fewer targets.
        """
        score = self._score
        tonights = Selection(selection.files, items.positions).items(score.untrained, score.copies)
        return with_fewer_targets(self.learner, items, score.untrained, tonights, score.data.batch_size)

    def _scored(self, items: Items, batch_size: int | None) -> tuple[Items, Scores]:
        """Score the model, and return the items that it can take with its scores on them.

        If it fails or leaves targets out, the items at fault are found batch by batch, and dropped. A model that
        `is_alike`, or built as tonight's is, must take every item, so its failure is raised.
        """
        size = batch_size or self._score.data.batch_size
        batches = [np.arange(len(items))[start : start + size] for start in range(0, len(items), size)]
        try:
            self.probe(items, size)
            scores = self._score.of_items(self.learner, items, size)
        except InputError:
            if self.is_alike:
                raise
            taken = []
            if self._runs_on_cpu:
                taken = [_usable_places(self._on_cpu, items, batch) for batch in batches]
        else:
            if self.is_alike or not len(items) or (scores.is_finite and scores.rows >= len(items)):
                return items, scores
            # It leaves out a label that it does not know, as with ignore_index.
            taken = [_usable_places(self.learner, items, batch) for batch in batches]
        items = items.at([place for places in taken for place in places])
        return items, self._score.of_items(self.learner, items, size)


def _usable_places(learner: ModuleLearner, items: Items, places: Positions) -> list[int]:
    """List the places of a batch that the model can take. Halve the batch until the items at fault stand alone."""
    with suppress(InputError):
        (batch,) = items.at(places).scored(learner, len(places))
        if batch.tally.is_finite and batch.tally.rows >= len(places):
            return list(places)
    if len(places) == 1:
        return []
    return [place for half in np.array_split(places, 2) for place in _usable_places(learner, items, half)]


def _extreme_batches(items: Items, learner: ModuleLearner, size: int) -> list[int]:
    """Find the numbers of the batches that hold the highest and the lowest value of each tensor or column of ids.

    If any batch has an id that is out of a model's range, one of these does.
    """
    # By the part's name, its column and a sign: the highest value times that sign, and the number of its batch.
    highest: dict[tuple[str, int, int], tuple[float, int]] = {}
    for number, start in enumerate(range(0, len(items), size)):
        batch = items.batch(learner, range(start, min(start + size, len(items))), number)
        for name, part in parts_of(batch):
            values = array_of(part)
            if values is None or not values.size:
                continue
            is_narrow = values.ndim == 2 and values.shape[1] <= _MOST_ID_COLUMNS
            # Amounts are no ids, so a wide table of them need not be tried column by column.
            has_ids = values.dtype.kind != "f" or (values == values.round()).all(axis=0).any()
            columns = values.T if is_narrow and has_ids else values.reshape(1, -1)
            for column, each in enumerate(columns):
                for sign, extreme in ((1, each.max()), (-1, each.min())):
                    found = sign * float(extreme), number
                    highest[name, column, sign] = max(highest.get((name, column, sign), found), found)
    return sorted({number for _, number in highest.values()})
