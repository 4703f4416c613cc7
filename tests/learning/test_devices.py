import os
import signal

import dask
import pytest
import torch
from distributed import Client
from oracles import on
from samples import log_entries, said, settings_for, shapes_job
from servers import eventually

import shardfit
from shardfit.learning.runtime import linear
from shardfit.learning.runtime.devices import choose_device, computing
from shardfit.tasks.dask import cluster as cluster_module
from shardfit.tasks.engines import open_engine


@pytest.mark.parametrize(("cuda", "mps", "chosen"), [(True, True, "cuda"), (False, True, "cpu"), (False, False, "cpu")])
def test_auto_takes_only_a_device_that_repeats(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert choose_device("auto").type == chosen


def test_auto_does_not_mix_a_clusters_cpus_and_gpus(train, cluster, tmp_path):
    def claim_a_gpu():
        torch.cuda.real, torch.cuda.is_available = torch.cuda.is_available, lambda: True

    def own_up():
        torch.cuda.is_available = torch.cuda.real

    job = shapes_job(tmp_path)
    cluster.wait_for_workers(2, timeout=120)
    with Client(cluster, set_as_default=False) as client:
        # The first optimizer imports what would take the claim at its word.
        client.run(lambda: torch.optim.SGD([torch.zeros(1)]).step())
        client.run(claim_a_gpu, workers=(chosen := list(client.nthreads())[:1]))
        try:
            mixed = train(job, on(cluster, device="auto"), "training.optimizer.name=sgd")
        finally:
            client.run(own_up, workers=chosen)
    assert "a GPU stays idle" in said(train)
    assert len({stint["worker"] for each in log_entries(job["store"], "round") for stint in each["stints"]}) == 2
    assert mixed.weights_sha256 == train(job, "training.optimizer.name=sgd", f"store={tmp_path / 'b'}").weights_sha256


@pytest.mark.parametrize(
    ("compute", "has_runner", "device"),
    [
        ({}, False, "cuda"),
        ({}, True, "cpu"),
        ({"address": "tcp://127.0.0.1:1"}, False, "cpu"),
        ({"address": "tcp://127.0.0.1:1", "resources": {"GPU": 1}}, False, "cuda"),
    ],
)
def test_auto_is_settled_once_for_all_workers(monkeypatch, compute, has_runner, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    config = shardfit.load_config(settings_for("a.csv") | {"compute": compute})
    with open_engine(config, print, has_runner=has_runner) as engine:
        assert engine.compute.device == device


@pytest.mark.skipif(torch.__version__ < "2.9", reason="needs the switches for each kind of kernel")
@pytest.mark.parametrize("by_the_old_switch", [True, False])
def test_float32_is_not_rounded_to_tf32_and_the_callers_choice_comes_back(by_the_old_switch):
    backends, compute = torch.backends, shardfit.load_config(settings_for("a.csv")).compute
    kernels = [backends.cudnn.rnn, backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul]
    try:
        if by_the_old_switch:
            torch.set_float32_matmul_precision("medium")
        else:
            backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision = "tf32", "bf16"
        with computing(compute):
            assert [each.fp32_precision for each in kernels] == ["ieee"] * 4
            assert not backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
        assert [each.fp32_precision for each in kernels] == ["tf32", "tf32", "tf32", "bf16"]
        assert backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_an_absent_device_is_an_error_not_a_fallback(train, tmp_path, monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(shardfit.InputError, match=f"compute.device is '{device}'"):
        train(shapes_job(tmp_path), f"compute.device={device}")
    assert not (tmp_path / "store").exists()


def test_each_worker_sees_one_gpu_and_the_allocator_settings_even_after_a_slow_restart(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["H100", "T4", "H100"].__getitem__)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,4,3")
    config = shardfit.load_config(settings_for("a.csv"), ["compute={}", "parallel.replicas=4"])
    with (
        # With this little patience, any restart is slow.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "100ms"}),
        # The suite's own cluster leaves Dask set to fork, which a GPU's worker never is.
        dask.config.set({"distributed.worker.multiprocessing-method": "spawn"}),
        cluster_module.local_cluster(config) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        address, victim = client.run(os.getpid).popitem()
        os.kill(victim, signal.SIGKILL)
        assert eventually(lambda: len(client.nthreads().keys() - {address}) == 2, seconds=120)
        # A worker that the cluster has given up still shows for a moment.
        assert len(cluster.workers) == 2
        environments = client.run(lambda: dict(os.environ)).values()
    assert sorted(each["CUDA_VISIBLE_DEVICES"] for each in environments) == ["3", "5"]
    assert all(each.items() >= cluster_module.ALLOCATOR_SETTINGS.items() for each in environments)
    assert {each["NCCL_SOCKET_IFNAME"] for each in environments} == {"=lo"}


def test_workers_take_only_the_chosen_gpus(monkeypatch):
    def gpus(chosen):
        config = shardfit.load_config(settings_for("a.csv"), [f"compute={{device: cuda, gpus: {chosen}}}"])
        return cluster_module.visible_gpus(config)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,8")
    assert gpus([2, 0]) == ["8", "5"]
    with pytest.raises(shardfit.InputError, match=r"compute.gpus is \[3\]"):
        gpus([3])


def test_steps_never_read_a_value_back(train, tmp_path, monkeypatch):
    """Reading a tensor's value would make the host wait for a GPU. The count must not follow the steps."""
    reads = []
    for method in ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy"):
        original = getattr(torch.Tensor, method)
        monkeypatch.setattr(torch.Tensor, method, lambda self, original=original: reads.append(1) or original(self))
    job = shapes_job(tmp_path)
    train(job)

    def reads_with(batch_size):
        reads.clear()
        train(job, f"training.batch_size={batch_size}")
        return len(reads)

    assert 0 < reads_with(8) == reads_with(64)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_layer_on_onednn_has_the_gradients_of_a_plain_one(monkeypatch):
    monkeypatch.setattr(linear, "prefers_onednn", lambda: True)
    torch.manual_seed(0)
    layer, inputs = linear.Linear(301, 257), torch.randn(131, 301, requires_grad=True)
    outputs, expected = layer(inputs), inputs @ layer.weight.T + layer.bias
    assert "Dense" in outputs.grad_fn.name()
    upstream, leaves = torch.randn_like(outputs), [inputs, *layer.parameters()]
    found, wanted = ([each, *torch.autograd.grad(each, leaves, upstream)] for each in (outputs, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)
