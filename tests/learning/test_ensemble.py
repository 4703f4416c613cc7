"""The ensemble's parts against plain PyTorch and NumPy, and when a config gets one."""

import numpy as np
import pytest
import torch
from samples import prepared, settings_for, shapes_job
from torch.nn import functional

import shardfit
from shardfit.learning.batching.epoch_sizes import choose_epoch_sizes
from shardfit.learning.batching.planning import EpochPlan
from shardfit.learning.inputs.table_embeddings import NumberEmbeddings
from shardfit.learning.inputs.table_features import NumberColumn
from shardfit.learning.networks.ensemble import Ensemble
from shardfit.learning.training.muon import Muon

DEFAULT = settings_for("a.csv") | {"model": {}, "training": {}}


@pytest.mark.parametrize(
    ("overrides", "members", "optimizer"),
    [
        ([], 4, "muon"),
        (["model.dropout=0.1", "training.optimizer.lr=0.01"], 4, "muon"),
        (["model={members: 2, hidden: [8]}", "training.optimizer.name=sgd"], 2, "sgd"),
        (["model.hidden=[256, 256]"], None, "adam"),
        (["model.members=null"], None, "adam"),
        (["model.factory=my:net"], None, "adam"),
        (["tasks.tags={type: tagging, train: a.conll}"], None, "adam"),
    ],
)
def test_which_configs_get_an_ensemble(overrides, members, optimizer):
    config = shardfit.load_config(DEFAULT, overrides)
    assert (config.model.members, config.training.optimizer.name) == (members, optimizer)
    assert shardfit.load_config(config) == config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.members=0"], "model.members is 0"),
        (["model={members: 2, factory: 'my:net'}"], "members is 2, but it does nothing while factory"),
        (["model.members=2", "tasks.tags={type: tagging, train: a.conll}"], "members is 2, but the task 'tags'"),
        (["model.hidden=[8]", "training.optimizer.name=muon"], "'muon', which needs an ensemble. Set model.members"),
    ],
)
def test_settings_that_cannot_hold_are_refused(overrides, message):
    with pytest.raises(shardfit.InputError, match=message):
        shardfit.load_config(DEFAULT, overrides)


@pytest.mark.parametrize(("rows", "passes"), [(50, 4), (700, 4), (5000, 2), (20_000, 1)])
def test_an_epoch_passes_over_a_small_table_several_times(rows, passes):
    def times_seen(*overrides):
        pace = choose_epoch_sizes(shardfit.load_config(DEFAULT, overrides), {"main": [rows]})
        shards = [
            shard for each in EpochPlan({"main": [rows]}, pace, seed=0, epoch=1).rounds() for shard in each.shards
        ]
        places = [np.arange(piece.start, piece.stop) for shard in shards for piece in shard.pieces["main"]]
        return set(np.bincount(np.concatenate(places), minlength=rows))

    assert (times_seen(), times_seen("model.members=null")) == ({passes}, {1})


def test_number_embeddings_are_a_linear_layer_over_the_bins():
    means = [(0.9, 0.5, 0.2), (0.7, 0.1)]
    layer = NumberEmbeddings([NumberColumn(name="x", mean=0, deviation=1, bin_means=each) for each in means], 5)
    ranks = torch.tensor([[0, 0], [0.25, 1], [1, 1.5], [2.5, 0.1], [3, 2]])
    for column, own in enumerate(means):
        bins = (ranks[:, column, None] - torch.arange(len(own))).clamp(0, 1) - torch.tensor(own)
        torch.testing.assert_close(layer(ranks)[column].T, bins @ layer.rises[column, :, : len(own)].T)


@pytest.fixture
def small(tmp_path):
    """A network of three members, and rows for it."""
    job = shapes_job(tmp_path, rows=60) | {"model": {"members": 3, "hidden": [6, 5]}}
    data = prepared(job)
    return Ensemble({"main": data.index().task}, shardfit.load_config(job).model), data.load("train", 0)


def test_members_are_separate_networks_each_with_its_own_loss(small):
    network, rows = small
    layers, outputs = network.layers_of("main"), []
    for member, hidden in enumerate(layers.branch.inputs(rows)):
        for layer in (layers.branch.entry[0], network.shared.trunk[0]):
            weight, bias = layer.weight.chunk(3)[member], layer.bias.chunk(3)[member]
            hidden = functional.gelu(functional.linear(hidden, weight, bias))
        outputs.append(functional.linear(hidden, layers.head.weight.chunk(3, dim=1)[member], layers.head.bias))
    loss = sum(functional.cross_entropy(each, rows["target"]) for each in outputs) / 3
    torch.testing.assert_close(network.loss("main", network("main", rows), rows), loss)
    torch.testing.assert_close(network.infer("main", rows), sum(outputs) / 3)


def test_what_is_scored_and_saved_is_the_weight_average(small):
    """Step s weighs in proportion to (s + 1)(s + 2)(s + 3)(s + 4)."""
    network, rows = small
    bias, values = network.layers_of("main").head.bias, [5.0, -1.0, 2.0, 7.0]
    without_bias = network.infer("main", rows) - bias.detach()
    for step, value in enumerate(values):
        bias.data.fill_(value)
        network.after_step(step)
    expected = np.average(values, weights=[24, 120, 360, 840])
    scored = network.infer("main", rows)
    torch.testing.assert_close(scored, without_bias + expected)
    assert bias.tolist() == [7, 7]
    network.settle()
    assert bias.tolist() == pytest.approx([expected] * 2) and "average" not in network.state_dict()


@pytest.mark.parametrize("shape", [(6, 4), (4, 6)])
def test_muon_moves_each_members_singular_values_by_its_polynomial(shape):
    random = np.random.default_rng(0)
    expected, momentum = random.normal(size=(2, *shape)), 0
    weights = torch.tensor(expected).flatten(0, 1)
    optimizer = Muon([weights], {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.5, "members": 2})
    for gradient in random.normal(size=(3, 2, *shape)):
        weights.grad = torch.tensor(gradient).flatten(0, 1)
        optimizer.step()
        momentum = 0.9 * momentum + gradient
        left, values, right = np.linalg.svd(gradient + 0.9 * momentum, full_matrices=False)
        values /= np.linalg.norm(values, axis=1, keepdims=True)
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        expected = 0.95 * expected - 0.1 * 0.2 * 6**0.5 * (left * values[:, None]) @ right
    np.testing.assert_allclose(weights.view(2, *shape), expected, atol=1e-8)
