"""Ordinary PyTorch trains through the builder as it would alone, or is refused."""

import copy
import operator
import random
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

from shardfit import FeedForward, InputError, load_config
from shardfit.learning.feed_forward.code_hash import CodeHash

pytestmark = pytest.mark.usefixtures("prefect_url")

INPUTS = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
LABELS = (INPUTS[:, 0] > 0).long()


def builder(module, inputs=INPUTS, targets=LABELS, replicas=2):
    ready = FeedForward.builder(module).set_train_data(inputs, targets).set_workers("inline")
    return ready.set_context(["cpu"] * replicas).set_num_epoch(2).set_batch_size(32)


def two_steps(module, optimizer, loss):
    for _ in range(2):
        optimizer.zero_grad()
        loss(module).backward()
        optimizer.step()
    return module.state_dict()


class Tags(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids).transpose(1, 2)


@pytest.mark.parametrize(
    ("padding", "loss"),
    [
        (0, nn.CrossEntropyLoss(ignore_index=0)),
        (255, nn.CrossEntropyLoss(torch.tensor([1.0, 8, 2, 4]), ignore_index=255)),
        (-100, lambda outputs, targets: functional.cross_entropy(outputs, targets)),
    ],
)
def test_padding_counts_nowhere_and_sparse_gradients_work(padding, loss):
    draws = np.random.default_rng(0)
    ids = torch.tensor(draws.integers(1, 10, (32, 6)) * (np.arange(6) < draws.integers(1, 7, (32, 1))))
    labels, plain = torch.where(ids > 0, ids % 3 + 1, padding), Tags(10, 4, sparse=True)
    job = builder(plain, ids, labels, replicas=4).set_eval_data(ids, labels).set_eval_metric(["accuracy", "top_2"])
    model = job.set_loss(loss).set_optimizer("sgd", lr=5).build()
    expected = two_steps(plain, torch.optim.SGD(plain.parameters(), 5), lambda module: loss(module(ids), labels))
    torch.testing.assert_close(model.module.state_dict(), expected)
    ranks = (plain(ids) > plain(ids).gather(1, labels.clamp(0, 3)[:, None])).sum(dim=1)[ids > 0]
    shares = {"accuracy": np.mean(ranks.numpy() < 1), "top_2": np.mean(ranks.numpy() < 2)}
    assert model.history[1] == pytest.approx({"loss": loss(plain(ids), labels).item(), **shares})


@pytest.mark.parametrize("kvstore", ["local", "average"])
def test_channels_last_equals_a_plain_loop(kvstore):
    images = torch.randn(32, 3, 3, 3)
    plain = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten()).to(memory_format=torch.channels_last)
    model = builder(lambda: copy.deepcopy(plain), images, replicas=1).set_kvstore(kvstore).set_optimizer("adam", lr=0.1)
    model = model.setup()
    # Only the function can hand the layout on to a worker.
    model._blueprint_now = lambda: model._blueprint
    optimizer = torch.optim.Adam(plain.parameters(), 0.1)
    fitted = model.fit().module.state_dict()
    torch.testing.assert_close(
        fitted, two_steps(plain, optimizer, lambda net: functional.cross_entropy(net(images), LABELS))
    )


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.mean, self.steps, self.rows = nn.Parameter(torch.zeros(()), requires_grad=False), 0, []

    def forward(self, rows):
        if self.training:
            self.mean.add_(1)
            self.steps, self.rows = self.steps + 1, self.rows + rows[:, 0].tolist()
        return super().forward(rows * random.random())


class Augmented(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, row):
        return INPUTS[row] + np.random.rand(), LABELS[row]


def test_augmentation_is_fresh_and_state_is_kept_and_both_repeat(tmp_path):
    job = builder(Stateful, Augmented(), None, replicas=1).set_batch_size(8)
    model, again = job.build(), job.build()
    assert model.result.weights_sha256 == again.result.weights_sha256 and model.result.model == ""
    module = FeedForward.load(model.save(tmp_path / "model"), Stateful).module
    assert (module.mean.item(), module.steps, len(set(module.rows))) == (8, 8, 64)


def test_an_edit_that_no_step_would_show_changes_the_hash():
    def code(chance=0.1, back=1, share=0.5):
        notebook = {"__name__": "a notebook", "torch": torch, "CHANCE": chance}
        exec(
            "def helper(x): return -x if torch.rand(()) < CHANCE else x\n"
            f"class Flip(torch.autograd.Function):\n  @staticmethod\n  def backward(_, g): return g * {back}\n"
            "class Net(torch.nn.Linear):\n  def forward(self, x): return Flip.apply(helper(x))",
            notebook,
        )
        torch.manual_seed(0)
        return CodeHash(notebook["Net"](4, 2), lambda outputs, _: outputs.mean() * share).hexdigest()

    assert code() == code() and len({code(), code(chance=0.2), code(back=-1), code(share=0.7)}) == 4


def test_an_edit_to_a_series_that_the_loss_reads_changes_the_hash():
    def code(values, index="ab"):
        weights = pd.Series(values, list(index))
        return CodeHash(lambda outputs, _: outputs.mean() * weights["a"]).hexdigest()

    assert code([1, 2]) == code([1, 2]) and len({code([1, 2]), code([3, 2]), code([1, 2], "ba")}) == 3


