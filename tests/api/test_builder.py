"""FeedForward's setters, each through the flow or against what it must change."""

import copy
import logging
import os
import runpy
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from samples import log_entries
from sklearn import metrics as sklearn
from torch import nn

import shardfit
from shardfit import Checkpoint, FeedForward, InputError, KVStore, Mixed, Normal, Speedometer, Uniform, Xavier
from shardfit.learning.modules.built import Built
from shardfit.storage.runs.run import open_run

pytestmark = pytest.mark.usefixtures("prefect_url")

INPUTS = np.random.default_rng(0).normal(size=(48, 1, 2, 2))
LABELS = (INPUTS[:, 0, 0, 0] > 0).astype(int) + (INPUTS[:, 0, 1, 1] > 0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def normalised():
    return nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(4, 3))


def builder(module=None):
    ready = FeedForward.builder(module or network()).set_train_data(INPUTS, LABELS)
    return ready.set_workers("inline").set_context(["cpu"] * 2).set_num_epoch(2).set_batch_size(16)


def test_whole_batches_equal_a_plain_loop_and_scikit_learns_metrics():
    given = network()
    plain, loss = copy.deepcopy(given), nn.CrossEntropyLoss(label_smoothing=0.2)

    def spread(outputs, targets):
        return outputs.std(dim=1).mean()

    model = (
        builder(given)
        .set_context(["cpu"] * 3)
        .set_work_load_list([1, 2, 5])
        .set_batch_size(48)
        .set_begin_epoch(5)
        .set_num_epoch(9)
        .set_loss(loss)
        .set_optimizer({"1": {"name": "sgd", "lr": 0.5}, "3": {"name": "adam"}}, weight_decay=0.1)
        .set_eval_data(INPUTS[:30], LABELS[:30])
        .set_eval_metric(["accuracy", "f1", "top_2", "perplexity", spread])
        .build()
    )
    inputs, labels = torch.tensor(INPUTS).float(), torch.tensor(LABELS)
    optimizers = [
        torch.optim.SGD(plain[1].parameters(), 0.5, weight_decay=0.1),
        torch.optim.Adam(plain[3].parameters(), weight_decay=0.1),
    ]
    for _ in range(4):
        plain.zero_grad()
        loss(plain(inputs), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(model.module.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)
    torch.testing.assert_close(given.state_dict(), network().state_dict(), rtol=0, atol=0)
    outputs, truth = torch.from_numpy(model.predict(INPUTS[:30])), LABELS[:30]
    assert list(model.history) == [5, 6, 7, 8] and model.epoch == 9
    assert model.history[8] == pytest.approx(
        {
            "loss": loss(outputs, labels[:30]).item(),
            "accuracy": sklearn.accuracy_score(truth, outputs.argmax(1)),
            "f1": sklearn.f1_score(truth, outputs.argmax(1), average="macro"),
            "top_2": sklearn.top_k_accuracy_score(truth, outputs, k=2),
            "perplexity": np.exp(sklearn.log_loss(truth, outputs.double().softmax(1))),
            "spread": spread(outputs, None).item(),
        }
    )


def test_amounts_with_a_batch_split_as_mxnet_splits_it(tmp_path):
    targets = (INPUTS.sum((1, 2, 3)) * 10).round().astype(int)
    model = (
        builder(nn.Sequential(nn.Flatten(), nn.Linear(4, 1)))
        .set_train_data(INPUTS, targets)
        .set_eval_data(INPUTS, targets)
        .set_eval_metric(["mse", "mae"])
        .set_context(["cpu"] * 4)
        .set_batch_size(10)
        .set_epoch_size(7)
        .set_optimizer("sgd", learning_rate=0.2)
        .set_store(tmp_path)
    )
    logger, lines = logging.Logger("lines"), []
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    model = model.set_logger(logger).build()
    predicted = model.predict(INPUTS)[:, 0]
    assert "batch size 3+3+3+1" in lines[3] and lines[-1].startswith("epoch 1  loss") and "eval mae" in lines[-1]
    assert [each["examples"] for each in log_entries(tmp_path, "round")] == [{"main": 70}] * 2
    assert model.history[1]["mae"] == pytest.approx(sklearn.mean_absolute_error(targets, predicted), rel=1e-5)
    assert model.history[1]["mse"] == pytest.approx(sklearn.mean_squared_error(targets, predicted), rel=1e-5)
    assert model.history[1]["mse"] < targets.var() / 100


def test_callbacks_run_here_and_checkpoints_load(cluster, tmp_path, capsys):
    batches, epochs = [], []
    model = (
        builder(normalised)
        .set_workers(cluster.scheduler_address)
        .set_store(tmp_path / "store")
        .set_num_epoch(4)
        .set_batch_end_callback([lambda *call: batches.append(call), Speedometer(frequent=2)])
        .set_epoch_end_callback([lambda *call: epochs.append(call), Checkpoint(tmp_path / "net", period=2)])
        .build()
    )
    rounds = log_entries(tmp_path / "store", "round")
    assert [(epoch, batch, each.rows) for epoch, batch, each in batches] == [
        (epoch, batch, 16 * batch) for epoch in range(4) for batch in (1, 2, 3)
    ]
    assert batches[2][2]["loss"] == pytest.approx(rounds[0]["loss"]) and set(batches[2][2]) == {"loss", "accuracy"}
    assert batches[2][2].seconds == pytest.approx(rounds[0]["seconds"])
    assert rounds[0]["route"] == ("shared memory" if hasattr(os, "memfd_create") else "gloo")
    speed = 32 / batches[1][2].seconds
    assert f"epoch 0  batch 2  {speed:,.0f} rows/s  loss {batches[1][2]['loss']:.4f}" in capsys.readouterr().err
    assert [epoch for epoch, *_ in epochs] == [0, 1, 2, 3]
    torch.testing.assert_close(epochs[3][2:], (model.arg_params, model.aux_params))
    assert model.aux_params["0.num_batches_tracked"] == 12
    assert sorted(path.name for path in tmp_path.glob("net*")) == ["net-0002", "net-0004"]
    halfway = FeedForward.load(tmp_path / "net", normalised, epoch=2)
    torch.testing.assert_close((halfway.arg_params, halfway.aux_params), epochs[1][2:])
    inline = builder(normalised).set_num_epoch(4).build()
    assert inline.result.weights_sha256 == model.result.weights_sha256
    assert builder(normalised).set_num_epoch(4).set_seed(1).build().result.weights_sha256 != model.result.weights_sha256


def test_a_run_resumes_from_its_store(tmp_path):
    def fail_after_the_first(epoch, *_):
        raise KeyError(epoch)

    job, seen = builder(normalised).set_kvstore("diloco"), []
    clean = job.build()
    with pytest.raises(KeyError):
        job.set_store(tmp_path).set_epoch_end_callback(fail_after_the_first).build()
    resumed = job.set_epoch_end_callback(lambda epoch, *_: seen.append(epoch)).build()
    assert seen == [1] and resumed.result.weights_sha256 == clean.result.weights_sha256
    with pytest.raises(InputError, match=r"FeedForward\.load"):
        shardfit.load(resumed.result.model)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out, self.lock = nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 5), threading.Lock()
        self.out.weight, self.out.bias.requires_grad = self.words.weight, False

    def forward(self, ids):
        with self.lock:
            return self.out(self.words(ids)).transpose(1, 2)


