"""The promise: kill any process, change the worker count, and get the same weights."""

import os
import threading
from contextlib import contextmanager

import pytest
from oracles import on
from samples import Project, interrupted_after_round, log_entries, restless_job, shapes_job

import shardfit
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.run_history import RunHistory


@pytest.fixture(scope="module")
def clean(train, tmp_path_factory):
    return train(restless_job(tmp_path_factory.mktemp("clean")))


def test_one_worker_two_workers_and_inline_agree(train, cluster, clean, tmp_path):
    environment = dict(os.environ)
    one = train(restless_job(tmp_path / "one"), "compute={workers: 1, device: cpu}")
    two = train(restless_job(tmp_path / "two"), on(cluster))
    assert one.weights_sha256 == two.weights_sha256 == clean.weights_sha256
    assert one.metrics == two.metrics == clean.metrics
    assert dict(os.environ) == environment


def test_layers_that_are_wide_enough_for_other_kernels_agree_too(train, cluster, tmp_path):
    wide = ["model.hidden=[512, 512]", "training={max_epochs: 1, batch_size: 64}", "parallel={replicas: 2}"]
    inline = train(restless_job(tmp_path / "inline"), *wide)
    assert train(restless_job(tmp_path / "two"), *wide, on(cluster)).weights_sha256 == inline.weights_sha256


def test_another_seed_gives_other_weights(train, clean, tmp_path):
    assert train(restless_job(tmp_path), "seed=1").weights_sha256 != clean.weights_sha256


def test_a_resumed_run_stops_at_the_same_epoch_on_other_workers(train, cluster, tmp_path):
    """Cut short within an epoch, and then between an epoch's last round and its scores."""
    stopping = ["training={max_epochs: 30, patience: 2, optimizer: {lr: 0.05}, schedule: {name: exponential}}"]
    unbroken, job = train(restless_job(tmp_path / "unbroken"), *stopping), restless_job(tmp_path)
    with interrupted_after_round(3):
        train(job, *stopping)
    with interrupted_after_round(1):
        train(job, *stopping, on(cluster))
    assert [len(log_entries(job["store"], kind)) for kind in ("round", "epoch")] == [4, 1]
    resumed = train(job, *stopping)
    assert 2 < unbroken.epochs < 30
    assert (resumed.weights_sha256, resumed.epochs) == (unbroken.weights_sha256, unbroken.epochs)


def copy_of(files, url):
    for name, content in files.items():
        Store(url).write(name, content, durable=False)
    return url


@contextmanager
def remains_after_each_write(store, files, monkeypatch):
    """What a store holds just after a write is all that a kill at that moment would leave."""
    put, delete, remains, lock = Store._put, Store.delete, [], threading.Lock()

    def writing(folder, name, content, **options):
        with lock:
            put(folder, name, content, **options)
            files[(folder / name).url.removeprefix(f"{store}/")] = content
            remains.append(dict(files))

    def deleting(folder, names):
        for name in names:
            with lock:
                delete(folder, [name])
                files.pop((folder / name).url.removeprefix(f"{store}/"), None)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "_put", writing)
        patch.setattr(Store, "delete", deleting)
        yield remains


def spare_blocks(store, result):
    """Those that neither the last checkpoint nor the best epoch's weights need."""
    run = RunHistory(Store(store) / "sample" / "runs" / result.run)
    best = [each for each in run.round_ends if each.epoch == result.best_epoch][-1]
    needed = {block.name for block in (*run.round_ends[-1].blocks(), *best.checkpoint.model_blocks())}
    present = set(run.blocks.names())
    assert needed <= present
    return present - needed


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.thorough)])
def place(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("bucket")


def test_dying_after_each_write_of_train(train, place, tmp_path, monkeypatch):
    job = shapes_job(tmp_path, rows=100) | {"parallel": {"sync": "diloco"}, "store": f"{place}/clean"}
    with remains_after_each_write(job["store"], {}, monkeypatch) as remains:
        expected = train(job)
    assert len(remains) > 30 and not any("/log/" in name for name in remains[0])
    for number, files in enumerate(remains):
        store = copy_of(files, f"{place}/{number}")
        resumed = train(job, f"store={store}")
        assert (resumed.weights_sha256, resumed.metrics) == (expected.weights_sha256, expected.metrics)
        # The last deletions follow the model's entry, and a finished run is only read.
        was_finished = any(b'"kind": "model"' in content for name, content in files.items() if "/log/" in name)
        assert was_finished or not spare_blocks(store, resumed)
    print(f"{len(remains)} writes")


@pytest.mark.thorough
def test_dying_after_each_write_of_retrain(prefect_url, place, tmp_path, monkeypatch):
    """The second night, which starts from the champion's weights and replaces it."""
    project, files, clean = Project(tmp_path, has_dev=True), {}, f"{place}/clean"
    settings = ["training.max_epochs=1", "retrain={warm_start: true, margin: -1}"]
    project.add_rows(300)
    with remains_after_each_write(clean, files, monkeypatch):
        project.retrain(f"store={clean}", *settings)
    project.add_rows(200)
    with remains_after_each_write(clean, files, monkeypatch) as remains:
        expected = project.retrain(f"store={clean}", *settings)
    assert len(remains) > 25 and expected.version == 2
    for number, files in enumerate(remains):
        store = copy_of(files, f"{place}/{number}")
        resumed = project.retrain(f"store={store}", *settings)
        assert (resumed.version, shardfit.load(resumed.model).weights_sha256) == (2, expected.weights_sha256)
        assert len((Store(store) / "sample/registry/versions").folders()) == 2
    print(f"{len(remains)} writes")
