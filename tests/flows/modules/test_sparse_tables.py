"""Sparse embeddings under allreduce."""

from pathlib import Path

import numpy as np
import pytest
import torch
from faulty_s3 import flipped
from hypothesis import given, strategies as st
from oracles import on
from own_modules import job_for, trained
from samples import interrupted_after_round, log_entries, said

import shardfit
from shardfit.flows.training import allreduce
from shardfit.learning.modules.built import Built
from shardfit.learning.modules.source import ModuleClass
from shardfit.learning.sync.sparse_rows import with_zero_rows, without_zero_rows
from shardfit.tasks.jobs import weights

SOURCE = '''
import torch
from torch import nn
from torch.nn import functional


class Tables(nn.Module):
    """One table is sparse, one is also an output layer, one is a bare parameter, and one is seldom or never used."""

    def __init__(self, rows):
        super().__init__()
        self.users = nn.Embedding(rows, 4, sparse=True)
        self.tied = nn.Embedding(12, 4, sparse=True)
        self.bare = nn.Parameter(torch.randn(12, 4))
        self.seldom = nn.EmbeddingBag(12, 4, sparse=True)
        self.unused = nn.Embedding(3, 4, sparse=True)

    def dataset(self, files, train):
        return torch.tensor([[int(word) for word in line.split()] for line in files[0].read_text().splitlines()])

    def step(self, batch):
        user, item, label = batch.T
        states = self.users(user) + self.tied(item) + functional.embedding(item, self.bare, sparse=True)
        if (is_rare := user == 0).any():
            states = states.index_add(0, is_rare.nonzero()[:, 0], self.seldom(item[is_rare, None]))
        return {"loss": functional.cross_entropy(states @ self.tied.weight.T, label, reduction="none")}

    def optimizer(self):
        sparse = [self.users.weight, self.bare, self.seldom.weight, self.unused.weight]
        return [torch.optim.SparseAdam(sparse, 0.05), torch.optim.Adam([self.tied.weight], 0.05)]

    def after_step(self, step):
        self.users.weight[100 + step] *= 0.5
'''

TABLE_BYTES = 20_000 * 4 * 4
PATCHED = ["training.batch_size=2", "training.max_epochs=2", "parallel.shards_per_epoch=12"]


@pytest.fixture
def job(tmp_path):
    (tmp_path / "sparse_tables.py").write_text(SOURCE)
    rows = np.random.default_rng(0).integers(1, 12, (48, 3))
    rows[0, 0] = 0
    np.savetxt(tmp_path / "rows.txt", rows, "%d")
    job = job_for(tmp_path, "sparse_tables:Tables", tmp_path / "rows.txt", dev_fraction=0, options={"rows": 20_000})
    return job | {"parallel": {"replicas": 3}, "training": {"max_epochs": 3, "monitor": "last"}}


def test_it_equals_one_large_batch_in_plain_pytorch(train, job):
    result = train(job, "training.total_batch_size=48")
    plain = ModuleClass.of(shardfit.load_config(job)).build(Built()).module
    optimizers = plain.optimizer()
    batch = plain.dataset([Path(job["tasks"]["main"]["train"])], True)
    for step in range(3):
        plain.zero_grad()
        plain.step(batch)["loss"].mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        with torch.no_grad():
            plain.after_step(step)
    torch.testing.assert_close(trained(result, type(plain)).state_dict(), plain.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("route", ["auto", "gloo", pytest.param("store", marks=pytest.mark.thorough)])
def test_two_workers_give_the_weights_of_one(train, cluster, job, tmp_path, route):
    alone = train(job, *PATCHED, f"store={tmp_path / 'alone'}")
    cluster.wait_for_workers(2, timeout=120)
    assert train(job, *PATCHED, on(cluster, route=route)).weights_sha256 == alone.weights_sha256
    assert "one worker" not in {entry["route"] for entry in log_entries(job["store"], "round")}


def test_the_optimizers_state_is_stored_for_the_rows_that_were_met(train, job):
    train(job)
    states = list(Path(job["store"]).glob("*/runs/*/blocks/*optimizer*"))
    assert states
    assert all(state.stat().st_size < TABLE_BYTES / 4 for state in states)


def test_rounds_store_the_changed_rows_and_resume_from_them(train, job, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_LEAST_MAPPED_WEIGHTS", 1)
    with monkeypatch.context() as patch:
        patch.setattr(allreduce, "_has_later_round", lambda spec, round_: False)
        patch.setattr(weights, "_LEAST_MAPPED_WEIGHTS", TABLE_BYTES)
        whole = train(job, *PATCHED, f"store={tmp_path / 'whole'}")
    with interrupted_after_round(7):
        train(job, *PATCHED)
    assert [len(each["checkpoint"]["patches"]) for each in log_entries(job["store"], "round")] == [1, 2, 3, 0, 1, 2, 3]
    patches = sorted(Path(job["store"]).glob("*/runs/*/blocks/*weights-patch*"))
    assert all(each.stat().st_size < TABLE_BYTES / 100 for each in patches)
    patches[-1].write_bytes(flipped(patches[-1].read_bytes()))
    assert train(job, *PATCHED).weights_sha256 == whole.weights_sha256
    assert "goes on from round 6" in said(train)


@given(st.lists(st.lists(st.sampled_from([0.0, -0.0, 1.5, float("nan")]), min_size=2, max_size=2), min_size=1))
def test_rows_of_zeros_come_back_bit_for_bit(rows):
    tensors = {"matrix": torch.tensor(rows), "step": torch.tensor(0.0)}
    again = with_zero_rows(without_zero_rows(tensors))
    assert again.keys() == tensors.keys()
    assert torch.equal(again["matrix"].view(torch.int32), tensors["matrix"].view(torch.int32))
