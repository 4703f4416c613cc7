"""One writer for each run and each registry."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from samples import Project, log_entries, restless_job, said
from servers import Processes, eventually, in_background

import shardfit
from shardfit.core.errors import LeaseError
from shardfit.flows.retraining.retention import apply_retention
from shardfit.flows.runtime.progress import listening
from shardfit.storage.fs import lease
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.run import Run
from shardfit.storage.runs.run_history import RunHistory


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_second_run_exits_with_the_holders_name_or_waits_for_its_result(train, trap, tmp_path):
    job, heard = restless_job(tmp_path, trap), []
    first, _ = trap.catch(train, job)
    with pytest.raises(shardfit.StoreError, match=f"held by process {os.getpid()} on .*compute.when_busy"):
        shardfit.train(job, ["compute.when_busy=exit"])
    with listening(heard.append):
        second = in_background(shardfit.train, job)
    assert eventually(lambda: any("Waiting until it ends" in str(event) for event in heard))
    trap.let_go()
    assert first.result(60) == second.result(60) and len(log_entries(job["store"], "round")) == 6


def test_of_racing_processes_one_holds_the_lease_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.001)
    inside, crowds = set(), []

    def take_turns(_):
        for _ in range(5):
            with RunHistory(Store(f"{tmp_path}/runs/a")).lease.held(60, lambda news: None):
                inside.add(threading.get_ident())
                time.sleep(0.002)
                crowds.append(len(inside))
                inside.remove(threading.get_ident())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(take_turns, range(4)))
    assert crowds == [1] * 20


@pytest.mark.parametrize("clock_ahead", [0, 3600])
def test_a_holder_on_another_machine_counts_for_as_long_as_its_heart_beats(tmp_path, monkeypatch, clock_ahead):
    ours, theirs = (RunHistory(Store(f"{tmp_path}/runs/a")).lease for _ in range(2))
    with theirs.held(1):
        monkeypatch.setattr(lease, "_this_machine", lambda: "another")
        time.sleep(1.2)
        with pytest.raises(LeaseError, match="is held by"), ours.held(1):
            pass
        theirs._renew = lambda claim: None
        time.sleep(0.1)
        (heartbeat,) = (tmp_path / "leases").iterdir()
        heartbeat.write_text(str(int((time.time() + clock_ahead) * 1000)))
        waits = []
        with ours.held(1, waits.append), pytest.raises(LeaseError, match="lost its lease"):
            theirs.check()
    assert len(waits) == 1


@pytest.mark.parametrize("moment", ["_append", "_prune"])
def test_a_holder_that_wakes_late_neither_commits_nor_prunes(train, tmp_path, monkeypatch, moment):
    """It sleeps just before a commit, or between the commit and pruning. Meanwhile a rival finishes the run."""
    job, act, after = restless_job(tmp_path), getattr(Run, moment), []

    def overslept(run, *entry):
        if run.rounds_done == 3:
            monkeypatch.undo()
            lease._held_here.clear()
            # As a rival's clock might, the commit finds the lease run out before the holder does.
            run.lease._has_lapsed = moment == "_prune"
            after.extend([in_background(shardfit.train, job).result(), files_in(tmp_path / "store")])
        act(run, *entry)

    monkeypatch.setattr(Run, moment, overslept)
    with pytest.raises(LeaseError, match="lost its lease on run"):
        train(job)
    now = {path: content for path, content in files_in(tmp_path / "store").items() if "leases" not in path.parts}
    assert now == after[1] and train(job) == after[0] and "already finished" in said(train)


@pytest.mark.thorough
def test_a_retrain_that_is_suspended_past_its_lease_cannot_move_the_champion(prefect_url, trap, tmp_path):
    project = Project(tmp_path, has_dev=True)
    project.add_rows(300)
    settings = [f"model={trap.model}", "compute.silence_seconds=2"]
    command = [sys.executable, "-m", "shardfit", "retrain", project.config, *(f"--set={each}" for each in settings)]
    trap.bait()
    with Processes(tmp_path) as processes:
        sleeper = processes.start("sleeper", *command, PREFECT_API_URL=prefect_url)
        assert trap.caught() == sleeper.pid
        sleeper.send_signal(signal.SIGSTOP)
        # New data, so that the two share no run, and only the registry's lease stands between them.
        project.add_rows(300)
        winner = project.retrain(*settings)
        logs = {path: content for path, content in files_in(project.store).items() if "log" in path.parts}
        trap.let_go()
        sleeper.send_signal(signal.SIGCONT)
        assert sleeper.wait(60) == 1 and "lost its lease" in processes.log_of("sleeper")
    holders = [entry.pid for entry in project.registry._log.entries if entry.kind == "lease"]
    assert holders == [sleeper.pid, os.getpid()]
    assert {path: content for path, content in files_in(project.store).items() if "log" in path.parts} == logs
    assert (winner.decision, project.registry.champion().version.result.run) == ("promoted", winner.run)


def test_a_stale_holder_of_the_registry_neither_decides_nor_removes(prefect_url, tmp_path):
    project = Project(tmp_path, has_dev=True)
    project.add_rows(300)
    project.retrain()
    stale = project.registry
    with stale.lease.held(60):
        lease._held_here.clear()
        with project.registry.lease.held(60):
            (under_way := project.store / "sample/registry/versions/0002-rival").mkdir()
            with pytest.raises(LeaseError):
                stale.decline(stale.decisions[0].model_copy(update={"against": 1, "version": None}))
            with pytest.raises(LeaseError):
                apply_retention(stale, 1, 60)
    assert under_way.exists() and len(project.registry.decisions) == 1


def test_a_log_that_was_deleted_and_begun_anew_still_fences_its_old_holder(tmp_path):
    old, new = (RunHistory(Store(f"{tmp_path}/runs/a")) for _ in range(2))
    with old.lease.held(60):
        new.delete()
        with new.lease.held(60), pytest.raises(LeaseError):
            old.sweep()


def test_a_rollback_cannot_land_on_a_version_that_retention_is_removing(prefect_url, tmp_path, monkeypatch):
    project = Project(tmp_path, has_dev=True)
    for _ in range(3):
        project.add_rows(300)
        project.retrain("retrain.margin=-1", "training.max_epochs=1")
    # Retention comes between the rollback's look at the weights and its commit.
    monkeypatch.setattr(
        "shardfit.storage.registry.registry.verified_weights", lambda *_: apply_retention(project.registry, 1, 60)
    )
    with pytest.raises(shardfit.InputError, match="no longer has version 1"):
        project.registry.roll_back(1)
    assert project.registry.champion().version.number == 3
