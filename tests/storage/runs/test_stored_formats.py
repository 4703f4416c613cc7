"""What each format version stored still opens. If one of these fails, migrate; never rewrite the fixture."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from own_modules import write_points
from stored_formats import SPARSE, STORED, UNFINISHED, outputs, probabilities, tags

import shardfit
from shardfit.flows.runtime.progress import EpochDone
from shardfit.storage.fs.json_records import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="v{}".format)
def expected(request, tmp_path, monkeypatch):
    """The test runs in a copy of the fixture."""
    monkeypatch.chdir(shutil.copytree(STORED / f"v{request.param}", tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_stored_models_predict_as_they_did(expected):
    predicted = outputs()
    assert predicted.keys() == expected.keys() - {"finished"}
    for name, found in predicted.items():
        np.testing.assert_allclose(found, expected[name], atol=1e-5, err_msg=name)
    assert tags() == Path("expected.conll").read_text()


def test_a_stored_run_resumes(expected, train):
    result = train("table.yaml", *UNFINISHED)
    assert [event.end.epoch for event in train.events if isinstance(event, EpochDone)] == [2, 3]
    # Another kind of processor may round otherwise.
    np.testing.assert_allclose(probabilities(result.model, "table.csv"), expected["finished"], atol=1e-3)


def test_a_stored_run_with_topk_resumes_by_replay(train, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "v2", tmp_path / "copy"))
    log = [json.loads(each.read_text()) for each in Path().glob("store/sparse/runs/*/log/*")]
    assert any(entry["checkpoint"]["replays"] for entry in log if entry["kind"] == "round")
    result = train("table.yaml", *SPARSE)
    assert [event.end.epoch for event in train.events if isinstance(event, EpochDone)] == [2, 3]
    expected = json.loads(Path("expected-sparse.json").read_text())
    np.testing.assert_allclose(probabilities(result.model, "table.csv"), expected, atol=1e-3)


def test_a_stored_registry_goes_on(expected, cli, tmp_path):
    config = tmp_path / "copy" / "table.yaml"
    skipped = shardfit.retrain(config, ["seed=1"])
    assert skipped.decision == "skipped" and Path(skipped.model).is_relative_to(tmp_path)
    assert cli("report", f"{config}@2")[0] == cli("rollback", config, "--to", 2)[0] == 0
    np.testing.assert_allclose(probabilities(config, config.with_suffix(".csv")), expected["version 2"], atol=1e-5)
    assert shardfit.retrain(config, ["seed=3"], ignore_champion=True).version == 3


@pytest.mark.usefixtures("prefect_url")
@pytest.mark.parametrize("warm_start", [False, True])
def test_a_stored_champion_knows_its_rows_among_new_ones(expected, warm_start):
    rows = pd.read_csv("table.csv")
    further = rows.apply(np.random.default_rng(0).permutation)[:60].assign(price=np.linspace(3000, 9000, 60).round(2))
    further[["width", "label"]] = rows[["width", "label"]][-60:].to_numpy()
    pd.concat([rows[10:], further]).to_csv("table.csv", index=False)
    settings = [f"retrain={{margin: -1, warm_start: {warm_start}}}"]
    changes = shardfit.retrain("table.yaml", settings).row_changes["main"]
    assert (changes.unchanged, changes.new, changes.vanished) == (len(rows) - 10, 60, 10)
    pd.read_csv("table.csv")[5:].to_csv("table.csv", index=False)
    later = shardfit.retrain("table.yaml", settings)
    assert (later.version, later.row_changes["main"].vanished, later.row_changes["main"].new) == (4, 5, 0)


@pytest.mark.usefixtures("prefect_url")
@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_so_does_one_of_type_torch(tmp_path, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(STORED / f"v{version}", tmp_path / "copy"))
    assert shardfit.retrain("torch.yaml").decision == "skipped"
    write_points(Path("points"), ["b"], rows=10, seed=1)
    changes = shardfit.retrain("torch.yaml").row_changes["main"]
    assert (changes.unchanged, changes.new, changes.vanished) == (48, 20, 0)


@pytest.mark.usefixtures("prefect_url")
def test_a_stored_champion_of_type_torch_is_judged_by_its_dev_values(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "v2", tmp_path / "copy"))
    source = Path("stored_net.py")
    source.write_text(source.read_text() + "\nUNUSED = 1\n")
    assert "as it is now, which repeats its dev loss" in shardfit.retrain("torch.yaml", ["retrain.margin=9"]).reason
    source.write_text(source.read_text().replace("(4, 2)", "(4, 3)"))
    with pytest.raises(shardfit.InputError, match="Version 1, the champion, cannot predict") as failure:
        shardfit.retrain("torch.yaml")
    assert failure.match(r"(?s)they share no other metric.*Undo the edit.*shardfit approve")


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ("store/table/registry/log/*", ["models", "table.yaml"]),
        ("store/table/runs/*/log/*", ["train", "table.yaml", "--set", *UNFINISHED]),
        ("text-model/model.json", ["predict", "text-model", "intents.csv", "--task", "intent"]),
    ],
)
def test_a_newer_format_is_refused_by_name(cli, tmp_path, files, command):
    shutil.copytree(STORED / f"v{FORMAT_VERSION}", tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob(files):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    status, _, message = cli(*command)
    assert status == 2
    assert f".json has format version {FORMAT_VERSION + 1}" in " ".join(message.split())
