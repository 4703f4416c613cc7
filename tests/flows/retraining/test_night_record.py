"""Every night is on the record, in the order of the log, and none leaves more behind than it must."""

import errno
import json
import os
import signal
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from samples import Interrupted, Project, shapes, write

import shardfit
from shardfit import InputError
from shardfit.flows.runtime.run_page import RunPage
from shardfit.storage.fs import numbered_log
from shardfit.storage.registry.registry import Registry

ALWAYS = "retrain.margin=-9"
KILLED_NIGHT = """
import os, signal, sys, shardfit, shardfit.flows.retrain as flow
flow.run_night = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
shardfit.retrain(sys.argv[1])
"""


@pytest.fixture
def project(prefect_url, tmp_path):
    project = Project(tmp_path)
    project.add_rows(300)
    return project


def break_the_data(project):
    write(shapes(200, seed=5).drop(columns="price").eval("mass = mass * 1000"), project.data / "bad.csv")


def flat(text):
    return " ".join(text.split())


def test_a_stopped_night_shows_everywhere_until_a_later_one_ends_well(project, cli):
    project.retrain()
    break_the_data(project)
    for _ in range(2):
        with pytest.raises(InputError):
            project.retrain()
    for command in ("runs", "models"):
        out = flat(cli(command, project.config)[1])
        assert "2 nights up to night 3 stopped" in out and "the column 'mass'" in out
        nights = json.loads(cli(command, project.config, "--json")[1])["nights"]
        assert [night["outcome"] for night in nights] == ["promoted", "stopped", "stopped"]
        assert nights[-1]["row_changes"]["main"]["new"] == 200
    cli("report", project.config, "-o", "page.html")
    page = Path("page.html").read_text()
    assert page.index("The last night stopped") < page.index("mass") < page.index("Promoted")
    (project.data / "bad.csv").unlink()
    assert [project.retrain().decision for _ in range(2)] == ["skipped"] * 2 and len(project.registry.nights) == 4
    cli("report", project.config, "-o", "page.html")
    assert "last night" not in Path("page.html").read_text()
    assert not any("stopped" in cli(command, project.config)[1] for command in ("runs", "models"))


def test_a_first_night_that_finds_no_file_has_a_report(project, cli):
    (project.data / "0.csv").unlink()
    with pytest.raises(InputError):
        project.retrain()
    assert cli("report", project.config, "-o", "page.html")[0] == 0
    assert "matches no file" in Path("page.html").read_text()


def test_the_result_the_terminal_and_the_report_say_how_the_rows_differ(project, cli):
    project.retrain()
    project.add_rows(100)
    said = "100 new, 0 changed, 0 repeated, 0 vanished and 300 unchanged"
    assert said in flat(cli("retrain", project.config, "--set", "tracking.report=true")[1])
    assert said in next(project.store.glob("*/runs/*/report.html")).read_text()


def test_failed_nights_are_logged_and_leave_one_copy_of_the_rows(project, cli, monkeypatch):
    project.retrain()

    def fail(*_):
        raise Interrupted("no power")

    monkeypatch.setattr("shardfit.flows.train.train_epochs", fail)
    for seed in range(1, 4):
        write(shapes(300 + seed).drop(columns="price"), project.data / "0.csv")
        with pytest.raises(Interrupted):
            project.retrain()
    home = project.store / "sample"
    assert len(list(home.glob("prepared/*/train-*"))) == 1 and len(list(home.glob("rows/blocks/rows-*"))) == 2
    assert "3 nights up to night 4 failed" in flat(cli("runs", project.config)[1])


def test_a_killed_night_shows_at_once_and_stays_on_the_record(project, cli, prefect_url):
    project.retrain()
    project.add_rows(100)
    command = [sys.executable, "-c", KILLED_NIGHT, project.config]
    killed = subprocess.run(command, env=os.environ | {"PREFECT_API_URL": prefect_url}, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert "Night 2 failed" in flat(cli("runs", project.config)[1])
    cli("report", project.config, "-o", "page.html")
    assert "The last night failed" in Path("page.html").read_text()
    for _ in range(2):
        project.retrain(ALWAYS)
    nights = json.loads(cli("runs", project.config, "--json")[1])["nights"]
    assert [night["outcome"] for night in nights] == ["promoted", "failed", "promoted"]
    assert "killed" in nights[1]["reason"]


def test_a_full_disk_is_freed_by_lowering_keep(project, monkeypatch):
    for _ in range(4):
        project.add_rows(100)
        project.retrain(ALWAYS)

    def used():
        return sum(each.stat().st_size for each in project.store.rglob("*") if each.is_file())

    size = used()
    refused = []
    write_bytes = Path.write_bytes

    def within_the_disk(path, content):
        if path.is_relative_to(project.store) and used() + len(content) > size:
            refused.append(path)
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", within_the_disk)
    assert project.retrain(ALWAYS, "retrain.keep=1").decision == "skipped"
    assert refused and project.registry.kept() == [3, 4]


def test_runs_are_ordered_by_the_store_and_not_by_the_clock(project, cli, monkeypatch):
    class YearAhead(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(days=365)

    with monkeypatch.context() as patch:
        patch.setattr(numbered_log, "datetime", YearAhead)
        first = project.retrain().run
    second = shardfit.train(project.config, ["seed=1"]).run
    runs = json.loads(cli("runs", project.config, "--json")[1])["runs"]
    assert [run["run"] for run in runs] == [first, second] and runs[0]["at"] > runs[1]["at"]


def test_the_next_run_sends_the_event_of_a_night_that_died_after_its_commit(project, monkeypatch):
    sent = []
    promote = Registry.promote

    def promote_and_die(*arguments):
        promote(*arguments)
        raise Interrupted

    monkeypatch.setattr(RunPage, "emit", lambda _, outcome, **payload: sent.append((outcome, payload["version"])))
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Registry, "promote", promote_and_die)
        project.retrain()
    assert sent == [] and project.registry.champion_number == 1
    for _ in range(2):
        assert project.retrain().decision == "skipped" and sent == [("promoted", 1)]
