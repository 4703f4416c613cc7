"""sync: allreduce is one large batch, on any number of workers and by either route."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import Mock

import psutil
import pytest
import torch
from local_workers import Workers
from oracles import PLAIN, assert_same_weights, on, plain_job, starting_point, step
from prefect.task_runners import ThreadPoolTaskRunner
from samples import log_entries, said, shapes_job
from servers import eventually
from torch.optim.optimizer import register_optimizer_step_post_hook

import shardfit
from shardfit.core.errors import LinkError
from shardfit.learning.training.link import Link
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.mailbox import Mailbox
from shardfit.tasks.jobs import links, shared_memory
from shardfit.tasks.jobs.allreduce import train_by_allreduce

NEAREST_ROUTE = "shared memory" if hasattr(os, "memfd_create") else "gloo"
UNEVEN = [
    *PLAIN,
    "parallel={sync: allreduce, replicas: 3, work_load: [1, 2, 5]}",
    "training={max_epochs: 2, epoch_size: 10, total_batch_size: 16, optimizer: {name: sgd, lr: 0.3, momentum: 0.5}}",
]


def pooled_loop(job, overrides, after_backward=lambda parameters: None):
    network, rounds = starting_point(job, overrides)
    optimizer = torch.optim.SGD(network.parameters(), 0.3, 0.5)
    optimizer.register_step_pre_hook(lambda *_: after_backward(network.parameters()) and None)
    steps = [batches for shards in rounds[:2] for batches in zip(*shards, strict=True)]
    assert [[len(labels) for _, labels in batches] for batches in steps] == [[2, 4, 10]] * 20
    for batches in steps:
        step(network, optimizer, *map(torch.cat, zip(*batches, strict=True)))
    return network


@pytest.mark.parametrize(("route", "taken"), [("auto", NEAREST_ROUTE), ("gloo", "gloo"), ("store", "store")])
def test_uneven_shares_equal_the_pooled_batch(train, cluster, tmp_path, route, taken):
    job = plain_job(tmp_path)
    assert_same_weights(train(job, *UNEVEN, on(cluster, route=route)), pooled_loop(job, UNEVEN))
    assert {entry["route"] for entry in log_entries(job["store"], "round")} == {taken}


def test_the_norm_is_clipped_over_all_replicas_and_partitions(train, tmp_path):
    job = plain_job(tmp_path)
    results = [train(job, *UNEVEN, "training.clip_norm=0.1", f"parallel.partitions={count}") for count in (1, 3, 7)]
    assert len({result.run for result in results}) == 3 and len({result.weights_sha256 for result in results}) == 1
    clipped = pooled_loop(job, UNEVEN, lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 0.1))
    assert_same_weights(results[0], clipped)


def test_partitions_leave_no_trace_in_compressed_rounds(train, tmp_path):
    job = shapes_job(tmp_path) | {"parallel": {"sync": "diloco", "compression": "int8"}}
    results = [train(job, "training.clip_norm=0.1", f"parallel.partitions={count}") for count in (1, 3, 7)]
    assert len({result.weights_sha256 for result in results}) == 1


def restless_job(folder):
    """Dropout, compression with feedback, and more replicas than workers."""
    folder.mkdir()
    parallel = {"sync": "allreduce", "replicas": 5, "shards_per_epoch": 10, "compression": "int8"}
    return shapes_job(folder) | {"parallel": parallel}


@pytest.fixture(scope="module")
def clean(train, tmp_path_factory):
    return train(restless_job(tmp_path_factory.mktemp("allreduce") / "clean"))


def with_work(monkeypatch, work):
    from shardfit.flows.training import allreduce as lockstep
    from shardfit.tasks.steps import Step

    monkeypatch.setattr(lockstep, "allreduce_step", Step("train", work))


def test_compression_and_its_feedback_reach_the_steps(train, clean, tmp_path):
    job = restless_job(tmp_path / "a")
    others = [train(job, change) for change in ("parallel.compression=none", "parallel.error_feedback=false")]
    assert len({result.weights_sha256 for result in [clean, *others]}) == 3


def test_workers_that_cannot_reach_each_other_use_the_store(train, cluster, clean, tmp_path, monkeypatch):
    def unreachable(job, device):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(links, "_answers", lambda host, port: False)
            return train_by_allreduce(job, device)

    with_work(monkeypatch, unreachable)
    job = restless_job(tmp_path / "a")
    with pytest.raises(ValueError, match=r"compute\.route is 'direct', but the workers cannot reach each other"):
        train(job, on(cluster, route="direct"))
    assert train(job, on(cluster)).weights_sha256 == clean.weights_sha256
    assert {entry["route"] for entry in log_entries(job["store"], "round")} == {"store"}


@pytest.mark.skipif(NEAREST_ROUTE == "gloo", reason="needs Linux's files in memory")
@pytest.mark.parametrize("late", [0, 1])
def test_a_worker_that_is_late_to_read_shared_memory_changes_nothing(train, cluster, tmp_path, monkeypatch, late):
    def dawdles(job, device):
        wait = shared_memory._Channel._wait

        def wait_and_sleep(channel):
            wait(channel)
            time.sleep(0.02 * (job.rank == late))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shared_memory._Channel, "_wait", wait_and_sleep)
            return train_by_allreduce(job, device)

    with_work(monkeypatch, dawdles)
    # So wide that each worker adds up a part of the gradient.
    job, settings = plain_job(tmp_path), [*UNEVEN, "model.hidden=[200]"]
    alone = train(job, *settings, f"store={tmp_path / 'inline'}")
    assert train(job, *settings, on(cluster)).weights_sha256 == alone.weights_sha256
    assert {entry["route"] for entry in log_entries(job["store"], "round")} == {"shared memory"}


@pytest.mark.parametrize("route", ["direct", "gloo", "store"])
def test_a_worker_that_is_killed_between_steps_restarts_the_round(train, cluster, clean, tmp_path, monkeypatch, route):
    witness = tmp_path / "killed"

    def dies_once(job, device):
        def die(*_):
            witness.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)

        if (job.round.number, job.rank) == (2, 1) and not witness.exists():
            register_optimizer_step_post_hook(die)
        return train_by_allreduce(job, device)

    with_work(monkeypatch, dies_once)
    result = train(restless_job(tmp_path / "a"), on(cluster, route=route))
    cluster.wait_for_workers(2, timeout=120)
    assert not psutil.pid_exists(int(witness.read_text())) and "round 2 starts again" in said(train)
    assert "killed by SIGKILL" in said(train)
    assert result.weights_sha256 == clean.weights_sha256


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduling policies")
def test_only_the_threads_of_a_link_are_patient(monkeypatch):
    def policy_of_a_new_thread():
        with links.starting_patient_threads(), ThreadPoolExecutor() as pool:
            return pool.submit(os.sched_getscheduler, 0).result()

    def refuse(*arguments):
        raise PermissionError

    before = os.sched_getscheduler(0)
    assert policy_of_a_new_thread() == (os.SCHED_BATCH if before == os.SCHED_OTHER else before)
    assert os.sched_getscheduler(0) == before
    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    assert policy_of_a_new_thread() == before


def test_a_task_runner_with_one_thread_gets_one_worker(prefect_url, cluster, tmp_path):
    narrow = shardfit.train.with_options(task_runner=ThreadPoolTaskRunner(max_workers=1))
    narrow(shapes_job(tmp_path), ["parallel.sync=allreduce", on(cluster, deadline_seconds=30, retries=0)])
    assert {entry["route"] for entry in log_entries(tmp_path / "store", "round")} == {"one worker"}


def seat_in(folder, rank, secret=b"ours"):
    return links.Seat(Mailbox(Store(str(folder)), "mail"), rank, 2, "127.0.0.1", secret)


def test_a_peer_without_the_rounds_secret_gets_no_gradient(tmp_path):
    def join(rank, secret):
        with links.open_link(seat_in(tmp_path, rank, secret), "direct", torch.device("cpu")):
            pytest.fail("The link was opened")

    with ThreadPoolExecutor(2) as pool:
        errors = [each.exception() for each in [pool.submit(join, 0, b"ours"), pool.submit(join, 1, b"other")]]
    assert all(isinstance(each, LinkError) for each in errors) and "no worker of this run" in str(errors)


def test_the_rendezvous_answers_what_nccl_asks_from_cpp(tmp_path):
    rendezvous = links._Rendezvous(seat_in(tmp_path, 0).mailbox)
    store = torch.distributed.PrefixStore("group", rendezvous)
    assert not store.check(["dump"])
    (store.clone() if hasattr(store, "clone") else store).set("dump", "1")
    assert store.check(["dump"]) and not store.check(["dump", "other"]) and store.get("dump") == b"1"


@pytest.mark.skipif(torch.__version__ < "2.7", reason="before, only a CUDA build has these calls")
@pytest.mark.parametrize(("fails", "ending"), [(False, "shutdown"), (True, "abort")])
def test_an_nccl_group_is_shut_down_and_only_a_failed_one_aborted(tmp_path, monkeypatch, fails, ending):
    """NCCL needs GPUs, so only the calls are checked, against those that PyTorch's backends have."""
    group = Mock(torch._C._distributed_c10d.Backend)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Mock(return_value=group), raising=False)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(links, "_tell_all", lambda seat, subject, news: [news, news])
    monkeypatch.setattr(links, "_meet", lambda seat, device: ["gpu-0", "gpu-1"])
    monkeypatch.setattr(links.DirectLink, "authenticate", Mock())
    with suppress(LinkError), links.open_link(seat_in(tmp_path, 0), "auto", torch.device("cuda")):
        if fails:
            raise LinkError
    assert [name for name, *_ in group.method_calls] == [ending]


