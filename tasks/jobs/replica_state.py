"""A replica's state between rounds: on its worker, in the store every few rounds, and else by replay."""

from dataclasses import dataclass

import torch

from shardfit.kinds.run_spec import RunSpec
from shardfit.storage.fs.blocks import block_label, write_block
from shardfit.storage.runs.receipts import StateReceipt, find_receipt, write_receipt
from shardfit.storage.runs.run_log import PastRound, StateAddress
from shardfit.tasks.jobs import resident
from shardfit.tasks.jobs.local_steps import ReplicaState, step_through


@dataclass(frozen=True)
class StateKeeper:
    """Finds, keeps and writes one replica's state, in the job of one round."""

    spec: RunSpec
    round: int
    replica: int

    def on_this_worker(self, address: StateAddress) -> ReplicaState | None:
        """Return the state at this address, if this worker has kept it.

        An empty address means that the replica has not trained yet, and gives an empty state.
        """
        if address == StateAddress():
            return ReplicaState({}, {})
        if (found := resident.find(self.spec.blocks, self._name, address.key(self.replica))) is None:
            return None
        parts: dict[str, dict[str, torch.Tensor]] = {part: {} for part in ReplicaState._fields}
        for name, tensor in found.items():
            part, _, rest = name.partition("/")
            parts[part][rest] = tensor
        return ReplicaState(**parts)

    def keep(self, address: StateAddress, state: ReplicaState) -> bool:
        """Keep the state on this worker, and return whether there was room."""
        tensors = {f"{part}/{name}": each for part, named in state._asdict().items() for name, each in named.items()}
        return resident.keep(self.spec.blocks, self._name, address.key(self.replica), self.round, tensors)

    def recover(self, address: StateAddress, device: torch.device) -> ReplicaState:
        """Rebuild a replica's state that this worker lacks: read the stored one, and repeat the training since then.

        States are not stored after every round, and `address.replays` lists the rounds since the last time. If an
        earlier try of this round has stored the state, its receipt leads there and nothing is trained again.
        """
        if address.replays:
            receipt = find_receipt(self.spec.blocks, self._receipt_name(address), StateReceipt)
            if receipt:
                address = receipt.state
        state = ReplicaState(self.spec.read_state(address.optimizer), self.spec.read_state(address.private))
        for past in address.replays:
            state = self._replay(past, state, device)
        return state

    def write(self, state: ReplicaState) -> StateAddress:
        """Store the replica's state as blocks of this round, and return their address.

        The `private` state is what some modes keep beside the optimizer's, such as what compression left out.
        """
        blocks = self.spec.blocks
        optimizer = write_block(blocks, block_label(self.round, "optimizer", self.replica), state.optimizer)
        if not state.private:
            return StateAddress(optimizer=optimizer)
        private = write_block(blocks, block_label(self.round, "private", self.replica), state.private)
        return StateAddress(optimizer=optimizer, private=private)

    def write_for(self, address: StateAddress, state: ReplicaState) -> StateAddress:
        """Store a state that was only in memory, and return its new address.

        So far the state could be had from `address` only by training some shards again. A receipt leads from the old
        address to the new one, so that a retry need not do that.
        """
        written = self.write(state)
        write_receipt(self.spec.blocks, self._receipt_name(address), StateReceipt(state=written))
        return written

    @property
    def _name(self) -> str:
        """The name under which the worker keeps this replica's state in memory."""
        return f"replica {self.replica}"

    def _receipt_name(self, address: StateAddress) -> str:
        """Name the file that records where the state at `address` was stored in this round."""
        return f"{block_label(self.round, 'state-receipt', self.replica)}-{address.key(self.replica)}.json"

    def _replay(self, past: PastRound, state: ReplicaState, device: torch.device) -> ReplicaState:
        """Train the replica's shard of a past round again, and return the state after it."""
        spec = self.spec
        round_ = self.spec.plan(past.epoch).round_at(past.round, past.index, past.span)
        network = spec.network_on(device, past.module_state)
        weights = spec.read_weights(past.weights)
        trained = step_through(spec, round_, round_.shards[self.replica], network, weights, state, device)
        assert trained is not None
        return trained.state
