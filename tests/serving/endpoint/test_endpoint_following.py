import json
import re
import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from endpoints import ask, client_of, endpoint, gauges
from samples import Project
from servers import Processes, eventually, listens

import shardfit
from shardfit.flows.retraining.retention import apply_retention
from shardfit.serving.endpoint.follower import Follower

ROW = {"width": 0.5, "mass": 2, "colour": "red"}


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr("shardfit.serving.endpoint.follower._SECONDS_BETWEEN_LOOKS", 0.02)
    monkeypatch.setattr("shardfit.serving.endpoint.follower._SECONDS_AFTER_A_FAILED_LOAD", 0.05)


@pytest.fixture(scope="module")
def history(prefect_url, tmp_path_factory):
    """Three versions, of which the first does without `colour`."""
    project = Project(tmp_path_factory.mktemp("history"))
    project.add_rows(300)
    for setting in ("tasks.main.ignore=[colour]", "seed=1", "seed=2"):
        assert project.retrain(setting, ignore_champion=True).decision == "promoted"
    return project


@pytest.fixture
def project(history, tmp_path):
    return Project(Path(shutil.copytree(history.folder, tmp_path / "project")))


def expected(project, version):
    added = shardfit.load(f"{project.config}@{version}").predict(pd.DataFrame([ROW])).iloc[:, len(ROW) :]
    return {"version": version, "predictions": added.to_dict("records")}


def comes_to(client, status, version):
    return eventually(lambda: client.get("/health").json().items() >= {"status": status, "version": version}.items())


def columns_of(client):
    body = client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]
    return body["content"]["application/json"]["schema"]["properties"]["rows"]["items"]["required"]


def test_it_follows_promotions_and_rollbacks_with_no_failed_request(project):
    answers, is_over = [], threading.Event()

    def keep_asking():
        while not is_over.wait(0.01):
            answers.append(ask(client, [ROW]).json())

    with endpoint(project.config) as client, ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            assert eventually(lambda: answers) and columns_of(client) == ["mass", "width", "colour"]
            project.registry.roll_back(1)
            assert eventually(lambda: answers[-1].get("version") == 1) and columns_of(client) == ["mass", "width"]
            project.retrain("seed=3", ignore_champion=True)
            assert eventually(lambda: answers[-1].get("version") == 4)
            assert gauges(client, "shardfit_model_version", "model") == {"sample": 4}
        finally:
            is_over.set()
        assert [each.result() for each in askers] == [None] * 3
    right = [expected(project, version) for version in (3, 1, 4)]
    assert len({str(each["predictions"]) for each in right}) == 3 and all(each in right for each in answers)


def test_old_weights_are_never_served_in_the_layers_of_an_edited_factory(prefect_url, tmp_path):
    (project := Project(tmp_path)).add_rows(300)
    settings = json.loads(Path(project.config).read_text()) | {"model": {"factory": "bent_head:build"}}
    Path(project.config).write_text(json.dumps(settings))

    def bend_with(layer):
        layers = f"nn.Sequential(nn.Linear(inputs, 8), nn.{layer}, nn.Linear(8, outputs))"
        (tmp_path / "bent_head.py").write_text(f"from torch import nn\nbuild = lambda inputs, outputs: {layers}\n")

    bend_with("ReLU()")
    project.retrain()
    first = expected(project, 1)
    with endpoint(project.config) as client:
        bend_with("Tanh()")
        project.retrain("retrain.margin=-1")
        second = expected(project, 2)
        assert comes_to(client, "ok", 2) and ask(client, [ROW]).json() == second
        project.registry.roll_back(1)
        assert eventually(lambda: (now := client.get("/health").json())["version"] == 1 or now["problem"])
        assert ask(client, [ROW]).json() == second and "bent_head:build" in client.get("/health").json()["problem"]
        with pytest.raises(shardfit.InputError, match="no longer builds"):
            shardfit.load(project.config)
        bend_with("ReLU(inplace=True)")
        assert comes_to(client, "ok", 1) and ask(client, [ROW]).json() == first


def test_it_waits_for_the_first_champion(project):
    away = project.store.rename(project.folder / "away")
    with endpoint(project.config) as client:
        assert (client.get("/ready").status_code, client.get("/health").status_code) == (503, 200)
        assert ask(client, [ROW]).status_code == 503 and "no champion yet" in ask(client, [ROW]).json()["detail"]
        assert client.get("/openapi.json").is_success and client.get("/metrics").is_success
        away.rename(project.store)
        assert comes_to(client, "ok", 3) and ask(client, [ROW]).json() == expected(project, 3)


