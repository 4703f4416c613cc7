"""Each built-in type, with its default network, through training, a killed worker, the gate and prediction."""

import pandas as pd
import pytest
from corpus import text_job
from samples import settings_for, shapes, write
from servers import has_ended

import shardfit
from shardfit.configs.task_types import TASK_TYPES

ROWS = (160, 240)
SENTENCES = (60, 100)
QUICK = [
    "training={max_epochs: 2, batch_size: 8, optimizer: {lr: 0.01}}",
    "parallel.shards_per_epoch=2",
    "retrain.margin=-100",
]


def table_of(kind, rows):
    frame = shapes(max(ROWS))[:rows]
    if kind == "regression":
        return frame.assign(label=frame.price).drop(columns="price")
    if kind == "multilabel":
        return frame.assign(label=frame.label + "," + frame.colour).drop(columns="price")
    return frame.drop(columns="price")


def table_night(folder, kind, night):
    path = write(table_of(kind, ROWS[night]), folder / "train.csv")
    return settings_for(str(path), type=kind) | {"model": {}}


def text_night(folder, kind, night):
    task = {"text": "intent", "tagging": "entities", "dual": "relations"}[kind]
    job = text_job(folder, task, count=SENTENCES[night])
    job["tasks"][task]["dev_fraction"] = 0.3
    return job | {"model": {}}


NIGHTS = {
    "classification": table_night,
    "regression": table_night,
    "multilabel": table_night,
    "text": text_night,
    "tagging": text_night,
    "dual": text_night,
}


def test_no_built_in_type_is_left_out():
    assert NIGHTS.keys() == TASK_TYPES.keys() - {"torch"}


@pytest.mark.parametrize("kind", NIGHTS)
def test_a_built_in_type(prefect_url, workers, tmp_path, kind):
    job = NIGHTS[kind](tmp_path, kind, 0)
    inline = f"compute={{engine: inline, device: {workers.device}}}"
    alone = shardfit.retrain(job, [*QUICK, inline, f"store={tmp_path / 'alone'}"])
    with workers.failing_once(tmp_path) as victims:
        first = shardfit.retrain(job, [*QUICK, workers.setting()])
    assert len(victims) == 1
    assert has_ended(victims[0])
    assert first.decision == "promoted", first.reason
    assert first.weights_sha256 == alone.weights_sha256

    job = NIGHTS[kind](tmp_path, kind, 1)
    second = shardfit.retrain(job, [*QUICK, inline])
    assert "the champion's" in second.reason
    ((task, settings),) = job["tasks"].items()
    assert second.champion_on_new_rows[task]["rows"] > 0
    scored = shardfit.predict(job, settings["train"], tmp_path / "out", output_format="parquet", overrides=[inline])
    predictions = pd.read_parquet(tmp_path / "out" / scored.outputs[settings["train"]])
    assert len(predictions) >= SENTENCES[1]
    assert predictions.prediction.notna().all()
