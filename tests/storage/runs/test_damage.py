"""Damaged files in the store, and the leftovers of dead runs."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from faulty_s3 import flipped, torn
from samples import Project, interrupted_after_round, log_entries, restless_job, said
from torch import nn

import shardfit
from shardfit.data.datasets import prepared
from shardfit.flows.training import local_rounds
from shardfit.tasks.jobs.reduce import reduce_partition
from shardfit.tasks.steps import Step


@pytest.fixture(scope="module")
def runs(train, tmp_path_factory):
    """A job, its clean result, and a store in which it was cut short after round 5 of 6."""
    folder = tmp_path_factory.mktemp("damage")
    job = restless_job(folder)
    with interrupted_after_round(5):
        train(job, f"store={folder / 'cut'}")
    return job, train(job), folder / "cut"


@pytest.fixture
def store(runs, tmp_path):
    return shutil.copytree(runs[2], tmp_path / "store")


def spoil(path, change):
    path.unlink() if change is None else path.write_bytes(change(path.read_bytes()))


def newest(store, pattern):
    return max(store.glob(f"sample/{pattern}"))


@pytest.mark.parametrize(
    ("pattern", "change", "news"),
    [
        ("runs/*/blocks/*-weights-*", torn, "from round 4, the last good one"),
        ("runs/*/blocks/*-weights-*", None, "is missing. Training goes on from round 4"),
        ("runs/*/blocks/*-optimizer-*", flipped, "from round 4"),
        ("runs/*/blocks/*-outer-*", flipped, "from round 4"),
        ("runs/*/log/*", torn, "from round 4"),
        ("runs/*/log/*", lambda entry: entry.replace(b'"round": 5', b'"round": 6'), "from round 4"),
        ("runs/*/log/00000003.json", torn, "from the start"),
        ("prepared/*/train-*", flipped, "prepared again"),
        ("prepared/*/index.json", torn, "prepared again"),
    ],
)
def test_damage_gives_a_warning_and_the_clean_weights(train, runs, store, pattern, change, news):
    job, clean, _ = runs
    spoil(victim := newest(store, pattern), change)
    result = train(job, f"store={store}")
    assert victim.name in said(train) and news in said(train)
    assert (result.weights_sha256, result.metrics) == (clean.weights_sha256, clean.metrics)
    assert train(job, f"store={store}") == result and victim.name not in said(train)


def test_with_no_good_round_left_the_run_starts_over(train, runs, store):
    for block in store.glob("sample/runs/*/blocks/*-weights-*"):
        spoil(block, flipped)
    assert train(runs[0], f"store={store}").weights_sha256 == runs[1].weights_sha256
    assert "from the start" in said(train)


def test_a_damaged_model_is_written_again(train, runs, tmp_path):
    job, clean, _ = runs
    store = shutil.copytree(job["store"], tmp_path / "store")
    spoil(newest(store, "runs/*/models/*/weights.safetensors"), flipped)
    assert shardfit.load(train(job, f"store={store}").model).weights_sha256 == clean.weights_sha256
    assert "is damaged" in said(train)


@pytest.mark.parametrize("times", [1, 99])
def test_a_gradient_that_is_damaged_in_flight(train, runs, store, monkeypatch, times):
    spoilt = []

    def spoiling(job, device):
        if len(spoilt) < times and job.partition == 0:
            spoil(Path(job.spec.blocks.url, job.gradients[0].name), flipped)
            spoilt.append(job.gradients[0].name)
        return reduce_partition(job, device)

    monkeypatch.setattr(local_rounds, "reduce_step", Step("reduce", spoiling))
    if times == 1:
        assert train(runs[0], f"store={store}").weights_sha256 == runs[1].weights_sha256
        assert spoilt[0] in said(train) and not log_entries(store, "rewind")
    else:
        with pytest.raises(shardfit.StoreError, match=r"gradient.*does not match its hash"):
            train(runs[0], f"store={store}")


def test_the_builder_starts_over_too(prefect_url, tmp_path):
    torch.manual_seed(0)
    module, inputs = nn.Linear(3, 2), torch.randn(80, 3)

    def fit(store):
        job = shardfit.FeedForward.builder(module).set_train_data(inputs, (inputs[:, 0] > 0).long())
        return job.set_workers("inline").set_store(tmp_path / store).set_num_epoch(3).build().result.weights_sha256

    with interrupted_after_round(2):
        fit("cut")
    prepared._read_resident.cache_clear()
    for block in (blocks := [*tmp_path.glob("cut/*/runs/*/blocks/*-weights-*"), *tmp_path.glob("cut/**/train-*")]):
        spoil(block, torn)
    assert blocks and fit("cut") == fit("clean")


def test_a_changed_entry_of_the_registry_is_never_taken_for_true(prefect_url, tmp_path):
    project = Project(tmp_path, has_dev=True)
    project.add_rows(300)
    project.retrain()
    entry = newest(project.store, "registry/log/*")
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"version": None}))
    with pytest.raises(shardfit.StoreError, match=f"{entry.name} does not match its checksum"):
        project.retrain()


def test_the_next_run_collects_what_a_dead_one_left(train, runs, store):
    job, clean, _ = runs
    (dead,), home = store.glob("sample/runs/*"), store / "sample"
    kept = {path.name for path in (dead / "blocks").iterdir()}
    left = [dead / "blocks/00000006-model-gradient-0-0-ab.safetensors", dead / "log/00000011.json.ab.draft"]
    stale = [home / "prepared/old/train-00000-ab.safetensors", home / ".probe-ab", home / "hashes/ab.cd.draft"]
    under_way = home / "prepared/new/train-00000-ab.safetensors"
    for path in [*left, *stale, under_way]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("half")
        os.utime(path, (time.time() - 2 * 24 * 3600 * (path in stale),) * 2)
    train(job, f"store={store}", "seed=1")
    assert [path for path in [*left, *stale, *(home / "leases").iterdir()] if path.exists()] == []
    assert under_way.exists() and {path.name for path in (dead / "blocks").iterdir()} == kept
    assert train(job, f"store={store}").weights_sha256 == clean.weights_sha256 and "after round 5" in said(train)


def test_a_dead_run_that_cannot_be_read_does_not_fail_another(train, runs, store):
    newest(store, "runs/*/log/00000002.json").unlink()
    assert train(runs[0], f"store={store}", "seed=1", "training.max_epochs=1").epochs == 1
    assert "were not collected" in said(train)
