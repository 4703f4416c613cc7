"""The steps of allreduce on threads with real links, against one large batch in plain PyTorch."""

import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from shardfit.configs.parallel import ParallelConfig
from shardfit.configs.training import TrainingConfig
from shardfit.learning.batching.planning import Piece, Round, Shard
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.on_disk import TensorsOnDisk
from shardfit.learning.modules.replica import ModuleReplica
from shardfit.learning.sync.sparse_rows import sparse_tables
from shardfit.learning.training import flat_gradients
from shardfit.learning.training.allreduce import AllReduce
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.early_buckets import EarlyBuckets
from shardfit.learning.training.team import Team
from shardfit.learning.training.updates import Updater
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.mailbox import Mailbox
from shardfit.tasks.jobs import links

REPLICAS = 3
STEPS = 4
BATCH = 5
IDS = torch.randint(40, (STEPS, REPLICAS, BATCH), generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")


class NormalizedSgd(optim.SGD):
    """Its step depends on all gradients together."""

    def step(self):
        gradients = [each.grad for each in self.param_groups[0]["params"] if each.grad is not None]
        norm = torch.cat([each.to_dense().flatten() for each in gradients]).norm()
        for gradient in gradients:
            gradient.div_(norm)
        super().step()


OPTIMIZERS = {
    "adam": lambda net: [optim.SparseAdam([net.table.weight], 0.05), optim.AdamW(net.dense(), 0.05)],
    "adagrad": lambda net: [optim.Adagrad(net.parameters(), 0.1, initial_accumulator_value=0.1)],
    "momentum": lambda net: [optim.SGD(net.parameters(), 0.1, 0.9)],
    "across parameters": lambda net: [NormalizedSgd(net.parameters(), 0.1)],
}


class Net(nn.Module):
    """It has a sparse table, a layer that is used twice, one that only some batches reach, and one that none does."""

    def __init__(self, kind, recomputes=False):
        super().__init__()
        self.kind = kind
        self.recomputes = recomputes
        self.table = nn.Embedding(40, 6, sparse=True)
        self.unused = nn.Linear(6, 6)
        self.seldom = nn.Linear(6, 6)
        self.twice = nn.Linear(6, 6)
        self.head = nn.Linear(6, 3)
        draws = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            parameter.data.normal_(0, 0.5, generator=draws)

    def dense(self):
        return list(self.parameters())[1:]

    def step(self, ids):
        states = self.table(ids)
        if (ids < 5).any():
            states = states + self.seldom(states) * (ids < 5)[:, None]
        for _ in range(2):
            # A reentrant checkpoint has a backward pass of its own, so the layer gets its gradient in two parts.
            states = checkpoint(self.twice, states, use_reentrant=True) if self.recomputes else self.twice(states)
        return {"loss": functional.cross_entropy(self.head(states.tanh()), ids % 3, reduction="none")}

    def optimizer(self):
        return OPTIMIZERS[self.kind](self)


def trained_on(workers, route, folder, build, **training):
    """The replicas' modules and updaters after a round."""
    shard = Shard(1, 0, {"": (Piece(0, 0, STEPS * BATCH, 0),)}, BATCH)

    def work(rank):
        seat = links.Seat(Mailbox(Store(str(folder)), f"mail-{workers}"), rank, workers, "127.0.0.1", b"secret")
        with links.open_link(seat, route, CPU) as (link, _):
            replicas = []
            for number in Team(link, REPLICAS, [], ()).own:
                learner = ModuleLearner(build())
                learner.load_changed_state({})
                steps = ((0.5, BATCH, [(ids, BATCH)]) for ids in IDS[:, number])
                replicas.append(ModuleReplica(learner, TrainingContext(), steps, 0, traced=False, precision="float32"))
            updaters = [Updater(each.network, TrainingConfig(max_epochs=1, **training), {}) for each in replicas]
            team = Team(link, REPLICAS, replicas[0].parameters, sparse_tables(replicas[0].network))
            config = ParallelConfig(sync="allreduce", replicas=REPLICAS)
            AllReduce(team, replicas, updaters, config).train(Round(1, 1, (shard,) * REPLICAS, (0, 1)))
        return [(replica.network.module, updater) for replica, updater in zip(replicas, updaters, strict=True)]

    with ThreadPoolExecutor(workers) as pool:
        return [each for results in pool.map(work, range(workers)) for each in results]


def plain(net, clip_norm=None):
    optimizers = net.optimizer()
    for ids in IDS:
        net.zero_grad()
        net.step(ids.flatten())["loss"].mean().backward()
        gradients = [each.grad for each in net.parameters() if each.grad is not None]
        if clip_norm:
            norm = torch.cat([each.to_dense().flatten() for each in gradients]).norm()
            for gradient in gradients:
                gradient.mul_(min(clip_norm / norm.item(), 1))
        for optimizer in optimizers:
            optimizer.step()
    return net.state_dict()


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(flat_gradients, "_LEAST_BUCKET_BYTES", 1)
    monkeypatch.setattr(flat_gradients, "_MOST_BUCKETS", 100)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("clip_norm", [None, 0.3])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_number_of_workers_takes_the_steps_of_one_large_batch(tmp_path, kind, clip_norm):
    first, *others = (
        module.state_dict()
        for workers, route in [(1, "auto"), (2, "gloo"), (3, "auto")]
        for module, _ in trained_on(workers, route, tmp_path, lambda: Net(kind), clip_norm=clip_norm)
    )
    torch.testing.assert_close(first, plain(Net(kind), clip_norm), rtol=0, atol=1e-5)
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


@pytest.mark.parametrize("recomputes", [False, True])
def test_buckets_leave_during_the_backward_pass_and_again_if_they_were_not_final(tmp_path, monkeypatch, recomputes):
    early = []
    took_too_early = EarlyBuckets.took_too_early

    def noted(buckets):
        early.append((len(buckets._waits) > 0, took_too_early(buckets)))
        return early[-1][1]

    ((alone, _), *_) = trained_on(1, "auto", tmp_path, lambda: Net("adam", recomputes))
    monkeypatch.setattr(EarlyBuckets, "took_too_early", noted)
    ((module, _), *_) = trained_on(3, "gloo", tmp_path, lambda: Net("adam", recomputes))
    assert (True, recomputes) in early
    torch.testing.assert_close(module.state_dict(), alone.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(module.state_dict(), plain(Net("adam")), rtol=0, atol=1e-5)


class Keeps(Net):
    def optimizer(self):
        self.kept = super().optimizer()
        return self.kept


@pytest.mark.parametrize(("build", "copies"), [(Net, 1), (Keeps, REPLICAS)])
def test_a_parameter_has_state_on_one_replica_unless_the_module_keeps_its_optimizer(tmp_path, build, copies):
    replicas = trained_on(1, "auto", tmp_path, lambda: build("adam"))
    sizes = [sum(len(each.state) for each in updater.segments.optimizers) for _, updater in replicas]
    assert sum(sizes) == 7 * copies
    assert min(sizes) > 0


def test_tensors_on_disk_keep_their_values_and_leave_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tensors = {
        "turned": torch.rand(2, 3).T,
        "one": torch.tensor(7),
        "none": torch.zeros(0, 4),
        "half": torch.rand(3).bfloat16(),
        "flags": torch.tensor([True, False]),
    }
    copy = TensorsOnDisk(tensors)
    copy["turned"].zero_()
    torch.testing.assert_close(dict(pickle.loads(pickle.dumps(copy))), tensors, rtol=0, atol=0)
    del copy
    assert not list(tmp_path.iterdir())
