from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from corpus import as_frame, requests, text_job
from onnx_caller import Exported
from samples import Project, settings_for, shapes, write

import shardfit

SENTENCES = requests(12, seed=5)
ODD_TEXTS = ["", "  BOOK, it's Zürich-bound!", "x" * 60, " ".join(chain(*(each.words for each in SENTENCES)))]


def exported(result, task, folder):
    model = shardfit.load(result.model)
    shardfit.export_onnx(model, folder / f"{task}.onnx", task)
    return model, Exported(folder / f"{task}.onnx")


def assert_same_probabilities(found, predicted, labels):
    expected = predicted[[f"probability_{label}" for label in labels]]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def assert_same_on_texts(model, graph):
    frame = pd.DataFrame({"message": [*as_frame(SENTENCES).message, *ODD_TEXTS]})
    found = list(map(graph.on_text, frame.message))
    assert_same_probabilities(found, model.predict(frame, "intent"), graph.output["labels"])


def assert_same_on_tokens(model, graph, task):
    rows = [(each.words, [token[4] for token in each.tokens]) for each in SENTENCES]
    rows += [(["Zürich"], [-1]), (ODD_TEXTS[-1].split(), [0] * len(ODD_TEXTS[-1].split()))]
    predicted = model.predict(pd.DataFrame(rows, columns=["tokens", "heads"]), task).prediction
    assert [graph.on_tokens(*row) for row in rows] == list(map(list, predicted))


def test_tables_with_gaps_and_new_categories(train, cli, tmp_path):
    frame = shapes(500)
    frame.loc[::7, "mass"], frame.loc[::11, "colour"] = np.nan, None
    job = settings_for(str(write(frame, tmp_path / "a.csv")), ignore=["price"])
    job["tasks"]["price"] = job["tasks"]["main"] | {"type": "regression", "target": "price", "ignore": ["label"]}
    result = train(job)
    new = shapes(60, seed=1)
    new.loc[::5, "width"], new.loc[1::5, "mass"], new.loc[2::5, "colour"] = np.nan, np.nan, "green"
    new.loc[3::10, "colour"], new.loc[4, "width"] = None, 1e12

    model, graph = exported(result, "main", tmp_path)
    assert_same_probabilities(graph.on_table(new), model.predict(new, "main"), graph.output["labels"])
    assert "Wrote sample-price.onnx" in cli("export", result.model, "--onnx", "--task", "price")[1]
    found = Exported(tmp_path / "sample-price.onnx").on_table(new)
    expected = model.predict(new, "price").prediction.to_numpy()
    np.testing.assert_allclose(np.delete(found, 4), np.delete(expected, 4), rtol=0, atol=1e-4)
    # The outlier's price is so large that float32 cannot tell 1e-4.
    assert found[4] == pytest.approx(expected[4], rel=1e-6)
    assert str(Path(shardfit.__file__).parent.parent).encode() not in (tmp_path / "main.onnx").read_bytes()


@pytest.mark.thorough
def test_the_built_in_encoder(train, tmp_path):
    # Words are spelt by an LSTM, so this covers both kinds of cell.
    options = [f"model.encoder.{each}" for each in ("rnn=gru", "layers=2", "highway=true", "distance_size=4")]
    result = train(text_job(tmp_path, "intent", "entities", "relations"), *options)
    assert_same_on_texts(*exported(result, "intent", tmp_path))
    for task in ("entities", "relations"):
        assert_same_on_tokens(*exported(result, task, tmp_path), task)


def test_a_pretrained_encoder(train, encoder, tmp_path):
    result = train(text_job(tmp_path, "intent", "entities", encoder={"pretrained": str(encoder), "lr_scale": 0.3}))
    assert_same_on_texts(*exported(result, "intent", tmp_path))
    assert_same_on_tokens(*exported(result, "entities", tmp_path), "entities")


def test_whatever_load_takes_is_exported_and_anything_else_is_named(prefect_url, tmp_path):
    project = Project(tmp_path)
    project.add_rows(200)
    champion = project.retrain()
    shardfit.export_onnx(project.config, tmp_path / "a.onnx")
    assert champion.weights_sha256 in (tmp_path / "a.onnx.json").read_text()
    with pytest.raises(shardfit.InputError, match="given a RetrainResult"):
        shardfit.export_onnx(champion, tmp_path / "b.onnx")


def test_a_network_that_onnx_would_get_wrong_is_not_written(train, tmp_path, monkeypatch):
    model = shardfit.load(train(settings_for(str(write(shapes(), tmp_path / "a.csv")))).model)
    monkeypatch.setattr("shardfit.learning.onnx.graphs.TableGraph._ranks", lambda _, raw: raw.float().nan_to_num())
    with pytest.raises(shardfit.ShardfitError, match="differ from the model's"):
        shardfit.export_onnx(model, tmp_path / "wrong.onnx")
    assert list(tmp_path.glob("wrong*")) == []
