"""What `plan` says of a round, against the requests that a real run makes, and those requests side by side."""

import threading
from collections import Counter

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from samples import shapes_job

import shardfit
from shardfit.core.cancellation import cancellable, stop_if_cancelled
from shardfit.core.errors import StoppedError
from shardfit.core.overlap import overlapped
from shardfit.storage.fs.store import Store


@pytest.mark.parametrize(
    ("parallel", "optimizer"),
    [
        ({}, {"name": "adam"}),
        ({"sync": "diloco", "partitions": 3, "compression": "int8", "error_feedback": True}, {"name": "sgd"}),
        ({"sync": "elastic", "average_optimizer_state": True, "compression": "bf16"}, {"name": "rmsprop"}),
        ({"sync": "async", "max_staleness": 0}, {"name": "sgd", "momentum": 0}),
        ({"compression": "topk", "partitions": 2}, {"name": "adam"}),
        ({"sync": "allreduce", "partitions": 2}, {"name": "adadelta"}),
    ],
)
@pytest.mark.thorough
def test_plan_tells_what_a_round_asks_of_the_store(train, tmp_path, monkeypatch, parallel, optimizer):
    job = shapes_job(tmp_path, rows=200) | {"parallel": {"replicas": 3, "shards_per_epoch": 48} | parallel}
    job |= {"model": {"hidden": [400, 400]}, "training": {"max_epochs": 1, "optimizer": optimizer}}
    rounds, ask, read, put, lock = [Counter()], Store._request, Store.read, Store._put, threading.Lock()

    def count(**amounts):
        with lock:
            rounds[-1].update(amounts)

    def asking(store, verb, name, *rest):
        count(requests="/runs/" in store.url)
        return ask(store, verb, name, *rest)

    def reading(store, name):
        content = read(store, name)
        count(reads="/blocks" in store.url, read_bytes=len(content) * ("/blocks" in store.url))
        return content

    def writing(store, name, content, **options):
        put(store, name, content, **options)
        count(writes="/runs/" in store.url, written_bytes=len(content) * ("/blocks" in store.url))
        if b'"kind": "round"' in content[:200]:
            rounds.append(Counter())

    for name, spy in {"_request": asking, "read": reading, "_put": writing}.items():
        monkeypatch.setattr(Store, name, spy)
    train(job)
    counted = {name: sum(each[name] for each in rounds[-5:-1]) / 4 for name in sum(rounds, Counter())}
    planned = shardfit.TaskManager(job, ["compute={workers: 1}"]).round_traffic()
    assert [counted[name] for name in ("reads", "writes", "requests")] == [
        planned.reads,
        planned.writes,
        planned.requests,
    ]
    assert counted["read_bytes"] == pytest.approx(planned.read_bytes, rel=0.02)
    assert counted["written_bytes"] == pytest.approx(planned.written_bytes, rel=0.02)


def test_gradients_are_summed_in_the_order_of_their_senders_however_they_arrive(tmp_path, monkeypatch):
    parameter, last_is_read = shardfit.AllReduceParameter("a", 1, 1, tmp_path), threading.Event()
    parameter.init(torch.zeros(1))
    # The last is lost in any sum that has only one of the first two.
    for sender, value in enumerate([1e30, -1e30, 3.0]):
        parameter.put_gradients(torch.tensor([value]), sender)
    cat_file = LocalFileSystem.cat_file

    def first_comes_last(filesystem, path):
        assert "gradient-0-0" not in path or last_is_read.wait(10)
        content = cat_file(filesystem, path)
        if "gradient-0-2" in path:
            last_is_read.set()
        return content

    monkeypatch.setattr(LocalFileSystem, "cat_file", first_comes_last)
    assert parameter.aggregate_gradient_partition(0).tolist() == [1.0]


def test_helper_threads_keep_a_bounded_lead_and_heed_a_cancel():
    made = []
    answers = overlapped(lambda number: number * 2, (made.append(number) or number for number in range(100)), 3)
    assert (next(answers), len(made)) == (0, 4)
    assert list(answers) == list(range(2, 200, 2))
    with cancellable(lambda: True), pytest.raises(StoppedError):
        list(overlapped(lambda _: stop_if_cancelled(), [1]))