def test_ids_a_label_per_position_and_tied_weights_through_setup_fit_save_and_load(tmp_path):
    ids, given = np.random.default_rng(0).integers(1, 5, (32, 3)).astype(np.uint8), Tied()
    model = FeedForward.builder(given).set_workers("inline").set_initializer(Normal(0.5)).set_optimizer("adam", lr=0.3)
    model = model.setup()
    assert model.result is None and not model.module.words.weight[0].any()
    assert model.fit(ids, 5 - ids, num_epoch=1) is model and model.module.out.weight is model.module.words.weight
    assert torch.equal(model.module.out.bias, given.out.bias) and model.epoch == 1
    loaded = FeedForward.load(model.save(tmp_path / "tied"), Tied)
    assert np.array_equal(loaded.predict(ids), model.predict(ids)) and loaded.epoch == 1
    assert sorted(path.name for path in (tmp_path / "tied").iterdir()) == ["module.json", "weights.safetensors"]
    with pytest.raises(InputError, match="do not fit"):
        FeedForward.load(tmp_path / "tied", network())


def test_a_class_goes_on_seeing_its_globals():
    notebook = {"__name__": "a notebook", "nn": nn}
    exec("class Net(nn.Linear):\n  def forward(self, x): return super().forward(x.flatten(1)) * SCALE", notebook)
    for notebook["SCALE"] in (1, 0):
        model = builder(notebook["Net"](4, 3)).set_num_epoch(1).build()
        assert type(model.module) is notebook["Net"] and model.predict(INPUTS).any() == notebook["SCALE"]


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.body, self.head = torch.randn(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.register_buffer("shift", torch.randn(4), persistent=False)

    def forward(self, rows):
        return self.head(self.body(rows.flatten(1) @ self.mix + self.shift)).squeeze()


def test_load_freeze_and_train_on(tmp_path):
    flags = LABELS > 0
    job = builder(Projected).set_train_data(INPUTS, flags).set_eval_data(INPUTS, flags).set_seed(3)
    first = job.set_loss(nn.BCEWithLogitsLoss()).set_eval_metric(["accuracy", "auc"]).build()
    logits, folder = first.predict(INPUTS), first.save(tmp_path / "first")
    assert first.history[1]["accuracy"] == sklearn.accuracy_score(flags, logits > 0)
    assert first.history[1]["auc"] == pytest.approx(sklearn.roc_auc_score(flags, logits))
    loaded = FeedForward.load(folder, Projected)
    np.testing.assert_allclose(loaded.predict(INPUTS[:1]), logits[:1], rtol=1e-5)
    with pytest.raises(InputError, match="a loss of your own"):
        loaded.fit(INPUTS, flags)

    tuned = job.setup().restore(folder)
    tuned.module.body.requires_grad_(False)
    tuned.module.head = nn.Sequential(nn.Tanh(), nn.Linear(4, 1))
    before = tuned.arg_params["head.1.weight"].clone()
    assert list(tuned.fit().fit(num_epoch=5).history) == [2, 3, 4] and tuned.epoch == 5
    assert torch.equal(tuned.module.body.weight, first.module.body.weight)
    assert not torch.equal(tuned.arg_params["head.1.weight"], before)


def test_a_module_that_cannot_be_pickled_is_built_by_its_function():
    def normed():
        return nn.Sequential(nn.Flatten(), nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)))

    one_hot = np.eye(3)[LABELS]
    job = builder(normed).set_train_data(INPUTS, one_hot).set_eval_data(INPUTS, one_hot).set_num_epoch(1)
    model = job.set_loss(nn.CrossEntropyLoss()).build()
    assert model.history[0]["accuracy"] == sklearn.accuracy_score(LABELS, model.predict(INPUTS).argmax(1))
    model.module[1].bias.requires_grad = False
    with pytest.raises(InputError, match="cannot be sent to a worker"):
        model.fit()


