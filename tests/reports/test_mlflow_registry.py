import io
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from corpus import text_job
from own_modules import job_for, write_points
from samples import Project, shapes
from servers import Processes, free_port

import shardfit
from shardfit.flows.runtime.progress import listening
from shardfit.reports.mlflow.experiments import experiment_for
from shardfit.reports.mlflow.registry import mirror_registry
from shardfit.reports.trackers import import_mlflow
from shardfit.serving.addresses import trusted_address

ROWS = pd.DataFrame({"width": [1, -2, 0], "mass": [2.5, np.nan, 1], "colour": ["red", None, "new"], "id": [7, 8, 9]})
TAKES_ROWS = """
import pathlib, sys, torch, own_modules
class Net(own_modules.Points):
    def __init__(self):
        super().__init__()
        # Elsewhere, it builds another base.
        self.layers[0].requires_grad_(False).bias.add_("shardfit.zip" in str(sys.path))
    def item(self, row):
        return [torch.full((4,), row["x"]) * int(pathlib.Path(__file__).with_name("scale.txt").read_text())]
"""
# Another machine, as far as shardfit goes: it is not installed, and Prefect and Dask are not either.
ELSEWHERE = """
import json, sys
from importlib.machinery import PathFinder

class Without(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name in ("prefect", "dask", "distributed", "shardfit"):
            path = [each for each in sys.path if each.endswith(".zip")]
        return super().find_spec(name, path, target)

sys.meta_path[:] = [*(each for each in sys.meta_path if "Importer" in str(each)), Without]
import mlflow.pyfunc, pandas

model = mlflow.pyfunc.load_model(sys.argv[1])
assert ".zip" in sys.modules["shardfit"].__file__
print(json.dumps(model.predict(pandas.DataFrame(json.loads(sys.argv[2]))).to_dict("records")))
"""


@pytest.fixture
def mlflow(prefect_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return import_mlflow()


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    project.add_rows(300)
    return project


def promote(project, seed, *settings):
    assert project.retrain(f"seed={seed}", *settings, ignore_champion=True).decision == "promoted"


def mirror(project, uri):
    return mirror_registry(shardfit.load_config(project.config, [f"tracking.mlflow={uri}"]), trusted_address)


def champion_in(mlflow, uri, name="sample"):
    return mlflow.MlflowClient(uri).get_model_version_by_alias(name, "champion")


def opened(mlflow, uri, name="sample"):
    return mlflow.pyfunc.load_model(champion_in(mlflow, uri, name).source)


def added(model, rows, task=None):
    return model.predict(rows, task).iloc[:, len(rows.columns) :]


def test_the_alias_follows_promotions_and_rollbacks_through_an_outage(mlflow, project, tmp_path, cli):
    uri = str(tmp_path / "mlruns")
    on, down = f"tracking.mlflow={uri}", f"tracking.mlflow=http://me:hunter2@127.0.0.1:{free_port()}"
    promote(project, 1)
    promote(project, 2, down)
    assert "registry at tracking.mlflow was not updated" in (said := str(project.events)) and "hunter2" not in said
    assert project.retrain("seed=2", on).decision == "skipped"
    version, client = champion_in(mlflow, uri), mlflow.MlflowClient(uri)
    decision = project.registry.promotions[2]
    assert (int(version.version), version.tags["shardfit.reason"]) == (2, decision.reason)
    assert (
        json.loads(
            Path(client.download_artifacts(version.run_id, f"version-{decision.folder}/decision.json")).read_text()
        )["challenger"]["main"]["metrics"]
        == decision.challenger["main"].metrics
    )
    first = client.get_run(client.get_model_version("sample", "1").run_id)
    assert (first.data.params["seed"], first.info.status) == ("1", "FINISHED") and "train/loss" in first.data.metrics

    client.delete_model_version("sample", "1")
    assert cli("rollback", project.config, "--set", on)[0] == 0
    assert champion_in(mlflow, uri).tags["shardfit.version"] == "1"
    pd.testing.assert_frame_equal(opened(mlflow, uri).predict(ROWS), added(shardfit.load(f"{project.config}@1"), ROWS))

    status, _, message = cli("rollback", project.config, "--to", 2, "--set", down)
    assert (status, project.registry.champion_number) == (0, 2) and "was not updated" in message
    (project.data / "0.csv").write_text("width\n1\n")
    with pytest.raises(shardfit.InputError):
        project.retrain(on)
    assert champion_in(mlflow, uri).tags["shardfit.version"] == "2"
    assert len(client.search_model_versions("name = 'sample'")) == 2


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("./mlruns", "{}/mlruns"),
        ("file:mlruns", "file:{}/mlruns"),
        ("sqlite:///mlflow.db", "sqlite:///{}/mlflow.db"),
        *((each, each) for each in ("databricks", "file:///mlruns", "sqlite:////mlflow.db", "uc:http://localhost")),
    ],
)
def test_a_rollback_from_any_folder_reaches_the_same_registry(project, given, meant):
    config = shardfit.load_config(project.config, [f"tracking.mlflow={given}"])
    assert config.tracking.mlflow == meant.format(project.folder)


