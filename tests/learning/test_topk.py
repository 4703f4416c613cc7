"""Top-k compression, of gradients and of weights."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from oracles import on
from samples import interrupted_after_round, restless_job, shapes_job

import shardfit
from shardfit.configs.parallel import ParallelConfig
from shardfit.learning.sync.compression import decode, encode
from shardfit.learning.sync.gradients import Gradient
from shardfit.learning.sync.outer_step import OuterStep

TOPK = "parallel={replicas: 3, shards_per_epoch: 12, compression: topk}"


@given(st.integers(1, 900), st.sampled_from([1, 8, 32, 128]), st.integers(0, 99))
def test_each_block_sends_its_largest_values(size, kept, seed):
    # Small whole numbers are exact in bf16, and these differ in size within a block.
    random = np.random.default_rng(seed)
    values = (np.concatenate([random.permutation(256) + 1 for _ in range(4)]) * random.choice([-1, 1], 1024))[:size]
    expected = np.zeros(size)
    for start in range(0, size, 256):
        largest = start + np.argsort(-np.abs(values[start : start + 256]))[:kept]
        expected[largest] = values[largest]
    assert decode(encode(torch.tensor(values).float(), "topk", kept / 256))[:size].tolist() == expected.tolist()


def test_a_move_arrives_in_full_over_several_rounds_and_buffers_at_once():
    move, step = (
        torch.randn(702, generator=torch.Generator().manual_seed(0)),
        OuterStep(ParallelConfig(compression="topk")),
    )
    described = torch.tensor([700, 2]), torch.tensor([1, 1]), torch.tensor([False, True])
    weights, state, residual, changed = torch.zeros(702), {}, None, []
    for values in [move, *[torch.zeros(702)] * 20]:
        fed, residual = Gradient(values, *described).with_feedback(residual, "topk", 0.125)
        after, state, _ = step.apply(weights, state, Gradient.unpack(fed.pack(range(702), "topk", 0.125)))
        changed.append(int((after != weights)[:700].sum()))
        weights = after
        assert torch.equal(weights[700:], -move[700:])
    assert changed[0] == 3 * 32
    torch.testing.assert_close(weights, -move, atol=1e-4, rtol=0)


def test_partitions_workers_and_a_resume_leave_no_trace(train, cluster, tmp_path):
    whole, job = train(restless_job(tmp_path / "whole"), TOPK), restless_job(tmp_path)
    with interrupted_after_round(3):
        train(job, TOPK, "parallel.partitions=3")
    assert train(job, TOPK, "parallel.partitions=3", on(cluster)).weights_sha256 == whole.weights_sha256


def test_it_learns_about_as_well_as_without(train, tmp_path):
    job = shapes_job(tmp_path, rows=2000) | {"training": {"max_epochs": 8, "batch_size": 16}}
    dense, sparse = (train(job, f"parallel.compression={each}").metrics["main"]["dev"] for each in ("none", "topk"))
    assert sparse["loss"] < 1.15 * dense["loss"] < 0.4


@pytest.mark.parametrize("sync", ["allreduce", "diloco", "elastic", "async"])
def test_another_sync_is_refused(tmp_path, sync):
    with pytest.raises(shardfit.InputError, match=f"compression is topk, but sync is {sync}"):
        shardfit.load_config(shapes_job(tmp_path), [f"parallel={{compression: topk, sync: {sync}}}"])
    assert shardfit.load_config(shapes_job(tmp_path), [TOPK, "parallel.replicas=4"]).parallel.sync == "average"
