"""Users' own modules and losses, and warm starts."""

import sys
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from corpus import as_columns, requests, text_job
from oracles import on
from safetensors.torch import load_file
from samples import after_round, log_entries, said, settings_for, shapes, shapes_job, write

import shardfit

SOURCE = """
import threading
import torch
from torch import nn

def normed(inputs, outputs):
    return nn.Sequential(nn.BatchNorm1d(inputs), nn.Linear(inputs, outputs))

class Awkward(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.lock = threading.Lock()
        self.frozen = nn.Linear(inputs, 200).requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.down, self.first, self.second = nn.Linear(200, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.out = nn.Linear(4, outputs)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("large", torch.tensor(2**40 + 1))

    def forward(self, rows):
        return self.out(self.second(self.first(self.down(self.frozen(rows).relu())).tanh()))

def too_wide(inputs, outputs):
    return nn.Linear(inputs, outputs + 1)

def no_module(inputs, outputs):
    return inputs

def high_quantile(outputs, targets):
    errors = targets - outputs
    return torch.maximum(0.9 * errors, -0.1 * errors).mean()

def unreduced(outputs, targets):
    return outputs.sum(dim=1)
"""


@pytest.fixture
def nets(tmp_path):
    """The name of a fresh module beside the data."""
    name = f"nets_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    return name


def with_factory(job, folder, name, **model):
    return job | {"model": {"factory": name, "import_path": str(folder), **model}}


def saved(result, prefix="own.0.head."):
    tensors = load_file(f"{result.model}/weights.safetensors")
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def test_batch_norm_buffers_are_averaged_and_bypass_outer_momentum(train, cluster, nets, tmp_path):
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(5, 0.1, 640), "label": np.arange(640) % 2})
    job = settings_for(str(write(frame, tmp_path / "a.csv")), dev_fraction=0)
    job = with_factory(job, tmp_path, f"{nets}:normed", numeric="raw")
    on_workers = f"compute={{address: '{cluster.scheduler_address}', device: cpu}}"
    head = saved(train(job, on_workers, "parallel={sync: diloco, partitions: 3}", "training.max_epochs=3"))
    steps = 3 * 640 // 2 // 16
    assert (head["0.num_batches_tracked"].dtype, head["0.num_batches_tracked"].item()) == (torch.int64, steps)
    assert head["0.running_mean"].item() == pytest.approx(5 * (1 - 0.9**steps), abs=0.02)
    assert head["0.running_var"].item() == pytest.approx(0.01 + 0.9**steps, abs=0.003)


def test_frozen_unused_and_tied_weights(train, nets, tmp_path, monkeypatch):
    job = with_factory(shapes_job(tmp_path, dev_fraction=0), tmp_path, f"{nets}:Awkward")
    overrides = ["training.optimizer={name: adamw, weight_decay: 0.5}", "parallel.sync=diloco"]
    first = shardfit.TaskManager(job)._spec.new_network().own[0].head.state_dict()
    train(job, *overrides, "training.max_epochs=1")
    result = train(job, *overrides)
    head = saved(result)
    unchanged = {name for name, tensor in head.items() if torch.equal(tensor, first[name])}
    assert unchanged == {"frozen.weight", "frozen.bias", "unused.weight", "unused.bias", "mask", "large"}
    assert "second.weight" not in head
    (block,) = log_entries(job["store"], "round")[-1]["checkpoint"]["weights"]
    uploaded = load_file(Path(result.model).parent.parent / "blocks" / block["name"])["weights"]
    embeddings = sum(map(torch.numel, saved(result, "own.0.branch.").values()))
    assert len(uploaded) == embeddings + sum(tensor.numel() for name, tensor in head.items() if "frozen" not in name)
    monkeypatch.chdir(tmp_path)
    module = shardfit.load(result.model, factory=f"{nets}:Awkward").network.own[0].head
    assert module.first.weight is module.second.weight


