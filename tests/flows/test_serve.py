import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import psutil
import pytest
from prefect import get_client
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_SERVER_API_AUTH_STRING,
    temporary_settings,
)
from prefect_api import PASSWORDS, artifacts_of, flow_runs, search, status_without_a_password
from samples import Project, log_entries, shapes, write
from servers import eventually

import shardfit
from shardfit.flows.scheduling import serve as serving_module


@contextmanager
def serving(project, name, *options, **environment):
    """Yields the API of the server whose UI the command names."""
    command = [sys.executable, "-m", "shardfit", "serve", project.config, "--interval", "1", *options]
    command += ["--set", f"name={name}", "--set", "tracking.artifacts=true"]
    environment |= {"PREFECT_RUNNER_POLL_FREQUENCY": "1", "PYTHONUNBUFFERED": "1"}
    log = project.folder / "serve.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, env=os.environ | environment) as process:
        try:
            found = eventually(lambda: re.search(r"UI: (http://127\.0\.0\.1:\d+)\n", log.read_text()), 180)
            if "PREFECT_API_URL" not in environment:
                file = Path(eventually(lambda: re.search("password is in (.*)\n", log.read_text()))[1])
                assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
                PASSWORDS[f"{found[1]}/api"] = file.read_text().strip()
                assert status_without_a_password(f"{found[1]}/api") == 401
            yield f"{found[1]}/api"
        finally:
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            process.terminate()
            # A shutdown that hangs must not hang the suite.
            for stuck in psutil.wait_procs(family[:1], 60)[1] and family:
                with suppress(psutil.NoSuchProcess):
                    stuck.kill()


def ended_runs(api, name):
    return sorted(flow_runs(api, name, "COMPLETED", "FAILED", "CRASHED"), key=lambda run: run["start_time"] or "")


def in_time(condition):
    """Asking more often would take the cores from the runs."""
    return eventually(condition, 600, pause=0.7)


def live_through_the_nights(api, project, name, quiet_nights):
    """Each change is made as a run ends, seconds before the next one can look."""
    ended = partial(ended_runs, api, name)

    def next_run():
        count = len(ended())
        assert in_time(lambda: len(ended()) > count)

    def in_use():
        return shardfit.load(shardfit.load_config(project.config, [f"name={name}"]))

    assert in_time(lambda: len(ended()) > quiet_nights)
    assert len(log_entries(project.store, "start")) == 1
    first, probe = in_use(), shapes(50, seed=9)
    write(shapes(2000).drop(columns="price"), project.data / "0.csv")
    next_run()
    before, size = in_use().predict(probe), (project.data / "0.csv").stat().st_size
    project.shuffle_labels()
    next_run()
    assert (project.data / "0.csv").stat().st_size == size
    pd.testing.assert_frame_equal(in_use().predict(probe), before)
    # Back to the data that gave version 2, which must not return.
    write(shapes(2000).drop(columns="price"), project.data / "0.csv")
    subprocess.run([sys.executable, "-m", "shardfit", "rollback", project.config, f"--set=name={name}"], check=True)
    assert in_time(lambda: "version 1 stays" in artifacts_of(api, ended()[-1]).get(f"{name}-decision", ""))
    assert in_use().weights_sha256 == first.weights_sha256
    return ended()


def decisions_announced(api):
    return search(api, "events", filter={"event": {"prefix": ["shardfit."]}, "order": "ASC"})["events"]


def test_a_schedule_works_off_its_backlog_in_turn_and_announces_its_decisions(tmp_path):
    project = Project(tmp_path, has_dev=True)
    project.add_rows(300)
    with serving(project, "own", "--port", "0") as api:
        assert in_time(lambda: ended_runs(api, "own"))
        first = shardfit.load(config := shardfit.load_config(project.config, ["name=own"]))
        project.shuffle_labels()
        runs = in_time(lambda: len(found := ended_runs(api, "own")) >= 3 and found)[:3]
        events = in_time(lambda: len(found := decisions_announced(api)) >= 2 and found)
        assert "version 1 stays" in artifacts_of(api, runs[-1])["own-decision"]

    assert PASSWORDS[api] not in (tmp_path / "serve.log").read_text()
    assert [run["name"] for run in runs] == ["own: promoted version 1", "own: stopped", "own: stopped"]
    assert [run["state_type"] for run in runs] == ["COMPLETED", "FAILED", "FAILED"]
    assert all(one["end_time"] <= two["start_time"] for one, two in pairwise(runs))
    assert max(run["expected_start_time"] for run in runs) < runs[1]["start_time"]
    announced = [(each["resource"]["prefect.resource.name"], each["event"]) for each in events]
    assert announced[:2] == [("own", "shardfit.model.promoted"), ("own", "shardfit.model.stopped")]
    assert shardfit.load(config).weights_sha256 == first.weights_sha256


@pytest.mark.thorough
def test_a_server_that_is_given_gets_the_deployment_and_its_first_run(cli, prefect_url, tmp_path, monkeypatch):
    monkeypatch.setattr("prefect.serve", runner := Mock())
    (project := Project(tmp_path)).add_rows(50)
    status, output, _ = cli("serve", project.config, "--interval", "1h", "--now", "--set", "name=guest")
    assert status == 0 and "password" not in output and not (tmp_path / ".shardfit-prefect").exists()
    assert runner.call_args.args[0].name == "guest"
    first = flow_runs(prefect_url, "guest", "SCHEDULED")[0]
    assert first["parameters"] == {"config": project.config, "overrides": ["name=guest"]}


