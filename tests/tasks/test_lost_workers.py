"""Workers that die, stop, hang and run out of things."""

import errno
import json
import os
import resource
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from distributed import Client, get_worker
from distributed.comm.core import CommClosedError
from oracles import on
from samples import after_round, log_entries, restless_job, said, shapes_job
from servers import eventually, has_ended
from trap import Trap

import shardfit
from shardfit.flows.runtime.progress import listening
from shardfit.flows.training import local_rounds
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.traffic import ROUNDS_BETWEEN_STATES
from shardfit.tasks.dask.deadlines import Deadlines
from shardfit.tasks.jobs.shard import train_shard
from shardfit.tasks.steps import Step


@pytest.fixture(scope="module")
def clean(train, tmp_path_factory):
    """The hash, the steps of the whole run, and those of one shard."""
    folder = tmp_path_factory.mktemp("clean")
    trap = Trap(folder / "trap")
    result = train(restless_job(folder, trap))
    return result.weights_sha256, trap.steps, trap.steps / 18


@pytest.fixture
def workers(cluster):
    cluster.wait_for_workers(2, timeout=120)
    yield cluster
    cluster.wait_for_workers(2, timeout=120)


def train_with(monkeypatch, work):
    monkeypatch.setattr(local_rounds, "train_step", Step("train", work))


@pytest.mark.thorough
def test_one_of_four_workers_killed_four_times_loses_only_its_own_shards(train, clean, trap, tmp_path):
    running, _ = trap.catch(train, restless_job(tmp_path, trap), "compute={workers: 4, device: cpu}")
    for kills in range(1, 5):
        victim = trap.caught()
        os.kill(victim, signal.SIGSTOP)
        trap.bait() if kills < 4 else trap.let_go()
        os.kill(victim, signal.SIGKILL)
        assert eventually(lambda victim=victim: has_ended(victim))
    weights_sha256, steps, _ = clean
    assert running.result(180).weights_sha256 == weights_sha256
    assert said(train).count("died or left") == said(train).count("killed by SIGKILL") == 4
    assert steps + 4 <= trap.steps <= steps + 4 * (1 + ROUNDS_BETWEEN_STATES) * clean[2]


def test_a_result_that_is_cut_off_on_its_way_is_asked_for_again(train, clean, workers, trap, tmp_path, monkeypatch):
    faults, gather = [CommClosedError("reset"), OSError("Timed out trying to connect")], Client._gather_remote

    async def cut_off(*arguments):
        if faults and trap.steps:
            raise faults.pop()
        return await gather(*arguments)

    monkeypatch.setattr(Client, "_gather_remote", cut_off)
    assert train(restless_job(tmp_path, trap), on(workers)).weights_sha256 == clean[0]
    assert not faults and "cut off with the scheduler" in said(train)


def test_a_shard_whose_worker_dies_before_it_answers_counts_once_and_is_not_trained_again(
    train, workers, clean, trap, tmp_path, monkeypatch
):
    witness = tmp_path / "killed"

    def dies_once(job, device):
        result = train_shard(job, device)
        if (job.round.number, job.replica) == (4, 1) and not witness.exists():
            witness.write_text(str(os.getpid()))
            (tmp_path / "began").write_text(repr(result.report.began))
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    train_with(monkeypatch, dies_once)
    result = train(job := restless_job(tmp_path, trap), on(workers))
    assert has_ended(int(witness.read_text())) and "left epoch 2, round 4, shard 5 undone" in said(train)
    assert "It was killed by SIGKILL" in said(train)
    assert result.weights_sha256 == clean[0]
    assert log_entries(job["store"], "round")[3]["stints"][1]["began"] == float((tmp_path / "began").read_text())


@pytest.mark.parametrize(
    ("sent", "limit", "news"),
    [(signal.SIGSTOP, {"silence_seconds": 4}, "was silent"), (None, {"deadline_seconds": 6}, "at its deadline")],
    ids=["stopped", "hung"],
)
@pytest.mark.thorough
def test_a_stuck_worker_is_replaced(train, workers, clean, trap, tmp_path, sent, limit, news):
    running, victim = trap.catch(train, restless_job(tmp_path, trap), on(workers, **limit))
    if sent:
        os.kill(victim, sent)
    assert running.result(120).weights_sha256 == clean[0]
    assert news in said(train) and eventually(lambda: has_ended(victim))


