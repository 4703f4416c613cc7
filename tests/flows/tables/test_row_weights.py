import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from samples import prepared, shapes, stacked, write
from sklearn import metrics as oracle
from table_jobs import quick_job

import shardfit
from shardfit.learning.metrics.classes import ClassTally
from shardfit.learning.metrics.numbers import NumberTally


def weighted(rows, seed=0):
    return shapes(rows, seed).assign(w=np.random.default_rng(seed).choice([0, 0.5, 1, 20], rows))


def test_weighted_metrics_equal_scikit_learn_however_the_rows_are_cut():
    random = np.random.default_rng(0)
    chances, labels, weights = random.integers(1, 9, 90) / 9, random.integers(2, size=90), random.exponential(size=90)
    both, by = np.column_stack([1 - chances, chances]), {"sample_weight": weights}
    found = ClassTally.of(both[:7], labels[:7], weights[:7]) + ClassTally.of(both[7:], labels[7:], weights[7:])
    expected = {
        "loss": oracle.log_loss(labels, both, **by),
        "accuracy": oracle.accuracy_score(labels, chances > 0.5, **by),
        "f1": oracle.f1_score(labels, chances > 0.5, average="macro", **by),
        "auc": oracle.roc_auc_score(labels, chances, **by),
    }
    assert {name: found.metrics()[name] for name in expected} == pytest.approx(expected)
    assert found.score() == pytest.approx(oracle.r2_score(labels, chances, **by))
    numbers = NumberTally.of(chances, labels + 0.0, 0.3, weights).metrics()
    assert numbers["mae"] == pytest.approx(oracle.mean_absolute_error(labels, chances, **by))
    assert numbers["r2"] == pytest.approx(oracle.r2_score(labels, chances, **by))
    assert found.effective_rows == pytest.approx(weights.sum() ** 2 / (weights**2).sum())


@pytest.mark.parametrize("sync", ["average", "allreduce"])
def test_a_step_on_three_replicas_equals_a_plain_one_on_the_weighted_mean(train, tmp_path, sync):
    frame = weighted(61).drop(columns="price")
    job = quick_job(frame, tmp_path / "a.csv", row_weight="w", dev_fraction=0) | {
        "model": {"hidden": [4], "dropout": 0},
        "training": {"max_epochs": 1, "batch_size": 64, "optimizer": {"name": "sgd", "lr": 0.5, "momentum": 0}},
        "parallel": {"replicas": 3, "shards_per_epoch": 3, "sync": sync},
    }
    network, data = shardfit.TaskManager(job)._network, prepared(job)
    rows = {name: stacked(data, "train", name) for name in ("numbers", "ranks", "categories", "target", "row")}
    weights = torch.tensor(frame.w.to_numpy())[rows["row"]]
    losses = torch.nn.functional.cross_entropy(network("main", rows), rows["target"], reduction="none")
    ((losses * weights).sum() / weights.sum()).backward()
    found = load_file(f"{train(job).model}/weights.safetensors")
    for name, parameter in network.named_parameters():
        torch.testing.assert_close(found[name], parameter.detach() - 0.5 * parameter.grad)


def test_retrain_and_evaluate_weigh_the_rows(prefect_url, tmp_path, caplog):
    frame = weighted(900).drop(columns="label")
    # Only the weights keep these rows from pulling the model away.
    frame.loc[frame.w == 0, "price"] *= 1000
    job = quick_job(frame[:600], tmp_path / "a.csv", "price", type="regression", row_weight="w")
    assert shardfit.retrain(job).decision == "promoted"
    model, later = shardfit.load(job), frame[600:]
    predicted = model.predict(later.drop(columns="w")).prediction
    rmse = oracle.root_mean_squared_error(later.price, predicted, sample_weight=later.w)
    assert model.evaluate(later)["rmse"] == pytest.approx(rmse) and rmse < 45
    assert model.evaluate(later.drop(columns="w"))["rmse"] > 100 and "all rows count equally" in caplog.text
    write(frame.assign(w=frame.w * np.where(frame.index < 600, 1, 1000)), tmp_path / "a.csv")
    with pytest.raises(shardfit.InputError, match="the column 'w' lay between 0 and 20"):
        shardfit.retrain(job)
    write(frame, tmp_path / "a.csv")
    assert shardfit.retrain(job).champion_on_new_rows["main"]["rmse"] == pytest.approx(rmse)


@pytest.mark.parametrize(
    ("weights", "task", "message"),
    [
        ([1, -2], {}, "line 3: the column 'w' needs row weights, but '-2' is negative"),
        ([1, None], {}, "line 3: the row weight 'w' has no value"),
        ([1, "heavy"], {}, "'heavy' is not a plain number"),
        ([1, np.inf], {}, "infinite or too large"),
        ([0, 0], {}, "the row weight 'w' is 0 in every row"),
        ([1, 1], {"row_weight": "v"}, "row_weight is 'v', but the columns"),
        ([1, 1], {"row_weight": "label"}, "which target names too"),
        ([1, 1], {"loss": "torch.nn.functional:cross_entropy"}, "rows cannot be weighted"),
    ],
)
def test_bad_weights_are_refused(tmp_path, weights, task, message):
    frame = shapes(40).assign(w=np.array(weights * 20, dtype=object))
    with pytest.raises(shardfit.InputError, match=message):
        prepared(quick_job(frame, tmp_path / "a.csv", **{"row_weight": "w"} | task))