class Stop(Exception):
    pass


@pytest.fixture
def recipe_of(monkeypatch):
    """What a builder would hand to the flow."""

    def stop(config):
        raise Stop(config.recipe)

    def take(job):
        with pytest.raises(Stop) as stopped:
            job.build()
        return stopped.value.args[0]

    monkeypatch.setattr("shardfit.builder.fitting.train", stop)
    return take


@pytest.mark.parametrize(
    ("kvstore", "sync", "route"),
    [
        ("local", "allreduce", "auto"),
        ("local_update_cpu", "allreduce", "gloo"),
        ("local_allreduce_cpu", "allreduce", "gloo"),
        ("local_allreduce_device", "allreduce", "direct"),
        ("dist_sync", "allreduce", "auto"),
        ("dist_async", "async", "auto"),
        ("elastic", "elastic", "auto"),
    ],
)
def test_kvstores(recipe_of, kvstore, sync, route):
    config = recipe_of(builder().set_kvstore(kvstore)).config
    assert (config.parallel.sync, config.compute.route) == (sync, route)


def test_a_kvstore_object_wins_and_the_other_settings_reach_the_config(recipe_of):
    job = builder().set_kvstore(KVStore("diloco", outer_lr=0.5)).set_kvstore("dist_async").set_workers(3)
    config = recipe_of(job.set_config({"training.clip_norm": 2}).set_config({"name": "mine"})).config
    assert (config.parallel.sync, config.parallel.outer_lr, config.compute.workers) == ("diloco", 0.5, 3)
    assert (config.training.clip_norm, config.name, config.compute.device) == (2, "mine", "cpu")
    gpus = FeedForward.builder(network()).set_context(["cuda:2", "cuda:0"]).setup()._choices.config().compute
    assert (gpus.device, gpus.gpus) == ("cuda", (2, 0))


