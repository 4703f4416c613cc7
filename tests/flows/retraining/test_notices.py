"""Notices, as a webhook on loopback receives them."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from manual import blocks
from prefect import get_client
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.schedules import Cron
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Completed
from samples import Project, shapes, write
from servers import eventually

import shardfit
from shardfit import InputError
from shardfit.flows.scheduling.serve import deploy_retrain, serving_api

SECRET = "hunter2"


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.received = []
        server.status = 200
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("ALERT_URL", f"json://127.0.0.1:{server.server_port}/{SECRET}")
        yield server
        server.shutdown()


@pytest.fixture
def project(prefect_url, tmp_path, hook):
    project = Project(tmp_path)
    project.add_rows(1500)
    assert project.retrain("notify=$ALERT_URL").decision == "promoted" and hook.received == []
    return project


def test_each_kind_of_night_is_told_without_its_rows(project, hook, monkeypatch):
    def told(*overrides):
        hook.received.clear()
        try:
            project.retrain("notify=$ALERT_URL", *overrides)
        except (InputError, RuntimeError) as error:
            told.error = str(error)
        return " ".join(f"{each['title']}. {each['message']}" for each in hook.received)

    assert told("retrain.stale_after=14d") == ""
    assert told("retrain.stale_after=0.001s").startswith("sample: the champion is stale. Version 1 was promoted")

    rows = shapes(400, seed=1).drop(columns="price")
    write(rows.assign(width=rows.width.astype(str).where(rows.index != 7, "Ada Lovelace")), project.data / "1.csv")
    notice = told()
    assert notice.startswith("sample: the night stopped") and "Version 1 is in use" in notice
    assert "Lovelace" in told.error and "Lovelace" not in notice

    write(rows, project.data / "1.csv")
    assert told("retrain.approval=manual", "retrain.margin=-1").startswith("sample: a challenger waits for approval.")
    assert told("retrain.approval=manual", "retrain.margin=-1") == ""

    flipped = np.where(rows.label == "big", "small", "big")
    write(rows.assign(label=rows.label.where(rows.index % 4 > 0, flipped)), project.data / "1.csv")
    assert "the champion has decayed. On 'main' version 1 has a loss of" in told()

    def fail(*_):
        raise RuntimeError(SECRET)

    monkeypatch.setattr("shardfit.flows.retrain.run_night", fail)
    notice = told("seed=1")
    assert notice.startswith("sample: the night failed. The retrain failed with RuntimeError") and SECRET not in notice


@pytest.mark.parametrize(
    ("broken", "column"),
    [
        (lambda rows: rows.assign(width=rows.width.astype(str).where(rows.index != 7, SECRET)), "width"),
        (lambda rows: rows.drop(columns="mass"), "mass"),
        (lambda rows: rows.drop(columns="label"), "label"),
        (lambda rows: rows.assign(width=rows.width * 1000), "width"),
        (lambda rows: rows.assign(label=rows.label.where(rows.index < 20)), "label"),
    ],
)
def test_a_stopped_night_names_the_file_and_the_column(project, hook, broken, column):
    write(broken(shapes(400, seed=1).drop(columns="price")), project.data / "1.csv")
    with pytest.raises(InputError):
        project.retrain("notify=$ALERT_URL")
    (notice,) = hook.received
    assert f"Files: {project.data / '1.csv'}\nColumns: {column!r}\n" in notice["message"]
    assert SECRET not in notice["message"]


def test_a_stopped_first_night_names_the_file_too(prefect_url, tmp_path, hook):
    project = Project(tmp_path)
    project.add_rows(100)
    write(shapes(100).drop(columns=["price", "label"]), project.data / "1.csv")
    with pytest.raises(InputError):
        project.retrain("notify=$ALERT_URL")
    assert f"Files: {project.data / '1.csv'}\nColumns: 'label'\n" in hook.received[0]["message"]


def test_a_block_is_told_and_a_notice_that_cannot_be_sent_fails_no_night(project, hook, caplog):
    url = f"http://127.0.0.1:{hook.server_port}/{SECRET}"
    CustomWebhookNotificationBlock(name="team", url=url, json_data={"title": "{{subject}}"}).save(
        "ml-team", overwrite=True
    )
    for name in ("ml-team", "custom-webhook/ml-team"):
        project.retrain(f"notify={name}", "retrain.stale_after=0s")
    assert hook.received == [{"title": "sample: the champion is stale"}] * 2

    hook.status = 500
    reasons = {
        "ml-team": "sending failed",
        "$ALERT_URL": "refused",
        "no-team": "no notification block",
        "$NONE": "not set",
    }
    for name, reason in reasons.items():
        assert project.retrain(f"notify={name}", "retrain.stale_after=0s").decision == "skipped"
        assert reason in str(project.events) and SECRET not in str(project.events)
    assert len(hook.received) == 4
    assert SECRET not in " ".join(each.getMessage() for each in caplog.records if each.levelname != "INFO")


@pytest.mark.thorough
def test_the_manuals_automation_tells_when_no_night_completes(tmp_path, hook):
    """Its 26 hours are cut to 20 seconds. Another model's nights go on, and must not count."""
    example = blocks("docs/how-to/scheduling.md", "python")[0]
    example = example.replace("hours=26", "seconds=20").replace("slack-webhook/", "custom-webhook/")
    with (
        temporary_settings({PREFECT_API_URL: ""}),
        serving_api(tmp_path / "server", 0),
        get_client(sync_client=True) as client,
    ):
        url = f"http://127.0.0.1:{hook.server_port}"
        CustomWebhookNotificationBlock(name="team", url=url, json_data={"title": "{{subject}}"}).save("ml-team")
        income, other = (deploy_retrain(name, tmp_path, [], Cron("0 2 1 1 *"))[1] for name in ("income", "other"))
        exec(example, {})

        def complete_a_night(deployment):
            client.set_flow_run_state(client.create_flow_run_from_deployment(deployment).id, Completed(), force=True)
            time.sleep(5)
            return hook.received

        assert not any(complete_a_night(income) for _ in range(8))
        assert eventually(lambda: complete_a_night(other), 60) == [{"title": "income: no night has run"}]


@pytest.mark.parametrize(
    ("setting", "message"),
    [(f"notify=slack://{SECRET}/a/b", " notify: give the name"), ("retrain.stale_after=14", "is 14. Give a time with")],
)
def test_a_wrong_setting_gets_one_error(tmp_path, setting, message):
    with pytest.raises(InputError, match=message) as caught:
        shardfit.load_config(Project(tmp_path).config, [setting])
    assert SECRET not in str(caught.value)