def test_messages_to_nccl_are_packed_and_unpacked_whole():
    """NCCL needs GPUs, so its group is replaced by one that hands back what is sent."""
    link = links.NcclLink.__new__(links.NcclLink)
    Link.__init__(link, 0, 3)
    link._device = torch.device("cpu")
    link._group = Mock(alltoall=lambda arrived, sent: torch._foreach_copy_(arrived, sent) and Mock())
    sent = {1: [torch.arange(3).char(), torch.rand(4, 2).T, torch.zeros(0), torch.tensor([7])], 2: []}
    arrived = {peer: [each.new_empty(each.shape) for each in tensors] for peer, tensors in sent.items()}
    link.exchange(sent, arrived)
    torch.testing.assert_close(arrived, sent, rtol=0, atol=0)


@pytest.mark.parametrize("route", ["direct", "gloo"])
def test_workers_connect_once_for_all_rounds(train, cluster, clean, tmp_path, monkeypatch, route):
    def counting(job, device):
        connect = links._connect

        def noted(*arguments):
            (tmp_path / f"connected-{job.round.number}-{job.rank}").touch()
            return connect(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(links, "_connect", noted)
            return train_by_allreduce(job, device)

    with_work(monkeypatch, counting)
    assert train(restless_job(tmp_path / "a"), on(cluster, route=route)).weights_sha256 == clean.weights_sha256
    assert sorted(each.name for each in tmp_path.glob("connected-*")) == ["connected-1-0", "connected-1-1"]
    workers = Workers(cluster, "cpu")
    assert eventually(lambda: not any(workers.run(lambda: len(links._kept)).values()))