NET = """
import torch
SCALE = {scale}
class Net(torch.nn.Linear):
    def forward(self, rows):
        return super().forward(rows.flatten(1)) * (SCALE if len(rows) < 9 else {rare})
def build():
    return Net(4, 3)
"""


def test_any_edit_starts_a_new_run(recipe_of, tmp_path):
    def run_of(change=lambda job: job, scale=1, rare=1):
        (tmp_path / "net.py").write_text(NET.format(scale=scale, rare=rare))
        code = runpy.run_path(str(tmp_path / "net.py"))
        recipe = recipe_of(change(builder(code["build"])).set_store(tmp_path))
        return open_run(recipe.config, {"main": recipe.data()["main"].fingerprint}, recipe.kind.maker.described()).name

    def weighted(*weights):
        return lambda job: job.set_loss(nn.CrossEntropyLoss(torch.tensor(weights)))

    assert run_of() == run_of()
    others = [
        run_of(),
        run_of(scale=2),
        run_of(rare=2),
        run_of(weighted(1.0, 1.0, 2.0)),
        run_of(weighted(1.0, 1.0, 3.0)),
        run_of(lambda job: job.set_arg_params({"bias": [0, 0, 0]})),
        run_of(lambda job: job.set_train_data(INPUTS, 2 - LABELS)),
        run_of(lambda job: job.set_eval_metric("f1")),
    ]
    assert len(set(others)) == len(others)


@pytest.mark.parametrize(
    ("initializer", "deviation", "bound"),
    [
        (Uniform(0.3), 0.3 / 3**0.5, 0.3),
        (Normal(0.2), 0.2, None),
        (Xavier(), (1 / 250) ** 0.5, (3 / 250) ** 0.5),
        (Xavier("gaussian", "in", 2), (2 / 400) ** 0.5, None),
        (Xavier(factor_type="out"), (1 / 100) ** 0.5, (3 / 100) ** 0.5),
        (Mixed({"1": Uniform(9), r"0\.": Normal(0.5), ".*": Uniform(9)}), 0.5, None),
    ],
)
def test_initializers(initializer, deviation, bound):
    job = FeedForward.builder(nn.Sequential(nn.Conv1d(100, 100, 4), nn.BatchNorm1d(100))).set_initializer(initializer)
    drawn = job.setup().arg_params
    assert drawn["0.weight"].std().item() == pytest.approx(deviation, rel=0.02)
    assert drawn["0.weight"].max() > 3 * deviation if bound is None else drawn["0.weight"].abs().max() <= bound
    assert not drawn["0.bias"].any() and (drawn["1.weight"] == 1).all()
    assert torch.equal(job.setup().arg_params["0.weight"], drawn["0.weight"])


def test_given_parameters_and_buffers_win_over_the_initializer(recipe_of, tmp_path):
    job = builder(normalised).set_initializer(Uniform(0.01)).set_allow_extra_params(True).set_store(tmp_path)
    job.set_arg_params({"3.bias": np.array([1.0, 2, 3]), "gone": 0}).set_aux_params({"0.running_mean": [7.0]})
    start = recipe_of(job).kind.maker.build(Built()).module.state_dict()
    assert (
        start["3.bias"].tolist() == [1, 2, 3] and start["0.running_mean"] == 7 and start["3.weight"].abs().max() < 0.01
    )