def test_it_keeps_serving_and_says_so_while_the_store_is_away(project, caplog):
    right = expected(project, 3)
    with endpoint(project.config) as client:
        away = project.store.rename(project.folder / "away")
        assert comes_to(client, "stale", 3) and gauges(client, "shardfit_model_stale", None) == {None: 1}
        assert ask(client, [ROW]).json() == right and client.get("/ready").status_code == 200
        away.rename(project.store)
        assert comes_to(client, "ok", 3)
    assert caplog.text.count("Still serving version 3. The store no longer has a champion") == 1


def test_a_damaged_champion_waits_for_its_repair_though_retention_removed_the_served_one(project, monkeypatch):
    project.registry.roll_back(2)
    right, registry = expected(project, 2), project.registry
    weights = Path(registry.find(1).folder.url, "weights.safetensors")
    whole = weights.read_bytes()
    with endpoint(project.config) as client:
        weights.write_bytes(whole[:-1] + b"?")
        # The damage might have come just after the rollback's own check.
        monkeypatch.setattr("shardfit.storage.registry.registry.verified_weights", lambda *_: b"")
        registry.roll_back(1)
        with registry.lease.held(60):
            assert apply_retention(registry, 1, 60) == [2]
        assert comes_to(client, "stale", 2) and "weights.safetensors" in client.get("/health").json()["problem"]
        assert ask(client, [ROW]).json() == right
        weights.write_bytes(whole)
        assert comes_to(client, "ok", 1)


def test_a_store_that_hangs_is_a_problem_too(monkeypatch):
    monkeypatch.setattr("shardfit.serving.endpoint.follower._MOST_SILENT_SECONDS", 0.05)
    (answers := threading.Event()).set()
    follower = Follower(lambda: answers.wait() and None)
    answers.clear()
    with follower.following():
        assert eventually(lambda: follower.problem == "The store does not answer.")
        answers.set()


def test_a_named_version_stays(project):
    with endpoint(f"{project.config}@2") as client:
        project.registry.roll_back(1)
        assert ask(client, [ROW]).json() == expected(project, 2)


def test_a_config_in_toml_stands_for_its_champion(project):
    path = project.folder / "sample.toml"
    path.write_text('name="sample"\nstore="store"\n[tasks.main]\ntype="classification"\ntrain="a.csv"\ntarget="label"')
    assert shardfit.load(path).weights_sha256 == project.registry.promotions[3].weights_sha256


def test_the_command_refuses_an_open_host_and_a_port_in_use(project, cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, message = cli("endpoint", project.config, "--port", port)
        assert status == 2 and f"port {port}" in message and "another --port" in message
        for token in ("", "hunter2"):
            monkeypatch.setenv("SHARDFIT_TOKEN", token)
            status, _, message = cli("endpoint", project.config, "--host", "0.0.0.0", "--port", port)
            assert status == 2 and "SHARDFIT_TOKEN" in message and "hunter2" not in message


def test_the_command_logs_no_row_imports_no_prefect_and_drains(project):
    body, token = json.dumps({"rows": [ROW]}).encode(), "a-token-for-the-test"
    with Processes(project.folder) as processes:
        command = [sys.executable, "-X", "importtime", "-m", "shardfit", "endpoint", project.config, "--port", 0]
        process = processes.start("endpoint", *command, SHARDFIT_TOKEN=token)
        found = eventually(lambda: re.search(r"127\.0\.0\.1:(\d+)/predict", processes.log_of("endpoint")), 180)
        assert found, processes.log_of("endpoint")[-2000:]
        with client_of(port := int(found[1])) as client, socket.create_connection(("127.0.0.1", port)) as slow:
            head = f"POST /predict HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Length: {len(body)}"
            slow.sendall(f"{head}\r\n\r\n".encode() + body[:5])
            assert ask(client, [ROW]).status_code == 401
            client.headers["authorization"] = f"Bearer {token}"
            assert ask(client, [ROW | {"colour": "private", "mass": 987654}] * 200).status_code == 200
            assert ask(client, [ROW | {"mass": "private"}]).status_code == 422
            assert "private" not in client.get("/metrics?private").text
            process.send_signal(signal.SIGTERM)
            assert eventually(lambda: not listens(port))
            slow.sendall(body[5:])
            assert json.loads(slow.makefile("rb").read().partition(b"\r\n\r\n")[2]) == expected(project, 3)
        assert process.wait(60) == 0
        lines = processes.log_of("endpoint").splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time")}
    assert "torch" in imported and not imported & {"prefect", "dask", "distributed"}
    said = "\n".join(line for line in lines if not line.startswith("import time"))
    assert "Serving version 3" in said and not re.search(f"private|987,?654|{token}", said)
