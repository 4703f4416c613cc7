from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import chunk_hashes, from_text, predicted, prepared, shapes, untrained, write
from sklearn import metrics as oracle
from sklearn.preprocessing import MultiLabelBinarizer
from table_jobs import exported, quick_job

import shardfit

LABELS = ["<b>red", "heavy", "wide"]
TASK = {"type": "multilabel"}


def tagged(rows, seed=0):
    """Some rows have no tag."""
    frame, noise = shapes(rows, seed), np.random.default_rng(seed + 9).normal(0, 0.5, (2, rows))
    has = np.column_stack([frame.colour == "red", np.log(frame.mass) + noise[0] > 1, frame.width + noise[1] > 0])
    return frame.drop(columns="price").assign(label=[np.array(LABELS)[each].tolist() for each in has])


def joined(frame, sign=","):
    return frame.assign(label=frame.label.map(sign.join))


@pytest.mark.thorough
def test_labels_go_through_retrain_batch_scoring_the_report_and_onnx(prefect_url, tmp_path):
    frame = tagged(1100).assign(w=np.arange(1100) % 3 + 1)
    job = quick_job(joined(frame[:700]), tmp_path / "a.csv", row_weight="w", dev_fraction=0.3, **TASK)
    first = shardfit.retrain(job, ["tracking.report=true"])
    page, model, later = Path(first.report).read_text(), shardfit.load(job), frame[700:]
    assert "Labels on the dev rows" in page and "&lt;b&gt;red" in page and "<b>red" not in page

    found = model.predict(later)
    binarize, by = MultiLabelBinarizer(classes=LABELS).fit_transform, {"sample_weight": later.w}
    truths, chances = binarize(later.label), found[[f"probability_{each}" for each in LABELS]]
    choices = binarize([filter(None, each.split(",")) for each in found.prediction])
    macro = oracle.precision_recall_fscore_support(truths, choices, average="macro", **by)
    expected = dict(zip(["precision", "recall", "f1"], macro[:3], strict=True)) | {
        "loss": np.mean([oracle.log_loss(truths[:, at], chances.iloc[:, at], **by) for at in range(3)]),
        "accuracy": oracle.accuracy_score(truths, choices, **by),
        "micro_f1": oracle.f1_score(truths, choices, average="micro", **by),
        "auc": oracle.roc_auc_score(truths, chances, **by),
        "average_precision": oracle.average_precision_score(truths, chances, **by),
    }
    assert model.evaluate(later) == pytest.approx(expected) and expected["f1"] > 0.8

    graph = exported(model, tmp_path)
    thresholds = [graph.output["thresholds"][each] for each in graph.output["labels"]]
    assert len(set(thresholds)) == 3 and ((graph.on_table(later) >= thresholds) == choices).all()
    shardfit.predict(job, str(write(joined(later), tmp_path / "b.csv")), str(tmp_path / "out"))
    assert pd.read_csv(tmp_path / "out/b.csv").prediction.fillna("").tolist() == found.prediction.tolist()

    broken = {
        "was empty in": later.assign(label=[[]] * len(later)),
        "another separator": later.assign(label=[[";".join(tags)] for tags in later.label]),
        "no longer follow their inputs": later.assign(label=later.label.to_numpy()[::-1]),
    }
    for message, rows in broken.items():
        write(joined(pd.concat([frame[:700], rows])), tmp_path / "a.csv")
        with pytest.raises(shardfit.InputError, match=message):
            shardfit.retrain(job)
    grown = later.assign(
        label=[
            [*tags, "grey"] if each == "grey" else tags for tags, each in zip(later.label, later.colour, strict=True)
        ]
    )
    write(joined(pd.concat([frame[:700], grown])), tmp_path / "a.csv")
    second = shardfit.retrain(job, ["retrain={warm_start: true, metric: f1}"])
    on_new_rows = second.champion_on_new_rows["main"]
    assert second.decision == "promoted"
    assert (on_new_rows["rows"], on_new_rows["f1"]) == (400, pytest.approx(expected["f1"] * 3 / 4))


def test_every_way_to_write_the_labels_gives_the_same_rows_and_is_written_back(tmp_path):
    frame = tagged(60)
    forms = [
        (joined(frame, ", "), "a.csv", {}, str),
        (joined(frame, "|"), "b.csv", {"read": {"label_separator": "|"}}, str),
        (
            pd.concat([joined(frame[:30]), joined(frame[30:], ";")]),
            "two.csv",
            {"read": {"label_separator": [",", ";"]}},
            str,
        ),
        (frame, "c.csv", {}, list),
        (frame.assign(label=frame.label.map(np.array)), "d.csv", {}, list),
        (frame.assign(label=frame.label.map(set)), "set.csv", {}, list),
        (frame.assign(label=frame.label.map(tuple)), "tuple.csv", {}, list),
        (frame.assign(label="{" + joined(frame).label + "}"), "postgres.csv", {}, list),
        (frame, "e.jsonl", {}, list),
        (frame, "f.parquet", {}, list),
    ]
    hashes = []
    for rows, name, task, kind in forms:
        data = prepared(quick_job(rows, tmp_path / name, **TASK, **task))
        hashes.append(chunk_hashes(data))
        assert data.index().task.target.labels == tuple(LABELS)
        assert {type(each) for each in predicted(untrained(data), tmp_path / name)} == {kind}
        assert "which are learnt as having no label" in " ".join(data.index().notices)
    assert all(each == hashes[0] for each in hashes)
    mixed = frame.assign(label=[(set, ",".join)[row % 2](each) for row, each in enumerate(frame.label)])
    assert untrained(data).evaluate(mixed) == untrained(data).evaluate(frame)
    with pytest.raises(shardfit.InputError, match=r"seems to list several labels\. Set read\.label_separator to ';'"):
        untrained(data).evaluate(tmp_path / "two.csv")


def test_numbered_labels_are_no_decimals_and_only_blanks_are_dropped(tmp_path):
    text = 'x,label\n1.5,"4,27"\n2.5,4\n3.5,"4,2,4.0"\n4.5,\n5.5,[]\n6.5,[2 27]\n'
    data = from_text(tmp_path, text, dev_fraction=0, drop_unlabelled=True, **TASK)
    assert [float(each) for each in data.index().task.target.labels] == [2, 27, 4]
    assert data.load("train", 0)["target"].tolist() == [[0, 1, 1], [0, 0, 1], [1, 0, 1], [0, 0, 0], [1, 1, 0]]


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        (["a;b", "a", "b"], {}, "Set tasks.main.read.label_separator to ';'"),
        (["a;b", "a,b", "b"], {}, "label_separator to ';', in a list with the other sign"),
        (["a", "['a', 'b'", "b"], {}, "line 3: the target 'label' is .* no list of labels"),
        (["a", '[["a"]]', "b"], {}, "no list of labels"),
        (["a,b", "b,a", "a,b"], {}, "every training row has the same labels"),
        (["", "", ""], {}, "every training row has no label"),
        (["a", "b", "a"], {"positive": "a"}, "does nothing while type is 'multilabel'"),
        (["a", "b", "a"], {"type": "classification", "read": {"label_separator": ";"}}, "unless type is multilabel"),
    ],
)
def test_bad_labels_are_refused(tmp_path, labels, task, message):
    with pytest.raises(shardfit.InputError, match=message):
        prepared(quick_job(shapes(30).assign(label=labels * 10), tmp_path / "a.csv", **TASK | task))
