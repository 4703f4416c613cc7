from collections import Counter

import pytest
import torch
from hypothesis import given, strategies as st
from samples import settings_for

from shardfit import InputError, load_config
from shardfit.learning.batching.batches import shard_batches
from shardfit.learning.batching.epoch_sizes import EpochSizes, choose_epoch_sizes, even_ranges
from shardfit.learning.batching.planning import EpochPlan, batch_sizes


def epoch_batches(chunk_rows, pace, seed=0, epoch=1):
    """Each shard's batches, as (task, row ids), over chunks of consecutively numbered rows."""
    chunks = {task: torch.arange(sum(rows)).split(rows) for task, rows in chunk_rows.items()}
    return [
        [
            (batch.task, batch.examples["id"].tolist())
            for batch in shard_batches(shard, lambda task, chunk: {"id": chunks[task][chunk]}, torch.device("cpu"))
        ]
        for round_ in EpochPlan(chunk_rows, pace, seed=seed, epoch=epoch).rounds()
        for shard in round_.shards
    ]


chunk_lists = st.lists(st.integers(0, 60), min_size=1, max_size=5)


@given(chunk_lists, chunk_lists, st.integers(1, 20), st.integers(1, 9), st.integers(1, 4), st.integers())
def test_an_epoch_holds_every_row_once(first, second, batch_size, shards, replicas, seed):
    chunk_rows = {"a": first, "b": second}
    batches = [
        each
        for shard in epoch_batches(chunk_rows, EpochSizes((batch_size,) * replicas, shards), seed)
        for each in shard
    ]
    seen = Counter((task, row) for task, rows in batches for row in rows)
    assert seen == Counter((task, row) for task, rows in chunk_rows.items() for row in range(sum(rows)))
    assert all(0 < len(rows) <= batch_size for _, rows in batches)


def test_shards_change_members_with_the_epoch_and_the_seed():
    def first_shard(**position):
        return {row for _, rows in epoch_batches({"a": [100]}, EpochSizes((10, 10), 2), **position)[0] for row in rows}

    assert first_shard() == first_shard()
    assert len({frozenset(first_shard(seed=seed, epoch=epoch)) for seed in (1, 2) for epoch in (1, 2)}) == 4


def test_a_shard_interleaves_its_tasks():
    (shard,) = epoch_batches({"large": [60], "small": [20]}, EpochSizes((10,), 1))
    assert "".join(task[0] for task, _ in shard) == "llslllsl"


def rows_by_shard(pace, **position):
    return [[row for _, rows in shard for row in rows] for shard in epoch_batches({"a": [30, 20]}, pace, **position)]


def pace_of(*overrides):
    return choose_epoch_sizes(load_config(settings_for("a.csv"), overrides), {"a": [30, 20]})


def test_replicated_replicas_each_pass_over_all_rows_in_their_own_order():
    first, second = rows_by_shard(pace_of("parallel.replicate=true"))
    assert sorted(first) == sorted(second) == list(range(50)) and first != second


def test_epochs_of_a_set_size_go_on_where_the_last_one_stopped():
    pace = pace_of("training={epoch_size: 2, batch_size: 5}")
    epochs = [[row for shard in rows_by_shard(pace, epoch=epoch) for row in shard] for epoch in range(1, 6)]
    assert list(map(len, epochs)) == [20] * 5 and len({*epochs[0], *epochs[1]}) == 40
    assert Counter(row for rows in epochs for row in rows) == dict.fromkeys(range(50), 2)


@pytest.mark.parametrize(("rows", "sizes"), [(10, (3, 3, 4)), (10, (3, 3, 3, 1)), (128, (43, 43, 42))])
def test_a_batch_is_split_as_mxnet_splits_it(rows, sizes):
    assert pace_of(f"training.total_batch_size={rows}", f"parallel.replicas={len(sizes)}").batch_sizes == sizes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["training.total_batch_size=6", "parallel.replicas=4"], "leaves a replica with none"),
        (["training.batch_size=2", "parallel.sub_models=3"], "parallel.sub_models is 3"),
        (["parallel.sync_fraction=0.001"], "less than a row"),
    ],
)
def test_shares_that_come_to_nothing_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        pace_of(*overrides)


@pytest.mark.parametrize(
    ("parallel", "rows", "sync", "rounds"),
    [
        ("replicas: 3", 54_000, "average", 1),
        ("replicas: 8", 54_000, "diloco", 2),
        ("replicas: 8", 9_000, "diloco", 1),
        ("replicas: 8, sync: average", 54_000, "average", 1),
    ],
)
def test_many_replicas_default_to_diloco_and_more_rounds(parallel, rows, sync, rounds):
    config = load_config(settings_for("a.csv"), [f"parallel={{{parallel}}}", "training.batch_size=128"])
    assert (config.parallel.sync, choose_epoch_sizes(config, {"main": [rows]}).rounds_per_epoch) == (sync, rounds)


def test_even_ranges():
    assert even_ranges(10, 3) == [range(4), range(4, 7), range(7, 10)]


@pytest.mark.parametrize(("rows", "sizes"), [(0, []), (1, [1]), (33, [17, 16]), (48, [32, 16]), (65, [32, 17, 16])])
def test_no_step_is_taken_on_a_sliver(rows, sizes):
    assert batch_sizes(rows, 32) == sizes


@given(st.integers(1, 10**8), st.integers(1, 64))
def test_default_shards_are_a_multiple_of_the_replicas(rows, replicas):
    pace = choose_epoch_sizes(load_config(settings_for("a.csv"), [f"parallel.replicas={replicas}"]), {"main": [rows]})
    assert pace.shards_per_epoch % replicas == 0
    assert rows / pace.shards_per_epoch / pace.batch_sizes[0] <= 500
