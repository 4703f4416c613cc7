"""The settings under which the weights depend on timing: async, straggler dropping and tuned rounds."""

import copy
import time
from collections import Counter

import pytest
import torch
from oracles import PLAIN, assert_same_weights, on, plain_job, starting_point, step
from samples import log_entries, said, shapes_job
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardfit import InputError
from shardfit.learning.batching.epoch_sizes import tuned_fraction
from shardfit.tasks.jobs.shard import train_shard


def slow_down(monkeypatch, module, pause_of):
    """Make each step of a shard take `pause_of(job)` seconds longer."""
    from shardfit.tasks.steps import Step

    def slowed(job, device):
        with register_optimizer_step_post_hook(lambda *_: time.sleep(pause_of(job))):
            return train_shard(job, device)

    monkeypatch.setattr(f"shardfit.flows.training.{module}.train_step", Step("train", slowed))


@pytest.mark.parametrize("bound", [1, 3])
def test_async_applies_each_shard_once_as_it_arrives(train, cluster, tmp_path, monkeypatch, bound):
    job = plain_job(tmp_path)
    overrides = [*PLAIN, f"parallel={{sync: async, shards_per_epoch: 8, max_staleness: {bound}}}"]
    overrides += ["training={max_epochs: 1, optimizer: {name: sgd, lr: 0.5}}"]
    slow_down(monkeypatch, "asynchronous", lambda job: 1.5 * (job.shard.number == 1))
    result, commits = train(job, *overrides, on(cluster)), log_entries(job["store"], "round")
    assert sorted(number for each in commits for number in each["shards"]) == list(range(1, 9))
    assert max(each["staleness"] for each in commits) == bound
    assert result.depends_on_timing == ("sync: async",) == tuple(log_entries(job["store"])[0]["depends_on_timing"])

    network, rounds = starting_point(job, overrides)
    shards, versions = [shard for each in rounds for shard in each], [network]
    for commit in commits:
        start = versions[-1 - commit["staleness"]]
        replica, newest = copy.deepcopy(start), copy.deepcopy(versions[-1])
        for batch in shards[commit["shards"][0] - 1]:
            step(replica, torch.optim.SGD(replica.parameters(), 0.5), *batch)
        for weights, before, after in zip(newest.parameters(), start.parameters(), replica.parameters(), strict=True):
            weights.data += (after - before).data / (1 + commit["staleness"])
        versions.append(newest)
    assert_same_weights(result, versions[-1])


def straggling(train, folder, monkeypatch, parallel):
    """From the second round on, replicas 2 and 3 of four take 0.3 seconds more for each of their three steps."""
    job = shapes_job(folder, rows=192, dev_fraction=0)
    slow_down(monkeypatch, "stragglers", lambda job: 0.3 * (job.replica > 1 and job.round.number > 1))
    result = train(job, f"parallel={{replicas: 4, drop_stragglers: true, {parallel}}}")
    return result, [each["shards"] for each in log_entries(job["store"], "round")]


def test_the_rows_of_dropped_shards_are_counted_and_reported(train, tmp_path, monkeypatch):
    result, shards = straggling(train, tmp_path, monkeypatch, "")
    assert shards == [[1, 2, 3, 4], [1, 2]] and result.dropped_rows == {"main": 96}
    assert "96 of the 384 rows" in said(train) and result.depends_on_timing == ("drop_stragglers",)


@pytest.mark.parametrize(("setting", "arrived"), [("min_share: 0.75", 3), ("straggler_factor: 100000", 4)])
def test_the_least_share_arrives_and_the_factor_sets_the_patience(train, tmp_path, monkeypatch, setting, arrived):
    result, shards = straggling(train, tmp_path, monkeypatch, setting)
    assert len(shards[1]) == arrived and result.dropped_rows == {"main": 48 * (4 - arrived)}


@pytest.mark.parametrize(("stepping", "expected"), [(9.5, 0.1), (9.25, 0.1 * 14.25 / 9.25), (5, 0.2), (10, 0.05)])
def test_tuning_aims_at_the_share_and_at_most_doubles_or_halves(stepping, expected):
    assert tuned_fraction(0.1, 10, stepping, 0.05) == pytest.approx(expected)


def test_tuned_rounds_are_recorded_and_can_be_replayed(train, tmp_path):
    job = shapes_job(tmp_path, rows=512, dev_fraction=0) | {"training": {"max_epochs": 1, "batch_size": 1}}

    def spans_of(store, *overrides):
        result = train(job, f"store={tmp_path / store}", "parallel.sync_fraction=auto", *overrides)
        rounds = log_entries(tmp_path / store, "round")
        assert sum((Counter(each["examples"]) for each in rounds), Counter()) == {"main": 512}
        return result, [each["span"] for each in rounds]

    tuned, growing = spans_of("a", "parallel.communication_share=0.001")
    assert len(growing) == 4 and growing[0] == [0, 0.125] and tuned.depends_on_timing == ("sync_fraction: auto",)
    replayed, again = spans_of("b", f"parallel.replay={tmp_path / 'a' / 'sample' / 'runs' / tuned.run}")
    assert (again, replayed.weights_sha256, replayed.depends_on_timing) == (growing, tuned.weights_sha256, ())
    with pytest.raises(InputError, match=r"parallel\.replay is 'nothing'"):
        train(job, "parallel={sync_fraction: auto, replay: nothing}")


def test_a_lax_share_shortens_the_rounds(train, tmp_path, monkeypatch):
    from shardfit.flows.training import rounds

    class Enough(Exception):
        pass

    def stop_at_two(setup, run, *_):
        if run.rounds_done == 2:
            raise Enough

    monkeypatch.setattr(rounds, "announce_round", stop_at_two)
    job = shapes_job(tmp_path, rows=512, dev_fraction=0) | {"training": {"batch_size": 1}}
    with pytest.raises(Enough):
        train(job, "parallel={sync_fraction: auto, communication_share: 0.9999}")
    assert [each["span"] for each in log_entries(job["store"], "round")] == [[0, 0.125], [0.125, 0.1875]]