MISTAKES = {
    "no data to train on. Call set_train_data": lambda: FeedForward.builder(network()),
    r"set_work_load_list: .*work_load is \[1.0\], but replicas is 2": lambda: builder().set_work_load_list([1]),
    "set_arg_params has '1.wieght', which the module lacks. Did you": lambda: builder().set_arg_params({"1.wieght": 0}),
    r"set_aux_params has '0.running_var' in the shape \(2,\)": lambda: builder(normalised).set_aux_params(
        {"0.running_var": [1, 1]}
    ),
    "set_optimizer leaves a gap: no optimizer has '3.weight'": lambda: builder().set_optimizer({"1": {"lr": 1}}),
    "set_optimizer: training.optimizer.lr is -1": lambda: builder().set_optimizer("sgd", lr=-1),
    "set_batch_size: training.total_batch_size is 0": lambda: builder().set_batch_size(0),
    "num_epoch is 2, but training begins at epoch 2": lambda: builder().set_begin_epoch(2),
    "set_context has 'gpu'": lambda: builder().set_context("gpu"),
    "kvstore is 'dist_snyc'. Did you mean 'dist_sync'": lambda: builder().set_kvstore("dist_snyc"),
    "call set_store": lambda: builder().set_workers("tcp://127.0.0.1:1"),
    "set_eval_metric has 'rmse'": lambda: builder().set_eval_metric("rmse"),
    "none of '3' matches '1.weight'": lambda: builder().set_initializer(Mixed({"3": Normal()})),
    "set_eval_data has targets from 1 to 3, but the module has 3": lambda: builder().set_eval_data(INPUTS, LABELS + 1),
    "patience does nothing": lambda: builder().set_config({"training.patience": 1}),
    "Call it like set_optimizer": lambda: builder().set_optimizer({"name": "sgd"}),
    "set_initializer failed on '1.weight'": lambda: builder().set_initializer(nn.init.xavier_uniform_),
    "function for the module failed": lambda: builder(nn.Linear),
    "set_logger has": lambda: builder().set_logger(print),
    "It must take epoch, module, ": lambda: builder().set_epoch_end_callback(lambda epoch: None),
    "a step of one row": lambda: builder(network().append(nn.BatchNorm1d(3))).set_batch_size(2),
    "ends in a softmax": lambda: builder(network().append(nn.Softmax(dim=1))),
    "reduction is 'sum'": lambda: builder().set_loss(nn.CrossEntropyLoss(reduction="sum")),
    "The loss failed": lambda: builder().set_loss(lambda outputs, targets: outputs),
    r"module failed on inputs of the shape \(4, 1, 2, 2\)": lambda: builder(nn.Linear(9, 3)),
    r"Call \.float": lambda: builder(network().double()),
    "partitions is 99, but the model has only 67": lambda: builder().set_config({"parallel.partitions": 99}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_before_training(message, tmp_path, monkeypatch):
    monkeypatch.setattr("shardfit.flows.training.epochs._Epochs", None)
    with pytest.raises(InputError, match=message):
        MISTAKES[message]().build()


SCRIPT = """
import numpy, torch, shardfit
class Net(torch.nn.Linear):
    def forward(self, rows):
        return super().forward(rows.square())
rows = numpy.linspace(-2, 2, 64)[:, None]
job = shardfit.FeedForward.builder(Net(1, 1)).set_train_data(rows, 3 * rows**2).set_optimizer("sgd", lr=0.1)
model = job.set_batch_size(4).set_context("cpu").set_num_epoch(3).build()
print(round(model.predict([[1.0]]).item()))
"""


@pytest.mark.thorough
def test_a_class_that_has_no_file_reaches_a_worker(prefect_url, monkeypatch, tmp_path):
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    done = subprocess.run([sys.executable, "-"], input=SCRIPT, capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout == "3\n", done.stderr
    assert len(done.stderr.splitlines()) == 7 and not list(tmp_path.iterdir())
