"""A replica's state stays on its worker, and a loss of it changes no weight."""

import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from faulty_s3 import flipped
from oracles import on
from samples import after_round, interrupted_after_round, log_entries, restless_job, said
from servers import has_ended
from trap import Trap

from shardfit.flows.runtime.progress import RoundDone, listening
from shardfit.flows.training import local_rounds
from shardfit.flows.training.placement import ReplicaPlacement
from shardfit.storage.fs.store import Store
from shardfit.tasks.dask.members import Worker
from shardfit.tasks.jobs import resident
from shardfit.tasks.jobs.shard import train_shard
from shardfit.tasks.steps import Step

ROUNDS = 12


def long_job(folder, trap=None, **parallel):
    job = restless_job(folder, trap)
    return job | {"parallel": {"replicas": 2, "shards_per_epoch": 8} | parallel}


def lose_all():
    assert resident._kept
    resident._kept.clear()


@pytest.mark.parametrize(
    "parallel",
    [
        {"sync": "diloco", "replicas": 3},
        {"sync": "elastic", "work_load": [1, 2]},
        {"compression": "int8", "error_feedback": True},
        {"compression": "topk", "partitions": 2},
    ],
    ids=["a replica sits out", "elastic", "int8", "topk"],
)
def test_a_replay_gives_the_state_that_would_have_been_written(train, tmp_path, monkeypatch, parallel):
    with monkeypatch.context() as patch:
        patch.setattr(local_rounds, "writes_every_state", lambda _: True)
        written = train(job := long_job(tmp_path / "written", **parallel))
    assert not any(each["checkpoint"]["replays"] for each in log_entries(job["store"], "round"))
    with after_round(2, lose_all), after_round(8, lose_all):
        replayed = train(job := long_job(tmp_path / "lost", **parallel))
    assert all(log_entries(job["store"], "round")[number - 1]["checkpoint"]["replays"] for number in (2, 8))
    assert replayed.weights_sha256 == written.weights_sha256 and not resident._kept


@pytest.fixture(scope="module")
def clean(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    trap = Trap(folder / "trap")
    return train(long_job(folder, trap)).weights_sha256, trap.steps, trap.steps // (2 * ROUNDS)


def test_a_loss_costs_at_most_four_rounds_and_a_second_one_nothing(train, clean, trap, tmp_path):
    with after_round(8, lose_all), after_round(9, lose_all):
        result = train(long_job(tmp_path, trap))
    assert (result.weights_sha256, trap.steps) == (clean[0], clean[1] + 2 * 4 * clean[2])


def test_a_long_replay_never_reaches_into_an_earlier_epoch(train, tmp_path, monkeypatch):
    monkeypatch.setattr(local_rounds, "_BRIEF_SECONDS", 0)
    train(job := long_job(tmp_path, shards_per_epoch=6))
    rounds = log_entries(job["store"], "round")
    assert all({past["epoch"] for past in each["checkpoint"]["replays"]} == {each["epoch"]} for each in rounds)


def test_a_worker_without_room_writes_the_state_and_replays_nothing(train, clean, trap, tmp_path, monkeypatch):
    monkeypatch.setattr(resident, "MOST_BYTES", 1)
    counts = []
    with listening(lambda event: isinstance(event, RoundDone) and counts.append(len(resident._kept))):
        result = train(long_job(tmp_path, trap))
    # The weights, and one of the two states.
    assert (result.weights_sha256, trap.steps, max(counts)) == (*clean[:2], 2)


def test_a_damaged_state_that_shows_late_does_not_cost_the_whole_run(train, clean, trap, tmp_path):
    job = long_job(tmp_path, trap)
    with interrupted_after_round(11):
        train(job)
    victim = max(Path(job["store"]).glob("*/runs/*/blocks/*-optimizer-*"))
    victim.write_bytes(flipped(victim.read_bytes()))
    assert train(job).weights_sha256 == clean[0]
    assert victim.name in said(train) and "from round 8, the last good one" in said(train)


@pytest.mark.parametrize(("role", "replayed"), [("optimizer", 4), ("gradient", 0)], ids=["during", "after"])
def test_a_death_and_a_background_write(train, cluster, clean, trap, tmp_path, monkeypatch, role, replayed):
    witness = tmp_path / "killed"

    def dies_once(job, device):
        write, folder = Store.write, Path(job.spec.blocks.url)

        def dying(store, name, content, **options):
            if role in name:
                while role == "gradient" and not any(folder.glob("00000005-state-receipt-1-*.json")):
                    time.sleep(0.01)
                witness.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            write(store, name, content, **options)

        if (job.round.number, job.replica) == (5, 1) and not witness.exists():
            Store.write = dying
        return train_shard(job, device)

    cluster.wait_for_workers(2, timeout=120)
    monkeypatch.setattr(local_rounds, "train_step", Step("train", dies_once))
    result = train(long_job(tmp_path, trap), on(cluster))
    cluster.wait_for_workers(2, timeout=120)
    assert has_ended(int(witness.read_text())) and result.weights_sha256 == clean[0]
    assert replayed * clean[2] <= trap.steps - clean[1] <= (replayed + 1) * clean[2]


def test_replicas_write_their_state_before_they_move_to_a_new_or_quicker_worker():
    present = [Worker("a", "")]
    placement = ReplicaPlacement(SimpleNamespace(workers=lambda *_: list(present)))
    spec = SimpleNamespace(config=SimpleNamespace(parallel=SimpleNamespace(replicas=8, work_load=None)))

    def round_(unwritten, seconds=lambda worker: 1):
        jobs = [SimpleNamespace(spec=spec, replica=n, state=SimpleNamespace(replays=unwritten[n])) for n in range(8)]
        places, shard = placement.place(jobs), SimpleNamespace(steps={"main": 1})
        reports = (SimpleNamespace(seconds=seconds(each.worker.address), shard=shard) for each in places)
        placement.learn_from([SimpleNamespace(replica=n, report=each) for n, each in enumerate(reports)])
        return "".join(each.worker.address for each in places), [each.stays for each in places]

    where, stays = round_([False] * 8)
    present.append(Worker("b", ""))
    where, stays = round_(stays)
    assert (where, sum(stays)) == ("a" * 8, 4)
    where, stays = round_(stays, {"a": 1, "b": 1.4}.get)
    assert (where, stays) == round_(stays, {"a": 1, "b": 3}.get) == ("aaaabbbb", [True] * 8)
    assert round_(round_(stays, {"a": 1, "b": 3}.get)[1])[0].count("a") == 6
    del present[0]
    assert round_([True] * 8) == ("b" * 8, [True] * 8)