def test_runs_that_waited_in_a_copied_project_never_reach_the_original(cli, prefect_url, tmp_path, monkeypatch):
    monkeypatch.setattr("prefect.serve", Mock())
    original = Project(tmp_path / "original")
    copy = Project(tmp_path / "copy")
    options = ["--cron", "0 2 1 1 *", "--set", "name=copied"]
    assert cli("serve", original.config, *options, "--now")[0] == 0
    (by_hand,) = [run for run in flow_runs(prefect_url, "copied", "SCHEDULED") if not run["auto_scheduled"]]
    with get_client(sync_client=True) as client:
        # The scheduler backfills from the time that it is given, as it had done before `serve` went down.
        days = {"start_time": "2020-01-01T00:00Z", "end_time": "2021-06-01T00:00Z"}
        client.request("POST", f"/deployments/{by_hand['deployment_id']}/schedule", json=days)

    def missed():
        runs = flow_runs(prefect_url, "copied", "SCHEDULED")
        return [run["parameters"] for run in runs if run["expected_start_time"] < "2022"]

    assert [each["config"] for each in missed()] == [original.config] * 2
    assert cli("serve", copy.config, *options, "--set", "seed=1")[0] == 0
    assert missed() == [{"config": copy.config, "overrides": ["name=copied", "seed=1"]}] * 2
    assert [run["id"] for run in flow_runs(prefect_url, "copied", "CANCELLED")] == [by_hand["id"]]


@pytest.mark.thorough
def test_a_schedule_promotes_skips_stops_and_respects_a_rollback(tmp_path):
    """One command brings its own server. The other is given that server, and has a dev file."""
    own, guest = Project(tmp_path / "own"), Project(tmp_path / "guest", has_dev=True)
    own.add_rows(300)
    guest.add_rows(300)
    with (
        serving(own, "own", "--port", "0") as api,
        serving(guest, "guest", PREFECT_API_URL=api, PREFECT_API_AUTH_STRING=PASSWORDS[api]),
        ThreadPoolExecutor() as pool,
    ):
        histories = list(pool.map(live_through_the_nights, [api] * 2, [own, guest], ["own", "guest"], [4, 1]))
        # A busy server stores an event well after it took it.
        events = eventually(lambda: len(found := decisions_announced(api)) >= 6 and found, 300, pause=2)

    assert PASSWORDS[api] not in (own.folder / "serve.log").read_text()
    for runs, name in zip(histories, ["own", "guest"], strict=True):
        outcomes = [key for key, _ in groupby(run["name"].removeprefix(f"{name}: ") for run in runs)]
        assert outcomes == ["promoted version 1", "skipped", "promoted version 2", "stopped", "skipped"]
        assert all((run["state_type"] == "FAILED") == run["name"].endswith("stopped") for run in runs)
        assert all(one["end_time"] <= two["start_time"] for one, two in pairwise(runs))
        announced = [each["event"] for each in events if each["resource"]["prefect.resource.name"] == name]
        assert announced[:3] == [f"shardfit.model.{outcome}" for outcome in ("promoted", "promoted", "stopped")]
    # The five runs that trained once were a backlog: all were due before the second began.
    backlog = histories[0][:5]
    assert max(run["expected_start_time"] for run in backlog) < backlog[1]["start_time"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cron", "every day"], "--cron is 'every day'"),
        (["--cron", "0 0 30 2 *"], "names no time that will come"),
        (["--cron", "0 2 * * *", "--timezone", "Europe/Pari"], "Did you mean 'Europe/Paris'?"),
        (["--interval", "soon"], "--interval is 'soon'"),
        (["--interval", "1h", "--cron", "0 2 * * *"], "Give either --cron or --interval"),
        (["--interval", "1h", "--set", "store=s3://me:hunter2@bucket"], "may hold a credential"),
    ],
)
def test_a_bad_schedule_gets_one_message(cli, tmp_path, options, message):
    status, _, err = cli("serve", Project(tmp_path).config, *options)
    assert status == 2 and message in " ".join(err.split()) and "hunter2" not in err


def test_an_unreachable_server_gets_one_message(cli, tmp_path):
    with temporary_settings({PREFECT_API_URL: "http://127.0.0.1:1/api"}):
        status, _, err = cli("serve", Project(tmp_path).config, "--interval", "1h")
    assert status == 2 and "no Prefect server answers there" in " ".join(err.split())


def test_a_wrong_password_gets_one_message(cli, prefect_url, tmp_path):
    assert status_without_a_password(prefect_url) == 401
    with temporary_settings({PREFECT_API_AUTH_STRING: "me:hunter2"}):
        status, _, err = cli("serve", Project(tmp_path).config, "--interval", "1h")
    assert status == 2 and "Set PREFECT_API_AUTH_STRING" in " ".join(err.split()) and "hunter2" not in err


def test_the_password_is_the_users_own_or_is_kept_while_it_stays_private(tmp_path, monkeypatch):
    monkeypatch.setattr(serving_module, "LocalServer", server := Mock())
    monkeypatch.setattr(serving_module, "_close_stale_runs", Mock())
    server.return_value.configure_mock(client_settings={}, api_url="http://127.0.0.1:1/api")

    def password(given=""):
        settings = {PREFECT_API_URL: "", PREFECT_SERVER_API_AUTH_STRING: given}
        with temporary_settings(settings), serving_module.serving_api(tmp_path, 0):
            listener, _, chosen = server.call_args.args
            listener.close()
            return chosen

    first = password()
    assert password() == first and password("me:own") == "me:own"
    (tmp_path / "password").chmod(0o644)
    assert password() != first and (tmp_path / "password").stat().st_mode & 0o777 == 0o600
