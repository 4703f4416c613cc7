"""A GPU that fails or fills up, and NCCL. On the CPU, each fault is imitated at the place where CUDA reports it."""

import pytest
import torch
from samples import log_entries, said, shapes_job
from servers import has_ended

import shardfit
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.mailbox import Mailbox
from shardfit.tasks.jobs import links

ALLREDUCE = "parallel.sync=allreduce"


def ruin_of(device):
    def index_out_of_range():
        torch.zeros(2, device="cuda")[torch.tensor([5], device="cuda")].cpu()

    def imitation():
        from shardfit.tasks.jobs import runner

        runner.failure_of = lambda _: "CUDA error: device-side assert triggered"
        raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")

    return index_out_of_range if device == "cuda" else imitation


@pytest.mark.parametrize("mode", ["average", "allreduce"])
def test_a_worker_whose_gpu_has_failed_is_replaced(train, workers, tmp_path, mode):
    job = shapes_job(tmp_path, rows=200) | {"parallel": {"sync": mode}}
    alone = train(job, f"compute.device={workers.device}", f"store={tmp_path / 'alone'}")
    with workers.failing_once(tmp_path, ruin_of(workers.device)) as victims:
        result = train(job, workers.setting())
    assert "device-side assert" in said(train)
    assert has_ended(*victims)
    assert result.weights_sha256 == alone.weights_sha256


def test_running_out_of_memory_in_an_exchange_is_not_tried_again(train, workers, tmp_path):
    device = workers.device

    def fill_memory_in_each_exchange():
        from shardfit.tasks.jobs import links

        def start(*_):
            if device == "cuda":
                torch.empty(2**40, device="cuda")
            raise torch.OutOfMemoryError("CUDA out of memory")

        for link in (links.GlooLink, links.NcclLink):
            link.real_start = link.start
            link.start = start

    def undo():
        from shardfit.tasks.jobs import links

        for link in (links.GlooLink, links.NcclLink):
            link.start = link.real_start

    workers.run(fill_memory_in_each_exchange)
    try:
        with pytest.raises(shardfit.ShardfitError, match="ran out of memory"):
            train(shapes_job(tmp_path, rows=200), ALLREDUCE, workers.setting())
    finally:
        workers.run(undo)
    assert "starts again" not in said(train)


def test_gloo_takes_over_if_nccl_does_not_start(train, workers, tmp_path):
    """NCCL refuses two workers on one GPU, so they claim to have one each."""
    device = workers.device
    if torch.cuda.device_count() > 1 and device == "cuda":
        pytest.skip("NCCL starts where each worker has a GPU")

    def claim_a_gpu_each():
        from unittest import mock

        import torch.distributed as dist

        from shardfit.tasks.jobs import links

        meet = links._meet
        mock.patch.object(links, "_meet", lambda seat, _: meet(seat, torch.device("cpu")) and ["a", "b"]).start()
        if device == "cpu":
            refusal = RuntimeError("NCCL error in: NCCLUtils.cpp, invalid usage\nLast error:\nDuplicate GPU detected")
            mock.patch.object(dist, "is_nccl_available", return_value=True).start()
            mock.patch.object(dist, "ProcessGroupNCCL", side_effect=refusal, create=True).start()
            opening = links.open_link
            mock.patch(
                "shardfit.tasks.jobs.allreduce.open_link",
                lambda seat, route, _: opening(seat, route, torch.device("cuda")),
            ).start()

    def own_up():
        from unittest import mock

        mock.patch.stopall()

    job = shapes_job(tmp_path, rows=200)
    alone = train(job, ALLREDUCE, f"compute.device={device}", f"store={tmp_path / 'alone'}")
    workers.run(claim_a_gpu_each)
    try:
        result = train(job, ALLREDUCE, workers.setting())
    finally:
        workers.run(own_up)
    assert said(train).count("NCCL did not start") == 1
    assert "Duplicate GPU detected" in said(train)
    assert {entry["route"] for entry in log_entries(job["store"], "round")} == {"gloo"}
    assert result.weights_sha256 == alone.weights_sha256


@pytest.mark.gpu
def test_nccl_carries_every_type_that_an_exchange_sends(tmp_path, monkeypatch):
    """A group of one, which is all that one GPU allows."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    monkeypatch.setenv("NCCL_RAS_ENABLE", "0")
    seat = links.Seat(Mailbox(Store(str(tmp_path)), "mail"), 0, 1, "127.0.0.1", b"secret")
    link = links.DirectLink(seat, torch.device("cuda"))
    link.authenticate(seat.secret)
    types = (torch.float32, torch.bfloat16, torch.int8, torch.int64)
    sent = {str(each): torch.arange(6, device="cuda").to(each).view(1, 6) for each in types}
    torch.testing.assert_close(link.swap(sent), sent)
    link.close(is_done=True)
