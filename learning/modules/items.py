"""Some or all items of a user's dataset: batches to train on, scores, and a key for each item."""

import hashlib
import io
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import InputError, blaming
from shardfit.core.seeds import derive_seed
from shardfit.learning.batching.item_order import chunk_sizes, drawn, order_by_chunks, order_by_files, selected_by_file
from shardfit.learning.batching.planning import Shard, batch_sizes, step_order
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.loader import WindowLoader, loaded_ahead
from shardfit.learning.modules.replica import Step
from shardfit.learning.modules.stacked_rows import StackedRows, keys_of_rows, stacked_rows_of, tensors_of
from shardfit.learning.modules.streamed import FileByFile
from shardfit.learning.modules.values import Values, ValueTally
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.runtime.trees import leaves_of, mapped

Positions = NDArray[np.int64]
Places = Sequence[int] | Positions
Loaded = TypeVar("Loaded")

# This many items are loaded twice, to see whether loading draws random numbers.
_PROBES = 8
_NUMERIC_KINDS = "biuf"
PROFILED_ITEMS = 256


class ScoredBatch(NamedTuple):
    """One batch's values for each target, their tally, and the outputs that the module's `metrics` needs."""

    values: Values
    tally: ValueTally
    outputs: Values


@dataclass(frozen=True)
class Items:
    """A selection of a dataset's items. `positions` are in the dataset, and None stands for all.

    A place is an index into this selection. `files` are only for messages. Each batch is loaded within `watch`.
    Training draws by `running_weights`, the running sum of the items' weights.
    """

    dataset: Any
    files: Sequence[Path] = ()
    positions: Positions | None = None
    watch: Callable[[], AbstractContextManager[None]] = nullcontext
    running_weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.dataset if self.positions is None else self.positions)

    @property
    def items_by_file(self) -> tuple[int, ...]:
        """The number of items in each file of a streamed dataset. It is empty for any other."""
        return tuple(self.dataset.counts) if isinstance(self.dataset, FileByFile) else ()

    def at(self, places: Any) -> "Items":
        """Select the items at these places, which are indices into this selection and not into the dataset."""
        return replace(self, positions=self._positions(places))

    def sample(self, most: int) -> "Items":
        """Select at most that many at random, the same ones each time."""
        if len(self) <= most:
            return self
        places = np.random.default_rng(0).choice(len(self), most, replace=False)
        return self.at(np.sort(places))

    def spread(self, most: int) -> "Items":
        """Select at most that many, at even distances."""
        return self.at(np.linspace(0, len(self) - 1, min(len(self), most)).round())

    def shuffled(self) -> "Items":
        """Shuffle the items for scoring, the same way each time. A loss may depend on the whole batch.

        Streamed items are mixed only within a few files at a time, so that each file is opened once.
        """
        draws = np.random.default_rng(0)
        order = draws.permutation(len(self))
        if isinstance(self.dataset, FileByFile):
            windows = draws.permutation(len(self.dataset.counts)) // self.dataset.window
            order = order[np.argsort(windows[self.dataset.files_of(self._positions(order))], kind="stable")]
        return self.at(order)

    def weighted_by(self, learner: ModuleLearner) -> "Items":
        """Add the module's weights for drawing the items, if it has any."""
        if self.items_by_file and learner.method("weights"):
            raise InputError(
                "The module's weights draws from all items at once, but the task sets stream_files. Remove either, and "
                "weigh the loss instead."
            )
        if (weights := learner.draw_weights(self.dataset)) is None:
            return self
        if self.positions is not None:
            weights = weights[torch.tensor(self.positions)]
        if not weights.any():
            raise InputError("The module's weights are 0 for every training item. Give some a weight above 0.")
        return replace(self, running_weights=weights.cumsum(0))

    def load(self, places: Places, seed: int | None) -> list[Any]:
        """Load the items at these places. With a `seed`, their random draws repeat."""
        if seed is not None:
            seed_generators(seed)
        return [self._item(position) for position in self._positions(places).tolist()]

    def batch(self, learner: ModuleLearner, places: Places, seed: int) -> Any:
        """Load and collate the items at these places.

        Stored rows and plain tensor datasets are indexed all at once. Other items are loaded one by one under the
        `seed`, within the caller's context manager `watch`.
        """
        if isinstance(self.dataset, StackedRows):
            return self.dataset.stacked(self._positions(places))
        if self._stacks_at_once(learner):
            return stacked_rows_of(self.dataset, torch.from_numpy(self._positions(places)))
        with self.watch():
            return learner.collate(self.load(places, seed))

    def profiled(self) -> Iterator[Any]:
        """Yield a fixed sample of the items one at a time, for measuring the size of their values."""
        sample = self.sample(PROFILED_ITEMS)
        return (sample.load([place], place)[0] for place in range(len(sample)))

    def keys(self, seed: int = 0) -> Positions:
        """Hash each item. Equal items have equal keys, wherever they are."""
        if tensors := tensors_of(self.dataset):
            return keys_of_rows(tensors, self._positions(np.arange(len(self))))
        probes = range(min(len(self), _PROBES))
        is_random = any(key_of(self.load([each], 1)) != key_of(self.load([each], 2)) for each in probes)
        seed_generators(seed)

        def key_at(place: int) -> int:
            """Hash one item. If loading draws random numbers, it is seeded first, so that the hash repeats."""
            stop_if_cancelled()
            return key_of(self.load([place], seed if is_random else None))

        return np.fromiter(map(key_at, range(len(self))), np.int64, len(self))

    def steps(
        self,
        learner: ModuleLearner,
        shard: Shard,
        steps: Mapping[str, int] | None,
        sub_models: int,
        loaders: int,
        following: Shard | None = None,
    ) -> Iterator[Step]:
        """Load the training steps of a shard: each one's progress, its number of items, and a batch per sub-model.

        Empty ones make up any further `steps`, to keep pace with longer shards. A stream ends by fetching the first
        files of the `following` shard.
        """
        (pieces,) = shard.pieces.values()
        order = self._order_in(shard)
        progress = step_order(steps or shard.steps)
        sizes = batch_sizes(len(order), shard.batch_size)
        sizes += [0] * (len(progress) - len(sizes))
        places = [each.numpy() for each in order.split(sizes)]
        collator = learner.collator(train=True)

        def load(items: Items, step: int) -> Step:
            """Load one step: its progress through the shard, its number of items, and each batch with its size."""
            parts = [places[step]] if sub_models == 1 else np.array_split(places[step], sub_models)
            batches = [
                (items.batch(collator, part, derive_seed(shard.seed, "items", step, number)), len(part))
                for number, part in enumerate(parts)
                if len(part)
            ]
            share_done, _ = progress[step]
            return share_done, len(places[step]), batches

        # Two shards may share a file, and must then find its items in the same order.
        seeds = {piece.chunk: piece.order_seed for piece in pieces}
        afterwards = []
        if following:
            afterwards = [piece.chunk for each in following.pieces.values() for piece in each]
        return self._loaded(load, places, self._useful_loaders(learner, loaders), seeds, afterwards)

    def scored(
        self, learner: ModuleLearner, batch_size: int, loaders: int = 0, batches: range | None = None
    ) -> Iterator[ScoredBatch]:
        """Yield the module's scores on each batch of the items, or on the `batches` with these numbers.

        No activation outlives its batch, and any random draws are the same for every model.
        """
        numbers = range(math.ceil(len(self) / batch_size)) if batches is None else batches
        places = [range(len(self))[number * batch_size :][:batch_size] for number in numbers]
        collator = learner.collator(train=False)

        def load(items: Items, turn: int) -> tuple[Any, int]:
            """Load the batch whose turn it is, and return it with its number of items."""
            return items.batch(collator, places[turn], derive_seed("items", numbers[turn])), len(places[turn])

        loaded = self._loaded(load, places, self._useful_loaders(learner, loaders), {}, [])
        learner.eval()
        for number, (batch, items) in zip(numbers, loaded, strict=True):
            stop_if_cancelled()
            seed_generators(derive_seed("scoring", number), learner.device)
            with torch.no_grad():
                # The step may take the batch apart, as with batch.pop("labels").
                outputs = learner.outputs(mapped(batch, lambda leaf: leaf)) if learner.method("metrics") else {}
                found = ScoredBatch(*learner.step_and_tally(batch, items), outputs)
            yield found

    def score(self, learner: ModuleLearner, batch_size: int, loaders: int = 0) -> ValueTally:
        """Score all items, with the module's own metrics."""
        tally = ValueTally(0, {})
        outputs = []
        for batch in self.scored(learner, batch_size, loaders):
            tally += batch.tally
            outputs.append(batch.outputs)
        return tally.with_metrics(learner.metrics(outputs))

    def _loaded(
        self,
        load: Callable[["Items", int], Loaded],
        places: Sequence[Places],
        loaders: int,
        seeds: Mapping[int, int],
        afterwards: Sequence[int],
    ) -> Iterator[Loaded]:
        """Yield `load(items, number)` for each batch of `places`, loaded ahead by so many `loaders`.

        For streamed files, `seeds` has the seed of each file, and the files in `afterwards` are fetched at the end.
        """
        if not isinstance(self.dataset, FileByFile):
            yield from loaded_ahead(partial(load, self), range(len(places)), loaders)
            return
        # This process fetches and opens the files, since a store's client does not survive a fork.
        windows = self.dataset.in_windows([self._positions(each) for each in places], seeds, afterwards)
        loader = WindowLoader(loaders)
        while True:
            with self.watch():
                window = next(windows, None)
            if window is None:
                return
            numbers, dataset = window
            yield from loader.batches(partial(load, replace(self, dataset=dataset)), numbers)

    def _order_in(self, shard: Shard) -> Tensor:
        """List the places of a shard's items, in the order of training."""
        (pieces,) = shard.pieces.values()
        if isinstance(self.dataset, FileByFile):
            sizes = selected_by_file(self.dataset.counts, self.positions)
            order = order_by_files(pieces, sizes, self.dataset.window, shard.seed)
        else:
            order = order_by_chunks(pieces, chunk_sizes(len(self)))
        if self.running_weights is None:
            return order
        return drawn(self.running_weights, len(order), derive_seed(shard.seed, "draws"))

    def _useful_loaders(self, learner: ModuleLearner, loaders: int) -> int:
        """Return how many loader processes to use: none if a batch is quicker to take than to send."""
        return 0 if self._stacks_at_once(learner) else loaders

    def _stacks_at_once(self, learner: ModuleLearner) -> bool:
        """Tell whether a batch is just rows of tensors, which is far quicker to take than item by item."""
        return bool(tensors_of(self.dataset)) and not learner.method("collate")

    def _positions(self, places: Any) -> Positions:
        """Turn indices into this selection into positions in the dataset."""
        positions = np.array(places, dtype=np.int64)
        return positions if self.positions is None else np.asarray(self.positions[positions], dtype=np.int64)

    def _item(self, position: int) -> Any:
        """Load the item at this position of the dataset. If that fails, name it and its file in the error."""
        try:
            return self.dataset[position]
        except Exception:  # The user's code may raise anything.
            name = f"Item {position:,}"
            # Its file is known if there is only one, or one for each item.
            if len(self.files) in (1, len(self.dataset)):
                name += f" ({self.files[position % len(self.files)]})"
            with blaming(f"{name} cannot be loaded", "Fix or remove it"):
                raise