def test_a_tied_weight_is_updated_once(train, nets, tmp_path):
    job = with_factory(shapes_job(tmp_path, rows=16, dev_fraction=0), tmp_path, f"{nets}:Awkward")
    overrides = ["training={max_epochs: 1, optimizer: {name: sgd, lr: 0.1}}", "parallel.replicas=1"]
    setup = shardfit.TaskManager(job, overrides)._spec
    network = setup.new_network()
    chunk = setup.load_chunk("main", 0)
    network.loss("main", network("main", chunk), chunk).backward()
    tied = network.own[0].head.first.weight
    torch.testing.assert_close(saved(train(job, *overrides))["first.weight"], tied.detach() - 0.1 * tied.grad)


def test_a_head_trained_on_one_shard_of_four_is_not_diluted(train, tmp_path):
    job = shapes_job(tmp_path, dev_fraction=0) | {"model": {"hidden": []}}
    (tmp_path / "lone.conll").write_text("a x\nb y\na y\nb y\n")
    job["tasks"]["lone"] = {"type": "tagging", "train": str(tmp_path / "lone.conll"), "dev_fraction": 0}
    overrides = ["training={max_epochs: 1, optimizer: {name: sgd}}", "model.dropout=0", "parallel.sync=average"]
    four, one = (saved(train(job, *overrides, f"parallel.replicas={count}")) for count in (4, 1))
    first = shardfit.TaskManager(job, overrides)._spec.new_network().own[0].head.state_dict()
    torch.testing.assert_close(four, one, rtol=0, atol=1e-7)
    assert (four["bias"] - first["bias"]).abs().min() > 1e-3


def test_a_stored_model_never_imports_its_factory(train, cli, nets, tmp_path):
    result = train(with_factory(shapes_job(tmp_path), tmp_path, f"{nets}:normed"))
    function = sys.modules.pop(nets).normed
    status, _, message = cli("predict", result.model, "train.csv")
    assert status == 2 and f"--factory {nets}:normed" in message and nets not in sys.modules
    assert len(shardfit.load(result.model, factory=function).predict(shapes(5))) == 5
    assert cli("predict", result.model, "train.csv", "--factory", f"{nets}:normed")[0] == 0
    assert "do not fit" in cli("evaluate", result.model, "train.csv", "--factory", f"{nets}:Awkward")[2]


def test_an_edit_to_the_module_starts_a_new_run_with_the_new_code(train, nets, tmp_path):
    job = with_factory(shapes_job(tmp_path), tmp_path, f"{nets}:normed")
    before = train(job)
    (tmp_path / f"{nets}.py").write_text(SOURCE.replace("nn.BatchNorm1d(inputs)", "nn.LayerNorm(inputs)  "))
    after = train(job)
    assert before.run != after.run and "0.running_mean" in saved(before).keys() - saved(after).keys()


def test_two_projects_may_name_their_modules_alike(train, nets, tmp_path):
    job, other = shapes_job(tmp_path), tmp_path / "other"
    other.mkdir()
    (other / f"{nets}.py").write_text(SOURCE.replace("BatchNorm1d", "LayerNorm"))
    first, second = (saved(train(with_factory(job, folder, f"{nets}:normed"))) for folder in (tmp_path, other))
    assert "0.running_mean" in first.keys() - second.keys()


def test_a_custom_loss_is_what_training_minimises(train, nets, tmp_path):
    frame = pd.DataFrame({"x": np.arange(800) % 2, "y": np.random.default_rng(0).normal(size=800)})
    job = settings_for(str(write(frame, tmp_path / "a.csv")), "y", type="regression", dev_fraction=0)
    overrides = [f"tasks.main.loss={nets}:high_quantile", f"model.import_path={tmp_path}", "training.optimizer.lr=0.02"]
    rows = shardfit.load(train(job, *overrides, "training.max_epochs=3").model).predict(frame)
    assert (rows.y < rows.prediction).mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.factory=no_such_module:build", "cannot be imported: ModuleNotFoundError"),
        ("model.factory=NETS:absent", "cannot be imported: AttributeError"),
        ("model.factory=NETS:too_wide", r"gave the shape \(2, 3\).* to \(rows, 2\)"),
        ("model.factory=NETS:no_module", "returned a int"),
        ("tasks.main.loss=NETS:unreduced", "tasks.main.loss must take outputs and targets"),
    ],
)
def test_bad_code_is_refused_before_training(train, nets, tmp_path, override, message):
    job = shapes_job(tmp_path) | {"model": {"import_path": str(tmp_path)}}
    with pytest.raises(shardfit.InputError, match=message):
        train(job, override.replace("NETS", nets))
    assert log_entries(job["store"]) == []


