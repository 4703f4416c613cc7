"""Some or all items of a user's dataset: batches to train on, scores, and a key for each item."""

import hashlib
import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import InputError, blaming
from shardfit.core.seeds import derive_seed
from shardfit.learning.batching.batches import shuffled_rows
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.batching.planning import Shard, batch_sizes, step_order
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.loader import loaded_ahead
from shardfit.learning.modules.replica import Step
from shardfit.learning.modules.stacked_rows import StackedRows
from shardfit.learning.modules.values import Values, ValueTally
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.runtime.trees import leaves_of, mapped

Positions = NDArray[np.int64]

_ITEMS_IN_A_CHUNK = 1 << 20
_PROBES = 8
PROFILED_ITEMS = 256


class ScoredBatch(NamedTuple):
    values: Values
    tally: ValueTally
    outputs: Values


@dataclass(frozen=True)
class Items:
    """`positions` are in the dataset, and None stands for all. `files` are only for messages.

    Each batch is loaded within `watch`. Training draws by `running_weights`, the running sum of the items' weights.
    """

    dataset: Any
    files: Sequence[Path] = ()
    positions: Positions | None = None
    watch: Callable[[], AbstractContextManager[None]] = nullcontext
    running_weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.dataset if self.positions is None else self.positions)

    def at(self, places: Any) -> "Items":
        return replace(self, positions=np.asarray(self._positions(places), dtype=np.int64))

    def sample(self, most: int) -> "Items":
        return self if len(self) <= most else self.at(np.sort(np.random.default_rng(0).choice(len(self), most, False)))

    def spread(self, most: int) -> "Items":
        """At most that many, at even distances."""
        return self.at(np.linspace(0, len(self) - 1, min(len(self), most)).round())

    def shuffled(self) -> "Items":
        """In the order for scoring. A loss may depend on the whole batch, and a file is often sorted."""
        return self.at(np.random.default_rng(0).permutation(len(self)))

    def weighted_by(self, learner: ModuleLearner) -> "Items":
        """With the module's weights for drawing them, if it has any."""
        if (weights := learner.draw_weights(self.dataset)) is None:
            return self
        if self.positions is not None:
            weights = weights[torch.tensor(self.positions)]
        if not weights.any():
            raise InputError("The module's weights are 0 for every training item. Give some a weight above 0.")
        return replace(self, running_weights=weights.cumsum(0))

    def load(self, places: Sequence[int], seed: int | None) -> list[Any]:
        if seed is not None:
            seed_generators(seed)
        return [self._item(position) for position in self._positions(places)]

    def batch(self, learner: ModuleLearner, places: Sequence[int], seed: int) -> Any:
        if isinstance(self.dataset, StackedRows):
            return self.dataset.stacked(self._positions(places))
        with self.watch():
            return learner.collate(self.load(places, seed))

    def profiled(self) -> Iterator[Any]:
        """A sample, one item at a time."""
        sample = self.sample(PROFILED_ITEMS)
        return (sample.load([place], place)[0] for place in range(len(sample)))

    def keys(self, seed: int = 0) -> Positions:
        """Equal items have equal keys, wherever they are."""
        probes = range(min(len(self), _PROBES))
        draws = any(key_of(self.load([each], 1)) != key_of(self.load([each], 2)) for each in probes)
        seed_generators(seed)

        def key_at(place: int) -> int:
            stop_if_cancelled()
            return key_of(self.load([place], seed if draws else None))

        return np.fromiter(map(key_at, range(len(self))), np.int64, len(self))

    def steps(
        self, learner: ModuleLearner, shard: Shard, steps: Mapping[str, int] | None, sub_models: int, loaders: int
    ) -> Iterator[Step]:
        """Empty steps make up any further `steps`, as for a replica that steps with longer ones."""
        (pieces,), chunks = shard.pieces.values(), chunk_sizes(len(self))
        # A chunk takes every so-manyth item, since a dataset is often sorted by class.
        shuffled = (
            shuffled_rows(chunks[each.chunk], each.order_seed)[each.start : each.stop] * len(chunks) + each.chunk
            for each in pieces
        )
        order = torch.cat([torch.zeros(0, dtype=torch.int64), *shuffled])
        if self.running_weights is not None:
            order = _drawn(self.running_weights, len(order), derive_seed(shard.seed, "draws"))
        sizes, progress = batch_sizes(len(order), shard.batch_size), step_order(steps or shard.steps)
        places, collator = order.split(sizes + [0] * (len(progress) - len(sizes))), learner.collator(train=True)

        def load(step: int) -> Step:
            parts = (each.tolist() for each in places[step].tensor_split(sub_models) if len(each))
            seeds = (derive_seed(shard.seed, "items", step, part) for part in range(sub_models))
            batches = [(self.batch(collator, part, seed), len(part)) for part, seed in zip(parts, seeds, strict=False)]
            return progress[step][0], len(places[step]), batches

        return loaded_ahead(load, len(progress), loaders)

    def scored(
        self, learner: ModuleLearner, batch_size: int, loaders: int = 0, batches: range | None = None
    ) -> Iterator[ScoredBatch]:
        """Batch by batch, so that no activation outlives its batch. Any draws are the same for every model."""
        numbers = range(-(-len(self) // batch_size)) if batches is None else batches
        collator = learner.collator(train=False)

        def load(turn: int) -> tuple[Any, int]:
            places = range(len(self))[numbers[turn] * batch_size :][:batch_size]
            return self.batch(collator, places, derive_seed("items", numbers[turn])), len(places)

        learner.eval()
        for number, (batch, items) in zip(numbers, loaded_ahead(load, len(numbers), loaders), strict=True):
            stop_if_cancelled()
            seed_generators(derive_seed("scoring", number), learner.device)
            with torch.no_grad():
                # The step may take the batch apart, as with batch.pop("labels").
                outputs = learner.outputs(mapped(batch, lambda leaf: leaf)) if learner.method("metrics") else {}
                found = ScoredBatch(*learner.step_and_tally(batch, items), outputs)
            yield found

    def score(self, learner: ModuleLearner, batch_size: int, loaders: int = 0) -> ValueTally:
        tally = ValueTally(0, {}, 0.0)
        outputs = []
        for batch in self.scored(learner, batch_size, loaders):
            tally += batch.tally
            outputs.append(batch.outputs)
        return tally.with_metrics(learner.metrics(outputs))

    def _positions(self, places: Any) -> list[int]:
        positions = np.asarray(places, dtype=np.int64)
        return list((positions if self.positions is None else self.positions[positions]).tolist())

    def _item(self, position: int) -> Any:
        try:
            return self.dataset[position]
        except Exception:  # The user's code may raise anything.
            file = self.files[position % len(self.files)] if len(self.files) in (1, len(self.dataset)) else None
            with blaming(f"Item {position:,}{f' ({file})' * bool(file)} cannot be loaded", "Fix or remove it"):
                raise


def _drawn(running_weights: Tensor, count: int, seed: int) -> Tensor:
    """Draw that many places, with replacement."""
    shares = torch.rand(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return torch.searchsorted(running_weights, shares * running_weights[-1], right=True)


def chunk_sizes(items: int) -> list[int]:
    """Training shuffles within a chunk, so that its memory does not follow the number of items."""
    return [len(each) for each in even_ranges(items, max(-(-items // _ITEMS_IN_A_CHUNK), 1))]


def key_of(item: Any) -> int:
    key = hashlib.blake2b(digest_size=8)
    for _, leaf in leaves_of(item):
        values = array_of(leaf)
        with blaming(f"An item holds a {type(leaf).__name__} that cannot be compared", "Use tensors, arrays or text"):
            key.update(_pickled(leaf) if values is None else values.tobytes())
    return int.from_bytes(key.digest(), "big", signed=True)


def _pickled(thing: Any) -> bytes:
    _ByValue(content := io.BytesIO(), 5).dump(thing)
    return content.getvalue()


class _ByValue(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """PyTorch's own pickle of a tensor holds its address."""
        return (list, ([key_of(thing)],)) if isinstance(thing, Tensor) else NotImplemented


def parts_of(item: Any, name: str = "") -> list[tuple[str, Any]]:
    """Like `leaves_of`, but a list of numbers, such as token ids, is one array."""
    if isinstance(item, list) and item and all(isinstance(each, int | float | np.number) for each in item):
        return [(name, np.array(item))]
    if isinstance(item, Mapping | list | tuple):
        members = item.items() if isinstance(item, Mapping) else enumerate(item)
        return [part for key, each in members for part in parts_of(each, f"{name}.{key}".lstrip("."))]
    return leaves_of(item, name)


def array_of(leaf: Any) -> NDArray[Any] | None:
    """Of a tensor, an array, an image or a number."""
    if isinstance(leaf, Tensor):
        return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).to_dense().numpy(force=True)
    values = np.asarray(leaf) if isinstance(leaf, int | float) or hasattr(leaf, "__array_interface__") else None
    return values if values is not None and values.dtype.kind in "biuf" else None
