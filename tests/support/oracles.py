"""Plain PyTorch to compare the flow with. Only the batches and the starting weights come from shardfit."""

import math
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file
from samples import prepared, settings_for, shapes, write
from torch import nn

from shardfit import load_config
from shardfit.core.seeds import derive_seed
from shardfit.kinds.builtin.spec import NetworkSpec
from shardfit.learning.batching.batches import shard_batches

EPOCHS = 3
PLAIN = ["model={hidden: [12], dropout: 0, numeric: standard}", f"training.max_epochs={EPOCHS}"]


def plain_job(folder):
    folder.mkdir(exist_ok=True)
    return settings_for(str(write(shapes(203).drop(columns="colour"), folder / "a.csv")), dev_fraction=0)


def starting_point(job, overrides):
    """A plain network with the run's first weights, and each round's batches by replica."""
    setup = NetworkSpec(load_config(job, overrides), {"main": prepared(job, *overrides)}, blocks=None)
    torch.manual_seed(derive_seed(0, "weights"))
    network = nn.Sequential(nn.Linear(3, 12), nn.ReLU(), nn.Linear(12, 2))

    def batches(shard):
        stream = shard_batches(shard, lambda _, chunk: setup.data["main"].load("train", chunk), torch.device("cpu"))
        return [(batch.examples["numbers"], batch.examples["target"]) for batch in stream]

    return network, [
        list(map(batches, each.shards)) for epoch in range(EPOCHS) for each in setup.plan(epoch + 1).rounds()
    ]


def step(network, optimizer, inputs, labels):
    optimizer.zero_grad()
    nn.functional.cross_entropy(network(inputs), labels).backward()
    optimizer.step()


def assert_same_weights(result, network, within=1e-5):
    saved = load_file(f"{result.model}/weights.safetensors")
    names = [f"own.0.{layer}.{tensor}" for layer in ("branch.entry.0", "head") for tensor in ("weight", "bias")]
    torch.testing.assert_close(
        [saved[name] for name in names], list(network.state_dict().values()), rtol=0, atol=within
    )


def on(cluster, **compute):
    """The override that trains on the suite's two workers."""
    return f"compute={ {'address': cluster.scheduler_address, 'device': 'cpu', **compute} }"


def exact_shapley(predict, rows, background):
    """Each row's Shapley values, from every subset of the columns. An absent column has the background's values."""
    columns = list(rows.columns)
    own = rows.loc[rows.index.repeat(len(background))].reset_index(drop=True)
    others = pd.concat([background[columns]] * len(rows), ignore_index=True)
    worth = {}
    for size in range(len(columns) + 1):
        for subset in combinations(columns, size):
            mixed = others.assign(**{name: own[name] for name in subset})
            worth[frozenset(subset)] = np.asarray(predict(mixed)).reshape(len(rows), -1).mean(axis=1)
    values = pd.DataFrame(0.0, rows.index, columns)
    for subset, value in worth.items():
        for name in subset:
            weight = 1 / (len(columns) * math.comb(len(columns) - 1, len(subset) - 1))
            values[name] += weight * (value - worth[subset - {name}])
    return values


def effects_by_column(predicted):
    """Turn the reasons of a frame of predictions into a column of effects for each input."""
    pairs = zip(
        predicted.filter(regex="^reason_").to_numpy(), predicted.filter(regex="^effect_").to_numpy(), strict=True
    )
    return pd.DataFrame([dict(zip(*each, strict=True)) for each in pairs], predicted.index)
