"""A task that sets stream_files."""

import math
import os
import sys
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from faulty_s3 import cutting_the_answer, failing
from oracles import on
from own_modules import HERE, job_for, write_points
from samples import interrupted_after_round
from streamed_net import Streamed, shard_files
from torch.utils.data import TensorDataset, default_collate

import shardfit
from shardfit.configs.compute import ComputeConfig
from shardfit.kinds.module.streaming import FileStream
from shardfit.learning.modules import loader
from shardfit.learning.modules.items import Items, key_of
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.replica import ModuleReplica
from shardfit.learning.runtime.devices import computing
from shardfit.storage.fs import scratch_copies

FILES = shard_files(120)
FILE_BYTES = max(map(len, FILES.values()))
CACHE_BYTES = 12 * FILE_BYTES


def streamed_job(folder, url, files=FILES):
    filesystem, path = fsspec.url_to_fs(url)
    filesystem.makedirs(path, exist_ok=True)
    filesystem.pipe({f"{path}/{name}": content for name, content in files.items()})
    job = job_for(folder, "streamed_net:Streamed", f"{url}/*.tar", stream_files=2)
    job["model"]["import_path"] = str(HERE)
    job["compute"] |= {"cache_dir": str(folder / "cache"), "cache_gb": CACHE_BYTES / 1e9, "loaders": 0}
    job["training"]["optimizer"] = {"lr": 0.1}
    return job | {"parallel": {"shards_per_epoch": 6}}


def test_remote_data_of_ten_times_the_cache_is_trained_on_once_an_epoch(train, bucket, proxy, tmp_path, monkeypatch):
    job = streamed_job(tmp_path, f"{bucket}/data")
    # A batch's own files are on the disk whatever the cache's size. A batch this small needs two windows at most.
    small_batches = "training.batch_size=8"
    local = train(streamed_job(tmp_path / "local", str(tmp_path / "local/data")), small_batches)
    on_disk = []
    batches = []
    download = scratch_copies.download_unchecked
    losses = ModuleReplica._losses

    def measuring(source, draft):
        download(source, draft)
        on_disk.append(sum(len(names) for _, _, names in os.walk(tmp_path / "cache")) - 1)

    monkeypatch.setattr(scratch_copies, "download_unchecked", measuring)
    monkeypatch.setattr(ModuleReplica, "_losses", lambda *given: batches.append(given[1][:, 0]) or losses(*given))
    with interrupted_after_round(4):
        train(job, small_batches)
    rules = [proxy.on(r"^GET .*\.tar", fault, 2) for fault in (failing(503, "SlowDown"), cutting_the_answer)]
    result = train(job, small_batches)

    assert all(len(rule.fired) == 2 for rule in rules)
    assert result.weights_sha256 == local.weights_sha256
    assert max(on_disk) * FILE_BYTES <= CACHE_BYTES
    times = Counter(torch.cat(batches).tolist())
    assert len(times) == result.rows["main"]
    assert set(times.values()) == {2}
    assert sum(batch.diff().abs().max() > 8 for batch in batches) > 0.9 * len(batches)


@pytest.mark.thorough
def test_two_workers_with_loaders_give_the_weights_of_one(train, cluster, bucket, tmp_path, monkeypatch):
    job = streamed_job(tmp_path, f"{bucket}/data")
    # Here every window gets a loader process, and on the workers only a slow one does.
    monkeypatch.setattr(loader, "_FORK_SECONDS", 0)
    alone = train(job, f"store={tmp_path / 'alone'}", "compute.loaders=1")
    compute = on(cluster, cache_dir=str(tmp_path / "cache"), cache_gb=2 * CACHE_BYTES / 1e9, loaders=2)
    assert train(job, compute).weights_sha256 == alone.weights_sha256


@pytest.mark.skipif(sys.platform != "linux", reason="loaders are forked only on Linux")
@pytest.mark.parametrize(("fork_seconds", "forks"), [(0, True), (math.inf, False)])
def test_a_window_gets_a_loader_only_if_it_loads_slower_than_a_fork(monkeypatch, fork_seconds, forks):
    def load(number):
        return number, os.getpid(), torch.get_num_threads()

    monkeypatch.setattr(loader, "_FORK_SECONDS", fork_seconds)
    windows = loader.WindowLoader(1)
    with computing(ComputeConfig(device="cpu", threads=2)):
        loaded = [*windows.batches(load, range(3)), *windows.batches(load, range(3, 5))]
        assert torch.get_num_threads() == 2
    numbers, processes, threads = zip(*loaded, strict=True)
    assert numbers == (0, 1, 2, 3, 4)
    assert [each != os.getpid() for each in processes] == [False] + [forks] * 4
    assert set(threads) == {1}


