import json
import os

import fsspec
import pandas as pd
import pytest
from corpus import text_job
from samples import Project, shapes, write

import shardfit
from shardfit import InputError
from shardfit.tasks.jobs import predict as work


@pytest.fixture(scope="module")
def project(prefect_url, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("predict"))
    for _ in range(2):
        project.add_rows(300)
        project.retrain("retrain.margin=-1")
    return project


@pytest.fixture
def inputs(tmp_path):
    """Numbered rows, in files of several formats of which two share a name."""
    for seed, name in enumerate(["mon/a.csv", "tue/a.csv", "tue/b.parquet"]):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        write(shapes(50, seed).assign(number=range(50)).drop(columns="label"), tmp_path / "in" / name)
    return str(tmp_path / "in" / "*" / "*")


def test_each_file_is_scored_in_order_on_workers(project, inputs, cluster, tmp_path):
    compute = {"address": cluster.scheduler_address}
    result = shardfit.predict(project.config, inputs, tmp_path / "out", output_format="parquet", compute=compute)
    assert list(result.outputs.values()) == ["mon/a.parquet", "tue/a.parquet", "tue/b.parquet"]
    model = shardfit.load(project.config)
    for seed, name in enumerate(result.outputs.values()):
        found, expected = pd.read_parquet(tmp_path / "out" / name), model.predict(shapes(50, seed))
        assert list(found.number.astype(int)) == list(range(50)) and list(found.prediction) == list(expected.prediction)
    recorded = json.loads((tmp_path / "out" / "_predictions.json").read_text())
    assert (recorded["version"], recorded["weights_sha256"]) == (2, model.weights_sha256)


def test_a_second_run_scores_only_what_is_missing_changed_or_of_another_model(project, inputs, tmp_path, monkeypatch):
    out, scored, write_predictions = tmp_path / "out", [], work.write_predictions

    def spy(model, source, url, request):
        scored.append(os.path.relpath(url, out))
        if len(scored) == 3:
            raise InputError("the fault")
        write_predictions(model, source, url, request)

    monkeypatch.setattr(work, "write_predictions", spy)
    with pytest.raises(InputError, match="the fault"):
        shardfit.predict(project.config, inputs, out)
    assert not (out / "_predictions.json").exists()
    assert shardfit.predict(project.config, inputs, out).reused == 2 and scored[3:] == scored[2:3]
    write(shapes(7), tmp_path / "in" / "mon" / "a.csv")
    shardfit.predict(project.config, inputs, out)
    assert scored[4:] == ["mon/a.csv"] and len(pd.read_csv(out / "mon" / "a.csv")) == 7
    assert shardfit.predict(f"{project.config}@1", inputs, out).reused == 0


def test_bad_input_is_refused_before_anything_is_scored(project, inputs, tmp_path):
    write(shapes(5).drop(columns="mass"), tmp_path / "in" / "tue" / "z.csv")
    with pytest.raises(InputError, match=r"z\.csv.*'mass'"):
        shardfit.predict(project.config, inputs, tmp_path / "out")
    assert list((tmp_path / "out").rglob("*.csv")) == []


def test_a_users_own_file_is_never_overwritten(project, inputs, tmp_path):
    with pytest.raises(InputError, match=r"a\.csv is there already, and predict did not write it"):
        shardfit.predict(project.config, tmp_path / "in" / "mon" / "a.csv", tmp_path / "in" / "tue")
    with pytest.raises(InputError, match="lies in the output folder"):
        shardfit.predict(project.config, inputs, tmp_path / "in")


def test_sentence_files_are_scored_into_s3(train, cli, bucket, tmp_path):
    model = train(text_job(tmp_path, "entities")).model
    compute = {"engine": "inline"}
    shardfit.predict(model, str(tmp_path / "*.conll"), f"{bucket}/out", compute=compute)
    with fsspec.open(f"{bucket}/out/test.conll", "rt", use_listings_cache=False) as file:
        assert file.read() == cli("predict", model, "test.conll")[1]


def test_the_command(project, inputs, cli):
    assert (
        "out has the predictions of version 2. Input files: 3."
        in cli("predict", project.config, inputs, "--into", "out")[1]
    )


def test_an_output_that_was_changed_is_written_again(project, inputs, tmp_path):
    shardfit.predict(project.config, inputs, tmp_path / "out")
    whole = (output := tmp_path / "out" / "mon" / "a.csv").read_text()
    output.write_text(whole[:100])
    assert shardfit.predict(project.config, inputs, tmp_path / "out").reused == 2 and output.read_text() == whole


def test_a_note_names_its_file_once(project, tmp_path, caplog):
    path = write(shapes(20).drop(columns="label"), tmp_path / "a.csv")
    path.write_text(path.read_text() + "\nSource: survey\n")
    shardfit.predict(project.config, path, tmp_path / "out")
    assert "a.csv: 1 line stood below the table, as a footnote does: 'Source: survey'." in caplog.messages
