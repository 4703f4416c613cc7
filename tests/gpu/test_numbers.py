"""Weights repeat on a device, and stay near the CPU's."""

import pytest
import torch
from corpus import text_job
from safetensors.torch import load_file
from samples import shapes_job

import shardfit
from shardfit.learning.runtime.devices import cuda_kernels
from shardfit.tasks.jobs.runner import run_job

MODES = {
    "diloco": "parallel={sync: diloco, compression: int8, partitions: 2}",
    "topk": "parallel={sync: average, compression: topk}",
    "elastic": "parallel={sync: elastic}",
    "allreduce": "parallel={sync: allreduce, compression: int8}",
}


def table_and_texts(folder):
    job = text_job(folder, "intent", "entities", "relations", count=40)
    job["tasks"] |= shapes_job(folder / "..", rows=120)["tasks"]
    job["training"]["max_epochs"] = 1
    return job


def with_a_pretrained_encoder(folder, encoder):
    job = text_job(folder, "intent", "entities", count=40, encoder={"pretrained": str(encoder)})
    job["training"]["max_epochs"] = 1
    return job


@pytest.fixture(params=["built-in", "pretrained"])
def job(request, tmp_path):
    if request.param == "pretrained":
        return with_a_pretrained_encoder(tmp_path / "data", request.getfixturevalue("encoder"))
    return table_and_texts(tmp_path / "data")


def weights_of(result):
    return load_file(f"{result.model}/weights.safetensors")


def losses_of(result):
    return {task: scores["dev"]["loss"] for task, scores in result.metrics.items()}


def test_bf16_repeats_bit_for_bit_and_stays_near_float32(train, job, tmp_path, device):
    def trained(precision, store):
        return train(job, f"compute.device={device}", f"training.precision={precision}", f"store={tmp_path / store}")

    full = trained("float32", "full")
    mixed = trained("bf16", "mixed")
    assert mixed.weights_sha256 == trained("bf16", "again").weights_sha256
    assert mixed.weights_sha256 != full.weights_sha256
    assert losses_of(mixed) == pytest.approx(losses_of(full), rel=0.1)


@pytest.mark.gpu
def test_a_gpu_stays_near_the_cpu(train, tmp_path):
    """A GPU draws other dropout masks, and Adam would blow the rounding of a tiny gradient up to a whole step."""
    job = table_and_texts(tmp_path / "data")
    plain = ["model.dropout=0", "training.optimizer={name: sgd, lr: 0.05}"]
    ours = train(job, *plain, "compute.device=cuda", f"store={tmp_path / 'cuda'}")
    reference = train(job, *plain, "compute.device=cpu", f"store={tmp_path / 'cpu'}")
    assert ours.weights_sha256 != reference.weights_sha256
    torch.testing.assert_close(weights_of(ours), weights_of(reference), rtol=0, atol=2e-3)


@pytest.mark.parametrize("mode", MODES)
def test_two_workers_give_the_weights_of_one(train, workers, tmp_path, mode):
    job = shapes_job(tmp_path, rows=200)
    alone = train(job, MODES[mode], f"compute.device={workers.device}", f"store={tmp_path / 'alone'}")
    assert train(job, MODES[mode], workers.setting()).weights_sha256 == alone.weights_sha256


def test_a_kernel_that_does_not_repeat_is_named(tmp_path):
    def work(job, device):
        with cuda_kernels(deterministic=True):
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    with pytest.raises(shardfit.InputError, match=r"needs put_.*compute\.deterministic"):
        run_job(work, None, shardfit.load_config(shapes_job(tmp_path)).compute)
    assert not torch.are_deterministic_algorithms_enabled()