def key_of(item: Any) -> int:
    """Hash an item's values into a signed 64-bit number."""
    key = hashlib.blake2b(digest_size=8)
    for _, leaf in leaves_of(item):
        values = array_of(leaf)
        with blaming(f"An item holds a {type(leaf).__name__} that cannot be compared", "Use tensors, arrays or text"):
            key.update(_pickled(leaf) if values is None else values.tobytes())
    return int.from_bytes(key.digest(), "big", signed=True)


def _pickled(thing: Any) -> bytes:
    """Pickle an object so that equal values give equal bytes, for hashing."""
    content = io.BytesIO()
    _ByValue(content, protocol=5).dump(thing)
    return content.getvalue()


class _ByValue(pickle.Pickler):
    """A pickler whose output depends only on the values of tensors."""

    def reducer_override(self, thing: Any) -> Any:
        """Pickle a tensor as the hash of its values. PyTorch's own pickle of a tensor holds its address."""
        return (list, ([key_of(thing)],)) if isinstance(thing, Tensor) else NotImplemented


def parts_of(item: Any, name: str = "") -> list[tuple[str, Any]]:
    """List an item's leaves by name, as `leaves_of` does. A list of numbers, such as token ids, is one array."""
    if isinstance(item, list) and item and all(isinstance(each, int | float | np.number) for each in item):
        return [(name, np.array(item))]
    if isinstance(item, Mapping | list | tuple):
        members = item.items() if isinstance(item, Mapping) else enumerate(item)
        return [part for key, each in members for part in parts_of(each, f"{name}.{key}".lstrip("."))]
    return leaves_of(item, name)


def array_of(leaf: Any) -> NDArray[Any] | None:
    """Convert a tensor, an array, an image or a number to an array. Return None for anything else."""
    if isinstance(leaf, Tensor):
        widened = leaf.float() if leaf.dtype == torch.bfloat16 else leaf
        return widened.to_dense().numpy(force=True)
    if not (isinstance(leaf, int | float) or hasattr(leaf, "__array_interface__")):
        return None
    values = np.asarray(leaf)
    return values if values.dtype.kind in _NUMERIC_KINDS else None