def test_a_part_takes_what_it_leaves_out_from_the_main_optimizer():
    parts = {"same": {"weight_decay": 0}, "other": {"name": "adam"}}
    training = {
        "optimizer": {"name": "sgd", "lr": 0.3, "momentum": 0.9, "weight_decay": 0.1},
        "parts": {name: {"parameters": name, "optimizer": own} for name, own in parts.items()},
    }
    tasks = {"main": {"type": "regression", "train": "a.csv", "target": "y"}}
    same, other = (
        each.optimizer
        for each in load_config({"name": "a", "tasks": tasks, "training": training}).training.parts.values()
    )
    assert (same.name, same.lr, same.momentum, same.weight_decay) == ("sgd", 0.3, 0.9, 0)
    assert (other.name, other.lr, other.weight_decay) == ("adam", None, None)


def test_what_would_train_as_something_else_is_refused():
    class Lightning(nn.Linear):
        def training_step(self, batch, number): ...

    class WarmUp(nn.Module):
        calls = 0

        def forward(self, outputs, targets):
            self.calls += 1
            return functional.cross_entropy(outputs, targets) * min(self.calls / 1000, 1)

    module = nn.Linear(4, 2)
    for job, message in [
        (builder(Lightning(4, 2)), "has training_step"),
        (builder(module).set_loss(WarmUp()), "a resumed run has another loss"),
        (builder(module).set_config({"compute.loaders": 2}), "loaders does nothing"),
        (builder(module).set_loss(lambda outputs, _: outputs.mean() + module.weight.norm()), "its own copy"),
        (builder(nn.Embedding(2, 4), (INPUTS > 0).long(), (INPUTS > 1).long()), "either of two dimensions"),
    ]:
        with pytest.raises(InputError, match=message):
            job.build()


def test_a_model_for_a_clusters_gpus_predicts_here(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    module = nn.Linear(4, 2)
    model = FeedForward.builder(module).set_context(["cuda"] * 2).set_workers("tls://127.0.0.1:1").set_store("s3://a")
    np.testing.assert_allclose(model.setup().predict(INPUTS), module(INPUTS).detach(), rtol=1e-5)


class Everyday(nn.Linear):
    """Each line is a habit of PyTorch code that a copy, or the end of a round, once lost or refused."""

    def __init__(self):
        super().__init__(4, 2)
        self.weight.register_hook(lambda gradient: gradient * self.mask)
        self.mask, self.bias.factor = torch.tensor([1.0, 0, 1, 0]), 2
        self.heat = self.first_heat = torch.ones(())
        self.centre, self.features = torch.zeros(2), []
        self.graph, self.lone = torch.eye(4).to_sparse_csr(), torch.ones(1, 3)[:, 0]

    def forward(self, rows):
        logits = super().forward((self.graph @ rows.T).T) * self.lone * self.bias.factor
        if self.training:
            self.heat, self.centre = self.heat / 2, (self.centre.detach() + logits.mean(dim=0)) / 2
        self.features, self.seen = [rows, logits], {"logits": logits, "shares": logits.detach().softmax(1)}
        return logits * self.heat * self.first_heat - self.centre


@pytest.mark.filterwarnings("ignore:Sparse")
def test_hooks_shared_tensors_and_kept_activations_equal_a_plain_loop(tmp_path):
    model, plain = builder(Everyday, replicas=1).set_optimizer("sgd", lr=1).setup(), Everyday()
    plain.load_state_dict(model.module.state_dict())
    two_steps(plain, torch.optim.SGD(plain.parameters(), 1), lambda net: functional.cross_entropy(net(INPUTS), LABELS))
    for each in (model.fit(), FeedForward.load(model.save(tmp_path / "model"), Everyday)):
        np.testing.assert_allclose(each.predict(INPUTS), plain.eval()(INPUTS).detach(), atol=1e-5)


def test_a_dataset_with_its_own_generator_is_refused():
    class Own(Augmented):
        draws = np.random.default_rng(0)

        def __getitem__(self, row):
            return INPUTS[row] + self.draws.random(), LABELS[row]

    with pytest.raises(InputError, match="rows differ each time"):
        builder(nn.Linear(4, 2), Own(), None).build()


def test_classes_that_can_only_lie_second_are_not_in_doubt():
    masks = (INPUTS.view(32, 2, 2) > 0).long().repeat(1, 1, 2)
    assert builder(nn.Conv2d(1, 4, 1), masks[:, None].float(), masks, replicas=1).set_num_epoch(1).build().epoch == 1


@dataclass(slots=True)
class Slotted:
    rate: float


def hooked(factor):
    (weight := nn.Parameter(torch.ones(1))).register_hook(lambda gradient: gradient * factor)
    return weight


@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        hooked,
        np.random.RandomState,
        random.Random,
        operator.itemgetter,
        lambda number: torch.Generator().manual_seed(number),
        lambda number: cached_property(lambda _: number),
        lambda number: [functional.relu, functional.silu, (functional.relu, functional.silu)[number]],
        lambda number: np.ones([(1, 4), (4, 1)][number]),
        lambda number: torch.tensor(number).mul,
    ],
)
def test_an_edit_to_any_kind_of_value_changes_the_hash(make):
    first, again, other = (CodeHash(make(number)).hexdigest() for number in (0, 0, 1))
    assert first == again != other


def test_the_global_generators_and_namesakes_of_attributes_leave_the_hash_alone():
    def code():
        script = {"__name__": "a script", "start": random.random() + np.random.rand()}
        exec("from random import random, choice\nfrom numpy.random import rand", script)
        return CodeHash(eval("lambda self: (self.start, random, choice, rand)", script)).hexdigest()

    assert code() == code()