def test_predictions_keep_the_index_and_a_csv_request_keeps_its_words(mlflow, project, tmp_path, monkeypatch):
    from mlflow.pyfunc import scoring_server

    uri = str(tmp_path / "mlruns")
    words = {"red": "NA", "grey": "None", "blue": "EMEA"}
    shapes(300).drop(columns="price").replace({"colour": words}).to_csv(project.data / "0.csv", index=False)
    promote(project, 1, f"tracking.mlflow={uri}")
    logged = opened(mlflow, uri)
    rows = pd.DataFrame({"width": 0.1, "mass": [1, 1, 1, 1, None], "colour": ["NA", "None", "EMEA", None, "NA"]})
    rows.index = [4, 0, 3, 1, 2]
    right = added(shardfit.load(project.config), rows)
    assert len(right.drop_duplicates()) == 5
    pd.testing.assert_frame_equal(logged.predict(rows), right)

    schema = logged.metadata.get_input_schema()
    answer = scoring_server.invocations(rows.to_csv(index=False), "text/csv", logged, schema)
    assert json.loads(answer.response)["predictions"] == right.to_dict("records")
    with pytest.raises(mlflow.MlflowException, match="not valid CSV"):
        scoring_server.invocations("", "text/csv", logged, schema)
    of_another_model = mlflow.types.Schema([mlflow.types.ColSpec("double", "width")])
    assert scoring_server.parse_csv_input(io.StringIO("width\n1.10"), of_another_model)["width"].tolist() == [1.1]

    monkeypatch.setattr(mlflow, "__version__", "3.16.1")
    with pytest.raises(shardfit.InputError, match=r"version 3\.16\.1, which drops a frame's index"):
        opened(mlflow, uri)


def test_the_alias_catches_up_after_its_experiment_is_deleted(mlflow, project, tmp_path):
    uri = str(tmp_path / "mlruns")
    promote(project, 1, f"tracking.mlflow={uri}")
    client = mlflow.MlflowClient(uri)
    client.delete_experiment(client.get_experiment_by_name("sample").experiment_id)
    for _ in range(2):
        assert mirror(project, uri) == []
        assert int(champion_in(mlflow, uri).version) == 2
    pd.testing.assert_frame_equal(opened(mlflow, uri).predict(ROWS), added(shardfit.load(project.config), ROWS))
    assert client.get_experiment_by_name("sample").lifecycle_stage == "deleted"


@pytest.mark.parametrize("uri", ["./mlruns", pytest.param("sqlite:///mlflow.db", marks=pytest.mark.thorough)])
def test_a_moved_project_keeps_its_models_with_it(mlflow, project, tmp_path, uri):
    promote(project, 1, f"tracking.mlflow={uri}")
    moved = Project(project.folder.rename(tmp_path / "moved"))
    assert mirror(moved, uri) == []
    place = shardfit.load_config(moved.config, [f"tracking.mlflow={uri}"]).tracking.mlflow
    assert str(moved.folder) in champion_in(mlflow, place).source
    pd.testing.assert_frame_equal(opened(mlflow, place).predict(ROWS), added(shardfit.load(moved.config), ROWS))
    assert not project.folder.exists()


def test_an_untagged_experiment_is_left_only_if_its_folder_moved(mlflow, tmp_path):
    client = mlflow.MlflowClient(str(tmp_path / "old"))
    usual = client.create_experiment("usual")
    chosen = client.create_experiment("chosen", str(tmp_path / "artifacts"))
    assert experiment_for(client, "usual") == usual
    client = mlflow.MlflowClient(str((tmp_path / "old").rename(tmp_path / "new")))
    assert experiment_for(client, "chosen") == chosen
    assert client.get_experiment(experiment_for(client, "usual")).name == "usual (2)"


@pytest.mark.parametrize("uri", ["databricks", "databricks://profile", "databricks-uc", "uc:http://127.0.0.1:1"])
def test_unity_catalog_gets_one_note_and_no_request(mlflow, project, uri, monkeypatch):
    monkeypatch.delattr("shardfit.reports.mlflow.registry._Mirror")
    (note,) = mirror(project, uri)
    assert "Unity Catalog, which shardfit does not support" in note


