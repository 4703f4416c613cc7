"""The flow against plain PyTorch loops. Only the batches and the starting weights come from shardfit."""

import copy
import math

import pytest
import torch
from safetensors.torch import load_file
from samples import prepared, settings_for, shapes, write
from torch import nn

from shardfit import load_config
from shardfit.learning.batches import shard_batches
from shardfit.learning.seeds import derive_seed
from shardfit.tasks.work.setup import NetworkSetup

EPOCHS = 3
PLAIN = ["model={hidden: [12], dropout: 0, numeric: standard}", f"training.max_epochs={EPOCHS}"]


@pytest.fixture
def job(tmp_path):
    frame = shapes(203).drop(columns="colour")
    return settings_for(str(write(frame, tmp_path / "a.csv")), dev_fraction=0)


def starting_point(job, overrides):
    """A plain network with the run's first weights, and each round's batches by replica."""
    setup = NetworkSetup(load_config(job, overrides), {"main": prepared(job, *overrides)}, blocks=None)
    torch.manual_seed(derive_seed(0, "weights"))
    network = nn.Sequential(nn.Linear(3, 12), nn.ReLU(), nn.Linear(12, 2))

    def batches(shard):
        stream = shard_batches(shard, lambda _, chunk: setup.data["main"].load("train", chunk), "cpu")
        return [(batch.examples["numbers"], batch.examples["target"]) for batch in stream]

    return network, [
        list(map(batches, each.shards)) for epoch in range(EPOCHS) for each in setup.plan(epoch + 1).rounds()
    ]


def step(network, optimizer, inputs, labels):
    optimizer.zero_grad()
    nn.functional.cross_entropy(network(inputs), labels).backward()
    optimizer.step()


def assert_same_weights(result, network):
    saved = load_file(f"{result.model}/weights.safetensors")
    names = [f"own.0.{layer}.{tensor}" for layer in ("branch.entry.0", "head") for tensor in ("weight", "bias")]
    torch.testing.assert_close([saved[name] for name in names], list(network.state_dict().values()), rtol=0, atol=1e-5)


OPTIMIZERS = {
    "{name: adam}": lambda p: torch.optim.Adam(p),
    "{name: adam, lr: 0.01, betas: [0.8, 0.9], eps: 0.001}": lambda p: torch.optim.Adam(p, 0.01, (0.8, 0.9), 1e-3),
    "{name: adamw, weight_decay: 0.3}": lambda p: torch.optim.AdamW(p, weight_decay=0.3),
    "{name: sgd}": lambda p: torch.optim.SGD(p, 0.05),
    "{name: sgd, momentum: 0.9, weight_decay: 0.01}": lambda p: torch.optim.SGD(p, 0.05, 0.9, weight_decay=0.01),
    "{name: adadelta, rho: 0.95}": lambda p: torch.optim.Adadelta(p, rho=0.95),
    "{name: rmsprop, rho: 0.9, momentum: 0.5}": lambda p: torch.optim.RMSprop(p, 1e-3, alpha=0.9, momentum=0.5),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_one_replica_is_a_plain_loop(train, job, optimizer):
    overrides = [
        *PLAIN,
        "parallel={replicas: 1, shards_per_epoch: 2, sync: average}",
        f"training.optimizer={optimizer}",
    ]
    network, rounds = starting_point(job, overrides)
    plain = OPTIMIZERS[optimizer](network.parameters())
    for (batches,) in rounds:
        for batch in batches:
            step(network, plain, *batch)
    assert_same_weights(train(job, *overrides), network)


SCHEDULES = {
    "{name: cosine, final_share: 0.2}": lambda done: 0.2 + 0.8 * (1 + math.cos(math.pi * done / EPOCHS)) / 2,
    "{name: linear, warmup_epochs: 0.5}": lambda done: min(1, 2 * done) * (1 - done / EPOCHS),
    "{name: exponential, decay: 0.5}": lambda done: 0.5**done,
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules(train, job, schedule):
    overrides = [*PLAIN, "parallel.replicas=1", "training.optimizer.name=sgd", f"training.schedule={schedule}"]
    network, rounds = starting_point(job, overrides)
    for epoch, (batches,) in enumerate(rounds):
        for position, batch in enumerate(batches):
            rate = 0.05 * SCHEDULES[schedule](epoch + (position + 0.5) / len(batches))
            step(network, torch.optim.SGD(network.parameters(), rate), *batch)
    assert_same_weights(train(job, *overrides), network)


@pytest.mark.parametrize(
    ("sync", "outer"),
    [
        ("sync: average", {"lr": 1}),
        ("sync: diloco, outer_lr: 0.6, outer_momentum: 0.8", {"lr": 0.6, "momentum": 0.8, "nesterov": True}),
    ],
)
def test_replicas_keep_their_optimizers_and_are_weighted_by_rows(train, job, sync, outer):
    """Five shards of 41 or 40 rows on three replicas, so one replica sits out every other round."""
    overrides = [*PLAIN, f"parallel={{replicas: 3, shards_per_epoch: 5, partitions: 4, {sync}}}"]
    network, rounds = starting_point(job, overrides)
    replicas = [copy.deepcopy(network) for _ in range(3)]
    inner = [torch.optim.Adam(replica.parameters()) for replica in replicas]
    outer_optimizer = torch.optim.SGD(network.parameters(), **outer)
    for shards in rounds:
        rows = [sum(len(labels) for _, labels in batches) for batches in shards]
        for replica, optimizer, batches in zip(replicas, inner, shards, strict=False):
            replica.load_state_dict(network.state_dict())
            for batch in batches:
                step(replica, optimizer, *batch)
        for weights, *ends in zip(network.parameters(), *(each.parameters() for each in replicas), strict=True):
            weights.grad = (weights - sum(n * end for n, end in zip(rows, ends, strict=False)) / sum(rows)).detach()
        outer_optimizer.step()
    assert_same_weights(train(job, *overrides), network)
