import hashlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import said, settings_for, shapes, shapes_job, write
from sklearn import metrics as oracle

import shardfit

FAST = "training.optimizer.lr=0.01"
NEW = shapes(300, seed=1)


@pytest.fixture(scope="module")
def result(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    return train(shapes_job(folder, test=str(write(NEW, folder / "test.csv"))), FAST)


@pytest.fixture(scope="module")
def model(result):
    return shardfit.load(result.model)


def test_reported_class_metrics_equal_scikit_learn_on_the_predictions(result, model):
    rows = model.predict(NEW)
    expected = {
        "loss": oracle.log_loss(rows.label, rows[["probability_big", "probability_small"]]),
        "accuracy": oracle.accuracy_score(rows.label, rows.prediction),
        "f1": oracle.f1_score(rows.label, rows.prediction, average="macro"),
        "auc": oracle.roc_auc_score(rows.label, rows.probability_small),
        # Neither class is rare, so the second is the positive one.
        "precision": oracle.precision_score(rows.label, rows.prediction, pos_label="small"),
        "recall": oracle.recall_score(rows.label, rows.prediction, pos_label="small"),
        "average_precision": oracle.average_precision_score(rows.label, rows.probability_small, pos_label="small"),
    }
    assert expected["accuracy"] > 0.85
    assert result.metrics["main"]["test"] == pytest.approx(expected, abs=1e-12)
    assert model.evaluate(NEW) == pytest.approx(expected, abs=1e-12)


def test_reported_number_metrics_equal_scikit_learn_on_the_predictions(train, tmp_path):
    files = {"test": str(write(NEW, tmp_path / "test.csv")), "ignore": "label"}
    job = settings_for(str(write(shapes(1000), tmp_path / "a.csv")), "price", type="regression", **files)
    result = train(job, FAST)
    rows = shardfit.load(result.model).predict(NEW)
    expected = {
        "loss": oracle.mean_squared_error(rows.price, rows.prediction),
        "rmse": oracle.root_mean_squared_error(rows.price, rows.prediction),
        "mae": oracle.mean_absolute_error(rows.price, rows.prediction),
        "r2": oracle.r2_score(rows.price, rows.prediction),
    }
    assert expected["r2"] > 0.8
    assert result.metrics["main"]["test"] == pytest.approx(expected, rel=1e-12)


def test_rows_keep_their_order_index_and_columns(model):
    frame = NEW.sample(frac=1, random_state=0).drop(columns="label").assign(extra=object())
    rows = model.predict(frame)
    pd.testing.assert_frame_equal(rows[frame.columns], frame)
    assert list(rows.columns[len(frame.columns) :]) == ["prediction", "probability_big", "probability_small"]
    pd.testing.assert_series_equal(rows.prediction.sort_index(), model.predict(NEW).prediction)


def test_an_empty_frame(model):
    assert list(model.predict(NEW[:0]).columns) == list(model.predict(NEW).columns)


def test_33_rows_in_batches_of_32_and_a_row_alone_equals_the_row_in_a_batch(train, tmp_path):
    result = train(shapes_job(tmp_path, rows=33, dev_fraction=0), "training.batch_size=32", "parallel.replicas=1")
    model = shardfit.load(result.model)
    alone = pd.concat(model.predict(NEW[row : row + 1]) for row in range(0, 300, 13))
    assert result.rows == {"main": 33}
    pd.testing.assert_frame_equal(alone, model.predict(NEW)[::13], rtol=0, atol=1e-7, check_index_type=False)


def test_an_unseen_category_gives_finite_output_and_a_count(model, caplog):
    rows = model.predict(NEW[:5].assign(colour=["green", "red", "green", "blue", None]))
    assert np.isfinite(rows.probability_big).all()
    assert "3 rows had a value of 'colour' that training never saw" in caplog.text


def test_an_unseen_dev_label_is_a_miss_and_is_reported(train, tmp_path):
    dev = NEW.assign(label=["huge", "huge", "tiny", *NEW.label[3:]])
    result = train(shapes_job(tmp_path, dev=str(write(dev, tmp_path / "dev.csv"))), FAST)
    rows, reported = shardfit.load(result.model).predict(dev), result.metrics["main"]["dev"]
    assert "In dev, 3 rows had a label that training never saw, such as 'huge', 'tiny'" in said(train)
    assert reported["accuracy"] == oracle.accuracy_score(rows.label, rows.prediction)
    assert reported["f1"] == pytest.approx(oracle.f1_score(rows.label, rows.prediction, average="macro"))


def test_nulls_of_every_type_and_a_constant_column(train, tmp_path):
    frame, gaps = shapes(300).drop(columns="price"), np.arange(300) % 5 == 0
    frame = frame.assign(
        colour=frame.colour.mask(gaps).astype("category"),
        count=pd.Series(np.arange(300) % 7, dtype="Int64").mask(gaps),
        flag=pd.Series(np.arange(300) % 2 == 0, dtype="boolean").mask(gaps),
        mass=frame.mass.mask(gaps),
        constant=0.1,
    )
    result = train(settings_for(str(write(frame, tmp_path / "a.parquet"))), "model.numeric=standard")
    model = shardfit.load(result.model)
    expected = model.predict(frame).probability_big
    assert np.isfinite([result.metrics["main"]["dev"]["loss"], *expected]).all()
    # What fills a gap comes with the model, not from the rows at hand, and a constant has no say.
    others = [
        frame[gaps],
        frame.assign(constant=1e6),
        pd.read_csv(write(frame, tmp_path / "a.csv")),
        frame.astype(object),
    ]
    for other in others:
        np.testing.assert_allclose(model.predict(other).probability_big, expected[other.index], atol=1e-7)


@pytest.mark.parametrize("labels", [[3, 10], [False, True], ["007", "7"], [0.0, 1.0]], ids=str)
def test_predictions_compare_equal_to_the_frames_labels(train, tmp_path, labels):
    frame = NEW.assign(label=NEW.label.map(dict(zip(["big", "small"], labels, strict=True))))
    model = shardfit.load(train(settings_for(str(write(frame, tmp_path / "a.csv"))), FAST).model)
    assert (model.predict(frame).prediction == frame.label).mean() == model.evaluate(frame)["accuracy"] > 0.8


def test_a_column_that_a_prediction_would_replace_is_kept(model):
    rows = model.predict(NEW.assign(prediction="mine"))
    assert set(rows.input_prediction) == {"mine"} and set(rows.prediction) == {"big", "small"}


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (NEW.rename(columns={"mass": "mas"}), "lacks the column 'mass'. Did you mean 'mas'"),
        (NEW[:2].assign(mass=[1, "heavy"]), "position 1: the column 'mass' needs numbers, but 'heavy'"),
        (NEW.to_numpy(), "Expected a pandas DataFrame"),
    ],
)
def test_rows_that_the_model_cannot_read(model, frame, message):
    with pytest.raises(shardfit.InputError, match=message):
        model.predict(frame)


def test_the_folder_alone_is_the_model_and_damage_is_noticed(result, model, tmp_path):
    folder = Path(shutil.copytree(result.model, tmp_path / "copy"))
    weights = folder / "weights.safetensors"
    assert sorted(path.name for path in folder.iterdir()) == ["model.json", "profiles.json", "weights.safetensors"]
    assert hashlib.sha256(weights.read_bytes()).hexdigest() == result.weights_sha256
    pd.testing.assert_frame_equal(shardfit.load(folder).predict(NEW), model.predict(NEW))
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(shardfit.StoreError, match="does not match its hash"):
        shardfit.load(folder)
