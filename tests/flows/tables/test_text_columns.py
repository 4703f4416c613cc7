import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from samples import interrupted_after_round, prepared, shapes, untrained, write
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import roc_auc_score
from table_jobs import exported, quick_job, reviews

import shardfit
from shardfit.learning.inputs.text_columns import text_names
from shardfit.learning.inputs.text_features import ngrams_of


def test_phrases_are_text_and_ids_and_names_stay_out(tmp_path):
    frame, numbers = reviews(150), np.arange(150)
    frame["ticket"] = [f"AB {number:05d} x{number}" for number in numbers]
    frame["name"] = [f"{chr(65 + number % 26)}ann {chr(65 + number // 26)}ell" for number in numbers]
    frame["remark"] = ["这件衣服很好看" + chr(0x4E00 + number) for number in numbers]
    for number, (named, texts) in enumerate([(None, ["remark", "review"]), ("name", ["name"]), ([], [])]):
        index = prepared(quick_job(frame, tmp_path / f"{number}.csv", text=named)).index()
        assert text_names(index.task.features) == texts and index.task.features.names == ["width"]
        assert "'ticket' is ignored" in " ".join(index.notices)


def test_a_text_is_scikit_learns_unit_vector_of_ngrams(tmp_path):
    frame = reviews(150).drop(columns="width")
    data = prepared(quick_job(frame, tmp_path / "a.csv", dev_fraction=0))
    network, (column,) = untrained(data).network, data.index().task.features.texts
    ngrams = ngrams_of(pa.chunked_array([frame.review.fillna("").tolist()])).to_pylist()
    oracle = TfidfVectorizer(analyzer=list, binary=True, use_idf=False, min_df=2).fit(ngrams)
    assert set(column.ngrams) == set(oracle.vocabulary_)
    layers, rows = network.layers_of("main").texts, data.load("train", 0)
    with torch.no_grad():
        expected = oracle.transform(ngrams)[:, [oracle.vocabulary_[each] for each in column.ngrams]]
        expected = expected @ layers.ngrams.normal_()[1:].numpy()
        np.testing.assert_allclose(layers.vectors(rows, network.shared), expected[rows["row"]].clip(0), atol=1e-5)


@pytest.mark.thorough
def test_a_champion_without_text_is_replaced_and_the_text_is_checked_from_then_on(prefect_url, tmp_path):
    frame = reviews(1200)
    job, later = quick_job(frame[:600], tmp_path / "a.csv", dev_fraction=0.3), frame[900:]
    blind = shardfit.retrain(job, ["tasks.main.text=[]"])
    assert "leans on the new column 'review'" in shardfit.retrain(job, ["retrain.warm_start=true"]).reason
    second = shardfit.retrain(job, ["retrain.warm_start=true"], accept_data=True)
    assert (blind.version, second.version) == (1, 2)
    model = shardfit.load(job)
    found = model.predict(later)
    auc = roc_auc_score(later.label, found.probability_yes)
    assert (
        model.evaluate(later)["auc"] == pytest.approx(auc) and auc > 0.93 > blind.metrics["main"]["dev"]["auc"] + 0.05
    )
    assert model.predict(later[7:8]).probability_yes.item() == found.probability_yes.iloc[7]
    np.testing.assert_allclose(exported(model, tmp_path).on_table(later)[:, 1], found.probability_yes, atol=1e-5)
    with pytest.raises(shardfit.InputError, match="lacks the column 'review'"):
        model.predict(later.drop(columns="review"))
    model.predict(later.assign(review=None))
    assert "the column 'review' was empty in" in model.faults[0]

    write(pd.concat([frame[:600], later.assign(review=later.review.str[::-1])]), tmp_path / "a.csv")
    with pytest.raises(shardfit.InputError, match="the column 'review' has other words"):
        shardfit.retrain(job)
    write(frame[:900], tmp_path / "a.csv")
    third = shardfit.retrain(job, ["retrain.warm_start=true", "training.max_epochs=1", "training.optimizer.lr=1e-6"])
    assert third.champion_on_new_rows["main"]["rows"] == 300 and third.challenger.metrics["main"]["dev"]["auc"] > 0.9


def test_a_run_with_texts_and_several_labels_resumes_to_the_same_weights(train, tmp_path):
    frame = reviews(200).drop(columns="width").replace({"label": {"yes": "kept,worn"}})
    job = quick_job(frame, tmp_path / "a.csv", epochs=2, type="multilabel") | {
        "parallel": {"replicas": 2, "shards_per_epoch": 2}
    }
    with interrupted_after_round(1):
        train(job)
    resumed, whole = train(job), train(job, f"store={tmp_path / 'other'}")
    assert (resumed.weights_sha256, resumed.metrics) == (whole.weights_sha256, whole.metrics)
    model = shardfit.load(whole.model)
    expected = model.predict(frame[:9]).filter(like="probability_")
    np.testing.assert_allclose(exported(model, tmp_path).on_table(frame[:9]), expected, atol=1e-5)


def test_a_pretrained_encoder_reads_the_text_columns(train, tmp_path, encoder):
    frame = shapes(40).assign(note=["flight to paris", "train seat"] * 20, title=["from", None] * 20)
    job = quick_job(frame, tmp_path / "a.csv", epochs=1, text=["note", "title"])
    model = shardfit.load(train(job, f"model.encoder.pretrained={encoder}").model)
    found = model.predict(frame[:2]).probability_big
    assert found[0] != model.predict(frame[:1].assign(note="via")).probability_big[0]
    np.testing.assert_allclose(exported(model, tmp_path).on_table(frame[1:2])[0, 0], found[1], atol=1e-5)
    with pytest.raises(shardfit.InputError, match="pretrained does nothing"):
        prepared(job, f"model.encoder.pretrained={encoder}", "tasks.main.text=null")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tasks.main.text=[reviews]", "text lists 'reviews', but the columns"),
        ("tasks.main.text=[label]", "which target names too"),
        ("tasks.main.text={a: b}", "Give a column's name, or a list of them"),
        ("model.encoder.rnn=gru", "does nothing for the text columns of a table"),
    ],
)
def test_bad_text_settings_are_refused(tmp_path, setting, message):
    with pytest.raises(shardfit.InputError, match=message):
        prepared(quick_job(reviews(20), tmp_path / "a.csv"), setting)
