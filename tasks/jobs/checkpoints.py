"""The checkpoints of allreduce. Each replica stores its partition of the optimizer, and the first the weights.

Where sparse tables are most of the weights, a round stores a patch with the rows that changed. A whole checkpoint
follows at the end of each epoch, and once the patches together have as many rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shardfit.core.overlap import meanwhile
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.planning import Round
from shardfit.learning.networks.learner import Learner
from shardfit.learning.sync.partitions import flatten, load_flat, trainable, views_of
from shardfit.learning.sync.sparse_rows import (
    as_patch,
    changed_rows,
    patched,
    sparse_tables,
    with_zero_rows,
    without_zero_rows,
)
from shardfit.learning.training.partitioned import SLOTS, put_slots, slot_name, take_slots
from shardfit.learning.training.updates import Updater
from shardfit.storage.fs.blocks import Block, block_label, write_block
from shardfit.storage.runs.run_log import MOST_PATCHES, Patch, RunCheckpoint
from shardfit.tasks.jobs import resident
from shardfit.tasks.jobs.divergence import require_finite
from shardfit.tasks.jobs.weights import borrowed_block, borrowed_weights

_WEIGHTS = "patched-weights"
_BUFFERS = "buffers"


@dataclass(frozen=True)
class Stored:
    """The blocks of a checkpoint that one worker wrote: optimizer `states` by replica, and on the first the `weights`.

    If they are a patch, `share` is the share of all weights that it covers. For a whole checkpoint it is None.
    """

    states: dict[int, Block]
    share: float | None
    weights: tuple[Block, ...] = ()
    module_state: Block | None = None


def checkpoint_with(before: RunCheckpoint, parts: Sequence[Stored]) -> RunCheckpoint:
    """Put the checkpoint after a round together, from what each worker wrote.

    The first worker's part has the weights. If it has a `share`, the round stored only a patch, with the changed rows
    of embedding tables, which is added to the earlier patches. Otherwise the new blocks replace all of those.
    """
    first = parts[0]
    by_replica = {replica: block for part in parts for replica, block in part.states.items()}
    # If the optimizer is not partitioned, all replicas have the first one's state.
    states = tuple(by_replica.get(replica, by_replica[0]) for replica in range(len(before.replica_states)))
    changes: dict[str, object] = {"module_state": first.module_state}
    if first.share is None:
        changes |= {"weights": first.weights, "replica_states": states, "patches": ()}
    else:
        changes["patches"] = (*before.patches, Patch(weights=first.weights[0], states=states, share=first.share))
    return before.model_copy(update=changes)


class CheckpointKeeper:
    """Reads the checkpoint `before` a round, as far as this worker has not kept it, and writes the one after."""

    def __init__(self, spec: RunSpec, round_: Round, before: RunCheckpoint) -> None:
        self._spec = spec
        self._round = round_
        self._before = before
        self.first_buffers = torch.empty(0)
        # The flat weights of `before`. They are held only if there are tables, to find the rows that change.
        self._start: Tensor | None = None
        # For each replica, the names of the tensors in its state before.
        self._state_names: dict[int, set[str]] = {}

    def load_weights(self, networks: Sequence[Learner]) -> None:
        """Give each network the weights that the round starts from."""
        parameters = trainable(networks[0])
        if sparse_tables(networks[0]):
            self._start = self._patched_weights(parameters)
            weights = self._start
        else:
            weights = borrowed_weights(self._spec, self._before.weights)
        for network in networks:
            load_flat(network, weights)
        self.first_buffers = _named_views(weights, parameters)[_BUFFERS].clone()

    def updater(self, replica: int, network: Learner) -> Updater:
        """Make a replica's updater, with the optimizer state that it starts from.

        Slots, the tensors as large as their parameter such as Adam's moments, are put straight into the optimizers. The
        state's names are noted, since only a slot that was stored before can later be stored as its changed rows.
        """
        state = self._read_state(replica)
        self._state_names[replica] = set(state)
        slots = {name: tensor for name, tensor in state.items() if name.startswith(SLOTS)}
        updater = self._spec.updater(network, {name: state[name] for name in state if name not in slots}, self._round)
        put_slots(updater.segments, slots)
        return updater

    def write(
        self,
        network: Learner,
        updaters: Mapping[int, Updater],
        buffers: Tensor,
        stepped_rows: Mapping[int, Tensor],
        *,
        may_patch: bool,
    ) -> Stored:
        """Store this worker's part of the checkpoint: its optimizer states, and on the first worker the weights.

        `updaters` are by replica. `stepped_rows` has, by the position of an embedding table among the parameters, the
        only rows that the optimizer changed. With `may_patch`, only those are stored, until a whole checkpoint is due.
        """
        share = self._patch_share(trainable(network), stepped_rows) if may_patch and stepped_rows else None
        patched_rows = {} if share is None else stepped_rows
        is_first = 0 in updaters
        write_weights = self._weights_writer(network, buffers, list(patched_rows)) if is_first else _no_blocks
        with meanwhile(write_weights) as weights:
            states = {
                replica: self._write_state(replica, updater, patched_rows)
                for replica, updater in updaters.items()
                if replica == 0 or updater.can_be_partitioned()
            }
        # After a patch, keep the starting weights in memory, so that the next round reads only that patch.
        if share is not None and self._start is not None:
            key = self._weights_key(len(self._before.patches))
            resident.keep(self._spec.blocks, _WEIGHTS, key, self._round.number, {"weights": self._start})
        module_state = self._spec.write_changed_state(network, self._round.number, 0) if is_first else None
        return Stored(states, share, weights.result(), module_state)

    def _patch_share(self, parameters: Sequence[Tensor], stepped_rows: Mapping[int, Tensor]) -> float | None:
        """Compute the share of all weights that this round's patch would hold, or None if a whole checkpoint is due.

        A patch holds only the stepped rows of embedding tables. A whole checkpoint is due once the patches since the
        last one are too many, or together as large as the weights.
        """
        sizes = [parameter.numel() for parameter in parameters]
        for table, numbers in stepped_rows.items():
            sizes[table] = len(numbers) * parameters[table].shape[1]
        share = (sum(sizes) + len(self.first_buffers)) / self._spec.size
        earlier = self._before.patches
        is_due = len(earlier) == MOST_PATCHES or share + sum(patch.share for patch in earlier) >= 1
        return None if is_due else share

    def _patched_weights(self, parameters: Sequence[Tensor]) -> Tensor:
        """Rebuild the flat weights that the round starts from: the last whole ones, with the changed rows since.

        If this worker has kept the starting weights of the round before, only the newest patch is read.
        """
        patches = self._before.patches
        # What was kept lacks the patch of its own round.
        kept = resident.take(self._spec.blocks, _WEIGHTS, self._weights_key(len(patches) - 1))
        if kept:
            weights = kept["weights"]
            patches = patches[-1:]
        else:
            weights = borrowed_weights(self._spec, self._before.weights).clone()
        views = _named_views(weights, parameters)
        for patch in patches:
            for name, tensor in patched(views, borrowed_block(self._spec, patch.weights)).items():
                if tensor is not views[name]:
                    views[name].copy_(tensor)
        return weights

    def _weights_key(self, patches: int) -> str:
        """Make the cache key for the last whole weights with the first `patches` of their patches applied.

        A patch is one round's weights, in which embedding tables have only their changed rows.
        """
        blocks = [*self._before.weights, *(patch.weights for patch in self._before.patches[:patches])]
        return f"{patches} {_joined_hashes(blocks)}"

    def _weights_writer(
        self, network: Learner, buffers: Tensor, tables: Sequence[int]
    ) -> Callable[[], tuple[Block, ...]]:
        """Return a function that stores the weights, and may be called on any thread.

        `tables` are the positions of embedding tables among the parameters. If there are any, only their changed rows
        are stored, in a patch. The copy from the device is made here, since only this thread has the job's device and
        stream.
        """
        if tables:
            return partial(self._write_patch, [each.detach().cpu() for each in trainable(network)], buffers, tables)
        # The starting weights are no longer needed, and reusing their memory is far quicker than taking more.
        weights = flatten(network, out=self._start)
        self._start = None
        return partial(self._write_weights, network, weights, buffers)

    def _write_weights(self, network: Learner, weights: Tensor, buffers: Tensor) -> tuple[Block, ...]:
        """Store the whole flat weights, with the replicas' mean `buffers` at their end. Raise if they have diverged."""
        spec = self._spec
        weights[len(weights) - len(buffers) :] = buffers
        if not weights.sum().isfinite():
            require_finite(weights, self._patched_weights(trainable(network)), spec.config, str(self._round))
        return spec.parameter(()).send_weights(weights, self._round.number)

    def _write_patch(self, parameters: Sequence[Tensor], buffers: Tensor, tables: Sequence[int]) -> tuple[Block, ...]:
        """Store the changed rows of the embedding tables at the positions `tables`, and all other weights whole."""
        assert self._start is not None
        before = _named_views(self._start, parameters)
        after = {str(position): each for position, each in enumerate(parameters)} | {_BUFFERS: buffers}
        # They are compared, since the module itself may have changed rows that the optimizer has not.
        numbers = {str(table): changed_rows(before[str(table)], after[str(table)]) for table in tables}
        patch = as_patch(after, numbers)
        if not all(tensor.sum().isfinite() for tensor in patch.values()):
            for name, old in as_patch(before, numbers).items():
                require_finite(patch[name], old, self._spec.config, str(self._round))
        return (write_block(self._spec.blocks, block_label(self._round.number, "model-weights-patch"), patch),)

    def _state_blocks(self, replica: int) -> list[Block]:
        """List the blocks of a replica's optimizer state: the last whole one, and then each patch of changed rows."""
        blocks = [self._before.replica_states[replica], *(patch.states[replica] for patch in self._before.patches)]
        return list(filter(None, blocks))

    def _read_state(self, replica: int) -> Mapping[str, Tensor]:
        """Return a replica's optimizer state before the round, from this worker's memory or else from the store."""
        blocks = self._state_blocks(replica)
        if kept := resident.take(self._spec.blocks, f"optimizer {replica}", _joined_hashes(blocks)):
            return kept
        state: dict[str, Tensor] = {}
        for block in blocks:
            state = patched(state, with_zero_rows(self._spec.read_state(block)))
        return state

    def _write_state(self, replica: int, updater: Updater, stepped_rows: Mapping[int, Tensor]) -> Block:
        """Store a replica's optimizer state, and keep it in this worker's memory for the next round.

        Slots are the state's tensors that are as large as their parameter, such as Adam's moments. Of those that belong
        to a table in `stepped_rows` and were stored before, only the stepped rows are written.
        """
        slots = take_slots(updater.segments) if updater.can_be_partitioned() else {}
        numbers = {
            name: rows
            for table, rows in stepped_rows.items()
            for name in slots.keys() & self._state_names[replica]
            if name.startswith(slot_name(table))
        }
        whole = {name: tensor for name, tensor in slots.items() if name not in numbers}
        rest = updater.state()
        tensors = rest | without_zero_rows(whole) | as_patch({name: slots[name] for name in numbers}, numbers)
        block = write_block(self._spec.blocks, block_label(self._round.number, "optimizer", replica), tensors)
        blocks = [*self._state_blocks(replica), block] if stepped_rows else [block]
        resident.keep(
            self._spec.blocks, f"optimizer {replica}", _joined_hashes(blocks), self._round.number, rest | slots
        )
        return block


def _no_blocks() -> tuple[Block, ...]:
    """Write nothing. It stands in for the writer of the weights on every worker but the first."""
    return ()


def _named_views(weights: Tensor, parameters: Sequence[Tensor]) -> dict[str, Tensor]:
    """Name views of the flat weights: each parameter by its position, and all buffers together."""
    views = {str(position): view for position, view in enumerate(views_of(weights, parameters))}
    return views | {_BUFFERS: weights[sum(parameter.numel() for parameter in parameters) :]}


def _joined_hashes(blocks: Sequence[Block]) -> str:
    """Join the blocks' hashes into a cache key for what they hold together."""
    return " ".join(block.sha256 for block in blocks)