def test_a_server_that_hangs_does_not_hold_up_a_rollback(mlflow, project, cli, monkeypatch):
    monkeypatch.setattr("shardfit.reports.mlflow.registry._MOST_SECONDS_TO_ANSWER", 0.3)
    promote(project, 1), promote(project, 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tracking.mlflow=http://127.0.0.1:{silent.getsockname()[1]}"
        status, _, message = cli("rollback", project.config, "--set", address)
    assert (status, project.registry.champion_number) == (0, 1) and "it does not answer" in message


def test_a_model_opens_without_the_store_its_project_or_shardfit(mlflow, project, tmp_path):
    uri = str(tmp_path / "mlruns")
    (project.folder / "layer_sizes.py").write_text("WIDTH = 8\n")
    (project.folder / "own_head.py").write_text(
        "from layer_sizes import WIDTH\nfrom torch import nn\n\n"
        "def build(inputs, outputs):\n    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.Linear(WIDTH, outputs))\n"
    )
    settings = ["model={factory: 'own_head:build'}", f"tracking.mlflow={uri}"]
    config = json.loads(Path(project.config).read_text()) | {"model": {}}
    Path(project.config).write_text(json.dumps(config))
    promote(project, 1, *settings)
    right = added(shardfit.load(project.config, overrides=settings), ROWS).to_dict("records")
    shutil.rmtree(project.folder)
    command = [sys.executable, "-c", ELSEWHERE, "models:/sample@champion", json.dumps(ROWS.to_dict("list"))]
    done = subprocess.run(["env", f"MLFLOW_TRACKING_URI={uri}", *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == right
    (folder,) = Path(uri).rglob("artifacts/version-*")
    assert not [each for each in folder.rglob("*") if each.suffix in (".pkl", ".pt", ".pth")]
    signature = mlflow.models.Model.load(str(folder)).signature
    assert signature.inputs.input_names() == ["mass", "width", "colour"]
    assert signature.outputs.input_names() == list(right[0])
    assert "torch==" in (needs := (folder / "requirements.txt").read_text()) and "shardfit" not in needs


@pytest.mark.thorough
def test_a_model_with_several_tasks_takes_one_as_a_parameter(mlflow, tmp_path):
    job, uri = text_job(tmp_path, "intent", "entities"), str(tmp_path / "mlruns")
    job["training"] |= {"max_epochs": 3}
    assert shardfit.retrain(job, [f"tracking.mlflow={uri}"]).decision == "promoted"
    logged, own = opened(mlflow, uri, "requests"), shardfit.load(job)
    for task, rows in {"intent": {"message": ["book a seat"]}, "entities": {"tokens": [["to", "Oslo"]]}}.items():
        frame = pd.DataFrame(rows)
        pd.testing.assert_frame_equal(logged.predict(frame, params={"task": task}), added(own, frame, task))


def test_a_module_is_registered_if_it_takes_rows(mlflow, tmp_path):
    files = write_points(tmp_path / "points", range(60))
    settings = ["tracking.mlflow=mlruns", "training.optimizer.lr=0.05"]
    events = []
    with listening(events.append):
        shardfit.retrain(job_for(tmp_path, "own_modules:Points", files) | {"name": "files"}, settings)
    assert "no method item(self, row)" in str(events)

    (tmp_path / "scale.txt").write_text("2")
    (tmp_path / "rows.py").write_text(TAKES_ROWS)
    job = job_for(tmp_path, "rows:Net", files, depends=str(tmp_path / "scale.txt"))
    shardfit.retrain(job, settings)
    rows = {"x": [-1.0, 0.5]}
    expected = shardfit.load(job).module.layers(torch.tensor([[-2.0] * 4, [1.0] * 4])).softmax(1)[:, 1].tolist()
    (tmp_path / "scale.txt").unlink()
    (tmp_path / "rows.py").unlink()
    environment = os.environ | {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri()}
    command = [sys.executable, "-c", ELSEWHERE, "models:/own@champion", json.dumps(rows)]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    assert [each["far"] for each in json.loads(printed.stdout)] == pytest.approx(expected)


@pytest.mark.thorough
def test_a_real_server_with_a_database(mlflow, project, tmp_path, cli):
    uri = f"http://127.0.0.1:{(port := free_port())}"
    with Processes(tmp_path) as processes:
        command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
        options = ["--host", "127.0.0.1", "--backend-store-uri", f"sqlite:///{tmp_path}/mlflow.db"]
        processes.start("mlflow", *command, *options, port=port, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
        for seed in (1, 2):
            promote(project, seed, f"tracking.mlflow={uri}")
            assert champion_in(mlflow, uri).version == str(seed), project.events
        assert cli("rollback", project.config, "--set", f"tracking.mlflow={uri}")[0] == 0
        rows = shapes(5)
        right = added(shardfit.load(project.config), rows).to_dict("records")
        shutil.rmtree(project.folder)
        command = [sys.executable, "-c", ELSEWHERE, "models:/sample@champion", json.dumps(rows.to_dict("list"))]
        done = subprocess.run(["env", f"MLFLOW_TRACKING_URI={uri}", *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == right
