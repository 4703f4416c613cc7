"""The flow against plain PyTorch loops."""

import copy
import math

import pytest
import torch
from oracles import EPOCHS, PLAIN, assert_same_weights, plain_job, starting_point, step

import shardfit


@pytest.fixture
def job(tmp_path):
    return plain_job(tmp_path)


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


def test_clipping_penalties_the_norm_bound_and_an_optimizer_per_part(train, job):
    """The head's range crosses a boundary of the seven partitions, and each batch is cut among three sub-models."""
    training = (
        f"training={{max_epochs: {EPOCHS}, optimizer: {{name: sgd}}, clip_value: 0.05, clip_norm: 0.15, l1: 0.01, "
        "l2: 0.1, max_norm: 0.7, parts: {top: {parameters: main.head, optimizer: {name: adam, lr: 0.01}}}}"
    )
    overrides = [*PLAIN, training, "parallel={replicas: 1, partitions: 7, sub_models: 3}"]
    network, rounds = starting_point(job, overrides)
    optimizers = [torch.optim.SGD(network[0].parameters(), 0.05), torch.optim.Adam(network[2].parameters(), 0.01)]
    matrices, bitten = [network[0].weight, network[2].weight], set()
    for inputs, labels in (batch for (batches,) in rounds for batch in batches):
        network.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs), labels).backward()
        bitten |= {"value"} if max(each.grad.abs().max() for each in network.parameters()) > 0.05 else set()
        torch.nn.utils.clip_grad_value_(network.parameters(), 0.05)
        bitten |= {"norm"} if torch.nn.utils.clip_grad_norm_(network.parameters(), 0.15) > 0.15 else set()
        sum(0.01 * each.abs().sum() + 0.05 * each.square().sum() for each in matrices).backward()
        for optimizer in optimizers:
            optimizer.step()
        for each in matrices:
            lengths = each.data.norm(dim=1, keepdim=True)
            bitten |= {"bound"} if lengths.max() > 0.7 else set()
            each.data *= (0.7 / lengths).clamp_max(1)
    assert bitten == {"value", "norm", "bound"}
    assert_same_weights(train(job, *overrides), network)


def test_sub_models_cut_each_batch(train, job, monkeypatch):
    rows, cross_entropy = [], torch.nn.functional.cross_entropy
    monkeypatch.setattr(
        torch.nn.functional, "cross_entropy", lambda *pair: rows.append(len(pair[1])) or cross_entropy(*pair)
    )
    train(job, "training={max_epochs: 1, batch_size: 125}", "parallel={replicas: 1, sub_models: 3}")
    assert rows == [42, 42, 41, 26, 26, 26]


def test_maxout_takes_the_larger_of_two_pieces_and_input_dropout_acts_only_in_training(train, job):
    result = train(job, *PLAIN, "model.activation=maxout", "model.input_dropout=0.5")
    network, inputs = shardfit.load(result.model).network, torch.randn(400, 3)
    first, head = (each for each in network.modules() if isinstance(each, torch.nn.Linear))
    expected = head(first(inputs).view(400, 12, 2).amax(dim=2))
    torch.testing.assert_close(network.eval()("main", {"numbers": inputs}), expected)
    seen = []
    first.register_forward_pre_hook(lambda _, given: seen.extend(given))
    network.train()("main", {"numbers": inputs})
    assert (seen[0] == 0).float().mean() == pytest.approx(0.5, abs=0.08)


def vector(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach()


def rows_of(batches):
    return sum(len(labels) for _, labels in batches)


def test_elastic_replicas_keep_their_own_models(train, job):
    parallel = "parallel={sync: elastic, moving_rate: 0.6, elastic_pull: 0.5, shards_per_epoch: 4, partitions: 3}"
    overrides = [*PLAIN, parallel, "training.optimizer.name=sgd"]
    network, rounds = starting_point(job, overrides)
    replicas, consensus = [copy.deepcopy(network) for _ in range(2)], vector(network)
    for number, shards in enumerate(rounds):
        for replica, batches in zip(replicas, shards, strict=True):
            for inputs, labels in batches:
                replica.zero_grad()
                distance = torch.nn.utils.parameters_to_vector(replica.parameters()) - consensus
                (torch.nn.functional.cross_entropy(replica(inputs), labels) + 0.25 * distance.square().sum()).backward()
                torch.optim.SGD(replica.parameters(), 0.05).step()
        rows = list(map(rows_of, shards))
        mean = sum(count * vector(each) for count, each in zip(rows, replicas, strict=True)) / sum(rows)
        consensus = 0.6 * mean + 0.4 * consensus if number else mean
    torch.nn.utils.vector_to_parameters(consensus, network.parameters())
    assert_same_weights(train(job, *overrides), network)


def test_uneven_replicas_whose_optimizer_states_are_averaged(train, job):
    parallel = "parallel={work_load: [3, 1], average_optimizer_state: true, sync_fraction: 0.4}"
    overrides = [*PLAIN, parallel, "training.optimizer={name: sgd, momentum: 0.9}"]
    network, rounds = starting_point(job, overrides)
    assert [list(map(rows_of, shards)) for shards in rounds[:3]] == [[61, 20], [61, 20], [31, 10]]
    weights, momentum = vector(network), 0
    for shards in rounds:
        ends = []
        for batches in shards:
            own, velocity = weights.clone(), momentum
            for inputs, labels in batches:
                torch.nn.utils.vector_to_parameters(own, network.parameters())
                loss = torch.nn.functional.cross_entropy(network(inputs), labels)
                velocity = 0.9 * velocity + torch.cat(
                    [g.flatten() for g in torch.autograd.grad(loss, network.parameters())]
                )
                own = own - 0.05 * velocity
            ends.append(torch.stack([own, velocity]) * rows_of(batches))
        weights, momentum = sum(ends) / sum(map(rows_of, shards))
    torch.nn.utils.vector_to_parameters(weights, network.parameters())
    assert_same_weights(train(job, *overrides), network)


def test_compressed_moves_with_their_errors_fed_back(train, job):
    parallel = "parallel={replicas: 1, shards_per_epoch: 2, compression: bf16, error_feedback: true}"
    overrides = [*PLAIN, parallel, "training.optimizer={name: sgd, lr: 0.5}"]
    network, rounds = starting_point(job, overrides)
    residual = 0
    for (batches,) in rounds:
        before = vector(network)
        for batch in batches:
            step(network, torch.optim.SGD(network.parameters(), 0.5), *batch)
        move = before - vector(network) + residual
        residual = move - move.bfloat16().float()
        torch.nn.utils.vector_to_parameters(before - move.bfloat16().float(), network.parameters())
    assert residual.abs().max() > 1e-4
    assert_same_weights(train(job, *overrides), network)