def test_a_shard_that_always_dies_fails_by_name_and_the_finished_ones_are_kept(
    train, workers, clean, trap, tmp_path, monkeypatch
):
    def always_dies(job, device):
        if (job.round.number, job.replica) == (2, 2):
            eventually(lambda: len(list(Path(job.spec.blocks.url).glob("00000002-receipt-*.json"))) == 2, 60)
            (tmp_path / f"death-{os.getpid()}").touch()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os._exit(7) if len(list(tmp_path.glob("death-*"))) == 1 else os.kill(os.getpid(), signal.SIGSEGV)
        return train_shard(job, device)

    job = restless_job(tmp_path, trap)
    with monkeypatch.context() as patch:
        train_with(patch, always_dies)
        with pytest.raises(shardfit.ShardfitError, match="epoch 1, round 2, shard 6 lost its worker each time") as end:
            train(job, on(workers, retries=1))
    assert "It exited with status 7" in said(train)
    assert "killed by SIGSEGV" in str(end.value) and "memory" not in str(end.value)
    assert len(list(tmp_path.glob("death-*"))) == 2
    began = [json.loads(path.read_text())["began"] for path in Path(job["store"]).glob("**/00000002-receipt-*.json")]
    assert train(job).weights_sha256 == clean[0]
    assert len(set(began) & {each["began"] for each in log_entries(job["store"], "round")[1]["stints"]}) == 2


@pytest.mark.thorough
def test_a_worker_that_dask_closes_is_reported_with_its_reason(train, tmp_path, monkeypatch):
    def closes(job, device):
        worker = get_worker()
        worker.loop.add_callback(worker.close, reason="made-up-fault", executor_wait=False)
        eventually(lambda: False)

    train_with(monkeypatch, closes)
    with pytest.raises(shardfit.ShardfitError, match="closed by Dask, for the reason 'made-up-fault'"):
        train(shapes_job(tmp_path), "compute={workers: 1, device: cpu, retries: 0}", "parallel.replicas=1")


def test_a_deadline_follows_the_slowest_job_of_its_kind():
    deadlines = Deadlines(None)
    deadlines.met("train", 100)
    deadlines.met("train", 1)
    deadlines.met("reduce", 1)
    assert [deadlines.of(kind) for kind in ("train", "reduce", "evaluate")] == [1000, 300, 7200]
    deadlines.missed("train", 1000)
    assert deadlines.of("train") == 2000


def test_running_out_of_memory_says_so_and_the_run_resumes(train, clean, trap, tmp_path, monkeypatch):
    def greedy(job, device):
        torch.empty(1 << 60 if job.round.number == 3 else 1, dtype=torch.uint8)
        return train_shard(job, device)

    job = restless_job(tmp_path, trap)
    with monkeypatch.context() as patch:
        train_with(patch, greedy)
        with pytest.raises(shardfit.ShardfitError, match="ran out of memory at epoch 2, round 3, shard 1"):
            train(job)
    assert train(job).weights_sha256 == clean[0] and "after round 2" in said(train)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_says_so_and_the_run_resumes(train, clean, trap, tmp_path, monkeypatch):
    job, write_bytes = restless_job(tmp_path, trap), Path.write_bytes
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("r+b", buffering=0))  # noqa: SIM115
        with pytest.raises(shardfit.ShardfitError, match=r"The disk of .* is full, at main.*TMPDIR"):
            train(job)

    def fill_up():
        patch.setattr(Path, "write_bytes", lambda _, content: write_bytes(Path("/dev/full"), content))

    with (
        monkeypatch.context() as patch,
        after_round(2, fill_up),
        pytest.raises(shardfit.StoreError, match=f"{os.strerror(errno.ENOSPC)}. The disk is full"),
    ):
        train(job)
    assert train(job).weights_sha256 == clean[0] and "after round 2" in said(train)


def test_neither_the_flow_nor_dask_nor_the_store_keeps_what_passes_through(train, workers, tmp_path, monkeypatch):
    job, read, seen, sizes = shapes_job(tmp_path), Store.read, [], []
    monkeypatch.setattr(Store, "read", lambda store, name: seen.append(len(content := read(store, name))) or content)

    def measure(_):
        stored = sum(path.stat().st_size for path in Path(job["store"]).glob("*/runs/*/blocks/*"))
        sizes.append((stored, len(workers.scheduler.tasks)))

    with listening(measure):
        result = train(
            job, on(workers), "model.hidden=[400, 400]", "parallel.shards_per_epoch=16", "tracking.report=true"
        )
    assert "skill lost when shuffled" in Path(result.report).read_text()
    model = Path(result.model, "weights.safetensors").stat().st_size
    assert len(log_entries(job["store"], "round")) == 16 and max(seen) < model / 10
    # Three generations of two moments for two replicas, the weights of eleven rounds, and the open round's gradients.
    assert (
        max(stored for stored, _ in sizes) < (3 * 4 + 11 + 2) * model * 1.05 and max(tasks for _, tasks in sizes) <= 4
    )