STANDING_STILL = ["training={max_epochs: 1, optimizer: {name: sgd, lr: 1e-30}}"]


def test_a_warm_start_keeps_weights_and_scaling_and_grows_categories_and_labels(train, tmp_path):
    parent = train(shapes_job(tmp_path), "training.optimizer.lr=0.01")
    frame = shapes(300, seed=2).drop(columns="price")
    frame = frame.assign(width=frame.width * 9, colour=frame.colour.replace("red", "amber"), fresh=1.5)
    frame = frame.assign(label=frame.label.replace("big", "average"))
    job = settings_for(str(write(frame, tmp_path / "new.csv")))
    child = train(job, f"model.init_from={parent.model}", *STANDING_STILL)
    assert "grew main.branch.inputs.embeddings.table, main.head" in said(train) and "'fresh' is ignored" in said(train)
    old, new = (shardfit.load(result.model).predict(shapes(50, seed=3)) for result in (parent, child))
    np.testing.assert_allclose(new.probability_big / (1 - new.probability_average), old.probability_big, atol=1e-5)
    with pytest.raises(shardfit.InputError, match=r"model\.hidden is \[5\], but it is \[16, 16\] in model\.init_from"):
        train(job, f"model.init_from={parent.model}", "model.hidden=[5]")


def test_a_warm_start_of_text_grows_vocabularies_and_takes_on_a_task(train, tmp_path):
    parent = train(text_job(tmp_path / "old", "entities"), "training.max_epochs=2")
    job = text_job(tmp_path / "new", "entities", "relations", count=20)
    (tmp_path / "new" / "train.conll").write_text(as_columns(requests(20)) + "Aaa\tB-airline\nflights\tO\n")
    job["tasks"]["a first"] = job["tasks"].pop("relations")
    child = train(job, f"model.init_from={parent.model}", "tasks.entities.dev_fraction=0", *STANDING_STILL)
    assert "shared.encoder.tables.words" in said(train) and "found nothing for a first." in said(train)
    networks = [shardfit.load(result.model).network for result in (parent, child)]
    table = pa.table({"tokens": [each.words for each in requests(20, seed=5)]})
    old, new = (each.infer("entities", each.tasks["entities"].features.encode(table)) for each in networks)
    torch.testing.assert_close(new[:, 1:], old, rtol=0, atol=1e-5)
    old, new = (each.own[-1].decoder.crf.transitions for each in networks)
    torch.testing.assert_close(new[1:, 1:], old)


def test_an_edit_in_mid_run_stops_it_and_an_edited_helper_reaches_workers_that_stay(train, cluster, tmp_path):
    (tmp_path / "edited_net.py").write_text("from edited_parts.layers import build\n")
    (tmp_path / "edited_parts").mkdir()
    (tmp_path / "edited_parts/__init__.py").touch()
    (tmp_path / "edited_parts/layers.py").write_text(
        "from torch import nn\nfrom .sizes import WIDTH\n"
        "def build(a, b): return nn.Sequential(nn.Linear(a, WIDTH), nn.Linear(WIDTH, b))\n"
    )
    (sizes := tmp_path / "edited_parts/sizes.py").write_text("WIDTH = 3")
    job = shapes_job(tmp_path) | {"model": {"factory": "edited_net:build", "import_path": str(tmp_path)}}
    with after_round(1, lambda: sizes.write_text("WIDTH = 4")), pytest.raises(shardfit.InputError, match="has changed"):
        train(job, on(cluster))
    wider = train(job, on(cluster))
    assert len(log_entries(job["store"], "start")) == 2
    assert load_file(f"{wider.model}/weights.safetensors")["own.0.head.0.bias"].shape == (4,)
