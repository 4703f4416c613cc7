"""A real S3 server, behind a proxy that makes requests go wrong."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from faulty_s3 import and_then, cutting_the_answer, failing, flipped, ignoring_conditions, losing_the_answer
from fsspec.implementations.memory import MemoryFileSystem
from oracles import on
from prefect_api import search
from samples import Project, after_round, shapes, shapes_job, write
from servers import eventually

import shardfit
from shardfit.storage.fs import filesystems
from shardfit.storage.fs.blocks import write_block
from shardfit.storage.fs.chunk_cache import ChunkCache
from shardfit.storage.fs.sources import find_sources
from shardfit.storage.fs.store import Store

BROKEN = failing(500, "InternalError")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    """The pauses that were asked for."""
    monkeypatch.setattr(filesystems, "_pause", (pauses := []).append)
    return pauses


def rows(count, seed=0):
    return shapes(count, seed).drop(columns="price")


def test_passing_errors_are_retried_with_back_off_and_never_read_as_absence(bucket, proxy, no_pauses):
    store = Store(bucket) / "a"
    store.write("b/c.csv", b"text")
    requests = [
        (lambda: store.write("d", b"more"), None),
        (lambda: store.read("b/c.csv"), b"text"),
        (lambda: store.exists("b/c.csv"), True),
        (lambda: (store.names(), store.folders()), (["d"], ["b"])),
    ]
    for request, answer in requests:
        rule = proxy.on("", BROKEN, times=8)
        assert request() == answer and len(rule.fired) == 8
    assert max(no_pauses[::8]) <= 0.2 < max(no_pauses) <= 10
    store.write("e/f.csv", b"text")
    rule = proxy.on("prefix=a/e/", BROKEN)
    assert len(find_sources([f"{store}/*/*.csv"], "train")) == 2 and rule.fired


def test_a_download_of_input_that_breaks_off_is_taken_up_again(bucket, proxy):
    Store(bucket).write("a.csv", b"text" * 1000)
    (source,) = find_sources([f"{bucket}/a.csv"], "train")
    rules = [proxy.on("^GET .*a.csv", BROKEN, times=2), proxy.on("^GET .*a.csv", cutting_the_answer)]
    with source.open() as file:
        assert file.read() == b"text" * 1000 and all(rule.fired for rule in rules)


def test_patience_ends_and_a_refusal_gets_none(bucket, proxy, monkeypatch):
    refusal = proxy.on("^PUT .*/secret", failing(403, "AccessDenied"), times=99)
    with pytest.raises(shardfit.StoreError, match=r"Cannot write .*/secret: AccessDenied"):
        Store(bucket).write("secret", b"text")
    assert len(refusal.fired) == 1
    monkeypatch.setattr(filesystems, "PATIENCE_SECONDS", 0.2)
    proxy.on("", BROKEN, times=9999)
    with pytest.raises(shardfit.StoreError, match=r"Cannot list .*InternalError.*the same command goes on"):
        Store(bucket).names()


def test_a_commit_whose_answer_is_lost_is_still_ours(bucket, proxy):
    rule = proxy.on("^PUT", losing_the_answer)
    Store(bucket).create("entry", b"ours")
    assert rule.fired and sum(line.startswith("PUT") and "entry" in line for line in proxy.seen) == 2


def test_a_store_that_ignores_exclusive_writes_or_does_not_exist_is_refused(train, bucket, proxy, tmp_path):
    proxy.on("^PUT", ignoring_conditions, times=99)
    with pytest.raises(shardfit.InputError, match=r"let a second writer replace a file.*If-None-Match"):
        train(shapes_job(tmp_path), f"store={bucket}")
    assert Store(bucket).folders() == []
    with pytest.raises(shardfit.InputError, match=r"cannot write to .*bucket does not exist"):
        train(shapes_job(tmp_path), f"store={bucket}-mistyped")


def test_what_another_process_adds_is_seen_after_a_listing(prefect_url, bucket, tmp_path):
    project, settings = Project(tmp_path, has_dev=True), [f"tasks.main.train={bucket}/data/*.csv"]
    write(rows(300), f"{bucket}/data/0.csv")
    write(rows(100, seed=1), tmp_path / "1.csv")
    parameter = shardfit.AllReduceParameter("w", 1, 2, f"{bucket}/loop")
    parameter.init(torch.zeros(2))
    parameter.put_gradients(torch.tensor([1.0, 1.0]))
    assert parameter.aggregate_gradient_partition(0).tolist() == [1, 1]
    assert project.retrain(*settings).decision == "promoted"

    elsewhere = shardfit.AllReduceParameter("w", 1, 2, tmp_path / "loop")
    (delta,) = elsewhere.put_gradients(torch.tensor([3.0, 5.0]), sender=1, step=1)
    uploads = {"1.csv": f"{bucket}/data/1.csv", f"loop/{delta.name}": f"{bucket}/loop/{delta.name}"}
    upload = f"import s3fs; [s3fs.S3FileSystem().put_file(*pair) for pair in {list(uploads.items())}]"
    subprocess.run([sys.executable, "-c", upload], cwd=tmp_path, check=True)
    assert parameter.aggregate_gradient_partition(0).tolist() == [2, 3]
    assert project.retrain(*settings).row_changes["main"].new == 100


@pytest.mark.thorough
def test_a_champion_that_another_client_moves_is_seen_whole(prefect_url, bucket, tmp_path):
    project, settings = Project(tmp_path, has_dev=True), [f"store={bucket}", "retrain.margin=-1"]
    hashes = []
    for _ in range(2):
        project.add_rows(300)
        hashes.append(project.retrain(*settings).weights_sha256)
    config = shardfit.load_config(project.config, settings)
    assert shardfit.load(config).weights_sha256 == hashes[1]
    subprocess.run([sys.executable, "-m", "shardfit", "rollback", project.config, f"--set={settings[0]}"], check=True)
    assert shardfit.load(config).weights_sha256 == hashes[0] != hashes[1]


def test_an_input_that_is_replaced_mid_run_is_never_mixed_in(train, bucket, proxy, tmp_path):
    job, url = shapes_job(tmp_path), f"{bucket}/train.csv"
    expected = train(job, f"store={tmp_path / 'clean'}").weights_sha256
    write(rows(400), url)
    with after_round(1, lambda: write(rows(400, seed=1), url)):
        assert train(job, f"tasks.main.train={url}").weights_sha256 == expected
    # While it is being read, after its header was.
    proxy.on("^GET .*train.csv", and_then(lambda _: write(rows(400, seed=2), url)))
    with pytest.raises(shardfit.InputError, match=r"train\.csv changed while it was being read"):
        train(job, f"tasks.main.train={url}")


def test_an_open_input_keeps_to_its_version(bucket):
    Store(bucket).write("a.csv", b"old")
    (source,) = find_sources([f"{bucket}/a.csv"], "train")
    with source.open() as file, pytest.raises(shardfit.InputError, match="changed while it was being read"):
        Store(bucket).write("a.csv", b"new")
        file.read()


def test_the_disk_cache_is_by_hash_and_within_its_bound(bucket, proxy, tmp_path):
    store = Store(bucket)
    blocks = [write_block(store, "chunk", {"values": torch.full((1000,), float(each))}) for each in range(3)]
    cache = ChunkCache(tmp_path, 9000)

    def downloads(*numbers):
        proxy.seen.clear()
        contents = [cache.read(store, blocks[each]) for each in numbers]
        count = sum(line.startswith("GET") for line in proxy.seen)
        assert contents == [store.read(blocks[each].name) for each in numbers]
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 9000
        return count

    assert [downloads(0, 1, 0), downloads(0), downloads(2), downloads(0, 2), downloads(1)] == [2, 0, 1, 0, 1]
    copy = tmp_path / f"{blocks[1].sha256}.chunk"
    copy.write_bytes(flipped(copy.read_bytes()))
    assert [downloads(1), downloads(1)] == [1, 0]


def test_workers_with_nothing_but_the_bucket_give_the_local_weights(train, cluster, bucket, proxy, tmp_path):
    job = shapes_job(tmp_path)
    write(rows(400), f"{bucket}/data/part-0.csv.gz")
    remote = [on(cluster, cache_dir=str(tmp_path / "cache")), f"tasks.main.train={bucket}/data/*.gz"]
    result = train(job, *remote, f"store={bucket}/store")
    assert result.model.startswith(bucket)
    # The chunks of train and dev, and three blocks of the keyed rows.
    assert len(list((tmp_path / "cache").iterdir())) == 5
    assert shardfit.load(result.model).weights_sha256 == train(job).weights_sha256
    proxy.seen.clear()
    train(job, *remote, f"store={bucket}/another", "training.max_epochs=1")
    assert not [line for line in proxy.seen if line.startswith("GET") and "/train-0" in line]


class Vault(MemoryFileSystem):
    """Like SFTP, it takes a password from its URL. Like some libraries, it quotes that in its errors."""

    protocol, failures = "vault", 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("@")[2])

    def pipe_file(self, path, value, **options):
        if "gradient" in path and Vault.failures:
            Vault.failures -= 1
            raise (ConnectionError if Vault.failures else PermissionError)("Login as me with hunter2 failed")
        super().pipe_file(path, value, **options)


def test_a_secret_in_the_url_or_the_options_is_written_nowhere(
    prefect_url, recorded_tasks, cluster, bucket, proxy, tmp_path, caplog, capfd, monkeypatch
):
    caplog.set_level(logging.INFO)
    fsspec.register_implementation("vault", Vault, clobber=True)
    project, errors = Project(tmp_path, has_dev=True), []
    project.add_rows(300)
    shown = ["name=secretive", "tracking={report: true, artifacts: true}"]
    vault = [*shown, "store=vault://me:hunter2@host/store"]
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "me", "secret": "hunter2"})
    monkeypatch.setattr(Vault, "failures", 2)
    proxy.on("^PUT .*gradient", failing(403, "AccessDenied"))
    for settings in (vault, [*shown, f"store={bucket}", on(cluster)], [*shown, "store=s3://me:hunter2@bucket/a"]):
        with pytest.raises(shardfit.ShardfitError) as caught:
            project.retrain(*settings)
        errors.append(caught.getrepr(style="native"))
    results = [project.retrain(*vault), project.retrain(*shown, f"store={bucket}", on(cluster))]

    runs = search(prefect_url, "flow_runs", sort="START_TIME_DESC", limit=5)
    ours = {"any_": [run["id"] for run in runs]}
    assert eventually(lambda: "Promoted" in json.dumps(search(prefect_url, "logs", logs={"flow_run_id": ours})))
    recorded = [search(prefect_url, kind, flow_runs={"id": ours}) for kind in ("artifacts", "task_runs")]
    s3 = fsspec.filesystem("s3", use_listings_cache=False)
    stored = {**Vault().cat(Vault().find("/host")), **s3.cat(s3.find(bucket))}
    assert sum(Path(name).name == "report.html" for name in stored) == 2 and recorded[0]
    logs = [caplog.text, capfd.readouterr(), search(prefect_url, "logs", logs={"flow_run_id": ours})]
    everything = "\n".join(map(str, [*errors, *results, *runs, *recorded, *logs, *stored.values()]))
    assert "vault://***@host" in everything and "Login as me with ***" in everything
    assert "hunter2" not in everything and os.environ["AWS_SECRET_ACCESS_KEY"] not in everything