@pytest.mark.usefixtures("prefect_url")
@pytest.mark.parametrize("count", [30, pytest.param(8, marks=pytest.mark.thorough)])
def test_a_second_night_counts_only_its_new_files(tmp_path, monkeypatch, count):
    """With few files, single items are held out."""
    names = list(FILES)
    job = streamed_job(tmp_path, str(tmp_path / "data"), {name: FILES[name] for name in names[:count]})
    job["training"]["max_epochs"] = 4
    job["tasks"]["main"] |= {"options": {"shuffles": False}, "dev_fraction": 0.4}
    job["retrain"] = {"margin": -1}
    assert shardfit.retrain(shardfit.load_config(job)).decision == "promoted"
    (tmp_path / "data" / names[count]).write_bytes(FILES[names[count]])
    counted = []
    note_counts = FileStream.note_counts

    def noted(stream, module, counts):
        counted.append(len(counts) - len(stream.recall_counts(module)))
        note_counts(stream, module, counts)

    monkeypatch.setattr(FileStream, "note_counts", noted)
    night = shardfit.retrain(shardfit.load_config(job))
    assert night.decision == "promoted"
    assert counted == [1]
    assert len(shardfit.load(night.model, module=Streamed).predict(str(tmp_path / "data/000.tar"))) >= 4


def test_what_cannot_be_streamed_is_refused(train, tmp_path):
    job = streamed_job(tmp_path, f"memory://{tmp_path.name}", dict(list(FILES.items())[:30]))
    with pytest.raises(shardfit.InputError, match=r"may hold 9 files at once.*lower tasks\.main\.stream_files"):
        train(job, "tasks.main.stream_files=3")
    with pytest.raises(shardfit.InputError, match=r"Raise it, or stream the data"):
        train(job, "tasks.main.stream_files=null")
    with pytest.raises(shardfit.InputError, match=r"returned a Shuffling.*set the task's stream_files"):
        train(job, "tasks.main.stream_files=null", "compute.cache_gb=1")
    (tmp_path / "by_folder.py").write_text(
        "from own_modules import *\n"
        "class Net(Points):\n"
        "    def dataset(self, files, train):\n"
        "        classes = sorted({file.parent.name for file in files})\n"
        "        return [(np.load(file)[0], classes.index(file.parent.name)) for file in files]\n"
    )
    points = write_points(tmp_path / "points", range(20))
    with pytest.raises(shardfit.InputError, match=r"numbers its classes by the folders.*one file at a time"):
        train(job_for(tmp_path, "by_folder:Net", points, stream_files=4))


def test_the_folder_of_a_process_that_has_ended_is_deleted(tmp_path):
    living = scratch_copies.scratch_copies_in(tmp_path, 1).folder
    for folder in (living, tmp_path / "dead"):
        folder.mkdir()
        Path(f"{folder}.lock").touch()
    scratch_copies.scratch_copies_in(tmp_path, 2)
    assert living.exists()
    assert not list(tmp_path.glob("dead*"))


@pytest.mark.parametrize(
    "dataset",
    [
        torch.arange(60.0).view(3, 20).T,
        torch.arange(20),
        TensorDataset(torch.arange(120.0).view(20, 2, 3).bfloat16(), torch.arange(20) % 3 == 0, torch.zeros(20, 0)),
    ],
)
def test_rows_of_tensors_give_the_batches_and_keys_of_single_items(dataset):
    positions = np.array([7, 0, 19, 7])
    items = Items(dataset, positions=positions)
    batch = items.batch(ModuleLearner(torch.nn.Linear(1, 1)), range(4), 0)
    torch.testing.assert_close(batch, default_collate([dataset[each] for each in positions]), rtol=0, atol=0)
    assert items.keys().tolist() == [key_of([dataset[each]]) for each in positions]
