"""Training on a GPU, with neither Prefect nor Dask: `pytest --noconftest -m gpu tests/learning/test_cuda.py`.

Each case also runs on the CPU, which checks the case itself where there is no GPU.
"""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from samples import prepare_job

from shardfit.configs.loading import load_config
from shardfit.core.errors import InputError
from shardfit.kinds.builtin.spec import NetworkSpec
from shardfit.kinds.jobs import prepare
from shardfit.learning.runtime.devices import cuda_kernels
from shardfit.learning.sync.outer_step import OuterStep
from shardfit.storage.fs.store import Store
from shardfit.tasks.jobs.evaluate import evaluate_chunks, evaluate_jobs, pool
from shardfit.tasks.jobs.initialize import initialize
from shardfit.tasks.jobs.reduce import checkpoint_after, reduce_jobs, reduce_partition
from shardfit.tasks.jobs.runner import run_job
from shardfit.tasks.jobs.shard import shard_jobs, train_shard

EXAMPLES = Path(__file__).parents[2] / "configs" / "examples"
KINDS = ["classification", "text", "tagging", "dual"]
CUDA = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
)


def trained(example, store, *overrides):
    """The flat weights and the dev loss after two epochs of the jobs that the flow would hand out."""
    config = load_config(EXAMPLES / f"{example}.yaml", [f"store={store}", *overrides])

    def run(work, jobs):
        return [run_job(work, job, config.compute) for job in jobs]

    jobs = [prepare_job(config, name) for name in config.tasks]
    run(prepare, jobs)
    data = {job.task: job.data() for job in jobs}
    (first,) = run(initialize, [setup := NetworkSpec(config, data, Store(str(store / "blocks")))])
    setup, checkpoint = replace(setup, size=first.size, constants=first.constants), first.checkpoint
    for round_ in (each for epoch in (1, 2) for each in setup.plan(epoch).rounds()):
        shards = run(train_shard, shard_jobs(setup, round_, checkpoint))
        folding = reduce_jobs(
            setup, round_, checkpoint, shards, OuterStep(config.parallel, is_first=round_.number == 1)
        )
        checkpoint = checkpoint_after(checkpoint, shards, run(reduce_partition, folding))
    jobs = evaluate_jobs(setup, 2, checkpoint, "dev")
    (tally,) = pool(jobs, run(evaluate_chunks, jobs)).values()
    return setup.read_weights(checkpoint.weights), tally.metrics()["loss"]


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("example", KINDS)
def test_both_precisions_repeat_bit_for_bit_and_stay_near_each_other(tmp_path, example, device):
    full, again, mixed, mixed_again = (
        trained(example, tmp_path / str(number), f"compute.device={device}", f"training.precision={precision}")
        for number, precision in enumerate(["float32", "float32", "bf16", "bf16"])
    )
    assert torch.equal(full[0], again[0]) and torch.equal(mixed[0], mixed_again[0])
    assert not torch.equal(full[0], mixed[0]) and mixed[1] == pytest.approx(full[1], rel=0.1)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("example", KINDS)
def test_a_device_stays_near_the_cpu(tmp_path, example, device):
    """A GPU draws other dropout masks, and Adam would blow the rounding of a tiny gradient up to a whole step."""
    plain = ["model.dropout=0", "training.optimizer={name: sgd, lr: 0.05}"]
    ours, reference = (
        trained(example, tmp_path / str(number), *plain, f"compute.device={each}")
        for number, each in enumerate([device, "cpu"])
    )
    torch.testing.assert_close(ours, reference, rtol=0, atol=2e-3)


def test_a_kernel_that_does_not_repeat_is_named():
    def work(job, device):
        with cuda_kernels(deterministic=True):
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    with pytest.raises(InputError, match=r"needs put_.*compute\.deterministic"):
        run_job(work, None, load_config(EXAMPLES / "text.yaml").compute)
    assert not torch.are_deterministic_algorithms_enabled()
