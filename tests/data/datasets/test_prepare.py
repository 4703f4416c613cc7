import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv as pa_csv
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, strategies as st
from samples import chunk_hashes, prepare_job, prepared, settings_for, shapes, shapes_job, stacked, write
from sklearn.preprocessing import StandardScaler

from shardfit import InputError, load_config
from shardfit.data.values import rows as rows_module
from shardfit.flows.runtime.checks import find_kind
from shardfit.kinds.jobs import prepare
from shardfit.learning.inputs.table_fitting import Moments, quantile_edges
from shardfit.learning.inputs.table_input import TableInput
from shardfit.storage.fs.sources import Source


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a small table span many blocks and chunks, as a large one does."""
    monkeypatch.setattr(rows_module, "_MOST_ROWS_PER_BLOCK", 64)
    monkeypatch.setattr("shardfit.data.datasets.prepared.CHUNK_BYTES", 4_000)


def fingerprint(settings, *overrides):
    return prepare_job(load_config(settings, overrides)).data().fingerprint


def held_out_prices(frame, path, *overrides):
    settings = settings_for(str(write(frame, path)), "price", type="regression", ignore="label")
    return stacked(prepared(settings, *overrides), "dev", "target").tolist()


def test_scaling_equals_scikit_learn_and_comes_from_training_rows_only(tmp_path, small_blocks):
    frame = shapes(500).assign(mass=lambda frame: frame.mass.mask(frame.index % 7 == 0))
    dev = write(frame.assign(width=frame.width + 3), tmp_path / "dev.csv")
    data = prepared(settings_for(str(write(frame, tmp_path / "a.csv")), dev=str(dev)), "model.numeric=standard")
    columns = ["mass", "price", "width"]
    expected = np.nan_to_num(StandardScaler().fit(frame[columns]).transform(pd.read_csv(dev)[columns]))
    np.testing.assert_allclose(stacked(data, "dev", "numbers"), expected, atol=1e-5)


@pytest.mark.parametrize("gaps", [0, 0.2])
def test_every_type_of_number_in_a_parquet_file_reads_as_its_text_does(tmp_path, small_blocks, gaps):
    random = np.random.default_rng(0)
    # float32 cannot hold the low digits of the wider ones.
    starts = {"int8": -99, "uint8": 0, "int16": -30_000, "int32": 2**30, "uint32": 2**31, "int64": 2**52}
    starts |= {"uint64": 2**52, "float32": 0.25, "float64": 0.1}
    columns = {
        f"{name} {kind}": pa.array((start + random.integers(90, size=300)).astype(kind), mask=random.random(300) < gaps)
        for name in "ab"
        for kind, start in starts.items()
    }
    table = pa.table(columns | {"label": random.integers(2, size=300)})
    pq.write_table(table, tmp_path / "a.parquet")
    pa_csv.write_csv(table, tmp_path / "a.csv")
    typed, text = (
        prepared(settings_for(str(tmp_path / name), read={"missing": ["7"]})) for name in ("a.parquet", "a.csv")
    )
    assert chunk_hashes(typed) == chunk_hashes(text) and typed.index().task == text.index().task
    assert len(typed.index().task.features.numbers) == len(columns)


def test_held_out_rows_do_not_reach_the_scaling(tmp_path):
    frame = pd.DataFrame({"x": np.arange(300.0), "price": np.arange(300.0), "label": 0})
    held = held_out_prices(frame, tmp_path / "a.csv")
    schema = prepared(settings_for(str(tmp_path / "a.csv"), "price", type="regression", ignore="label")).index().task
    assert schema.target.mean == schema.features.numbers[0].mean == pytest.approx(frame.x[~frame.x.isin(held)].mean())


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.sampled_from([0, 1e9]))
def test_moments_equal_numpy(sizes, offset):
    matrix = offset + np.random.default_rng(len(sizes)).normal(size=(sum(sizes), 2))
    matrix[1::3, 1] = np.nan
    moments = Moments(2)
    for block in np.split(matrix, np.cumsum(sizes)[:-1]):
        moments.add(block)
    np.testing.assert_allclose([moments.means, moments.deviations], [np.nanmean(matrix, 0), np.nanstd(matrix, 0)], 1e-5)


def test_a_file_sorted_by_label_is_mixed_across_all_chunks(tmp_path, small_blocks):
    frame = shapes(2000).sort_values("label")
    data = prepared(settings_for(str(write(frame, tmp_path / "a.csv")), dev_fraction=0))
    shares = [data.load("train", chunk)["target"].float().mean() for chunk in range(len(data.chunks("train")))]
    assert len(shares) > 10 and data.rows("train") == 2000
    assert max(abs(share - (frame.label == "small").mean()) for share in shares) < 0.2


@pytest.mark.parametrize(("rows", "stays"), [(600, True), (6_000, False)])
def test_only_data_that_fits_stays_in_memory(tmp_path, small_blocks, rows, stays):
    data = prepared(settings_for(str(write(shapes(rows), tmp_path / "a.csv"))))
    loaded = [data.load("train", number) for number in range(len(data.chunks("train")))]
    assert len(loaded) > 5 and data.load("train", len(loaded) - 1) is loaded[-1]
    assert (data.load("train", len(loaded) - 5) is loaded[-5]) == stays


def test_where_files_begin_and_end_leaves_no_trace(tmp_path, small_blocks):
    frame = shapes(700)
    for number, (start, stop) in enumerate([(0, 1), (1, 130), (130, 700)]):
        write(frame[start:stop], tmp_path / f"part-{number}.csv")
    whole, parts = (
        prepared(settings_for(str(path))) for path in (write(frame, tmp_path / "a.csv"), tmp_path / "part*")
    )
    assert (chunk_hashes(parts), parts.index().task) == (chunk_hashes(whole), whole.index().task)


def test_the_holdout_follows_values_not_order_seed_or_later_rows(tmp_path, small_blocks):
    frame = shapes(1500).assign(price=np.arange(1500.0))
    before = held_out_prices(frame[:1000], tmp_path / "a.csv")
    after = held_out_prices(frame.sample(frac=1, random_state=0), tmp_path / "b.parquet", "seed=5")
    assert 70 < len(before) < 130
    assert {price for price in after if price < 1000} == set(before)


def test_duplicate_rows_stay_on_one_side_whatever_their_ids(tmp_path, small_blocks):
    frame = shapes(300).assign(price=np.arange(300.0))
    held = held_out_prices(pd.concat([frame] * 3).assign(key=[f"k{n}" for n in range(900)]), tmp_path / "a.csv")
    assert set(pd.Series(held).value_counts()) == {3}


def test_a_table_of_few_distinct_rows_keeps_every_case_in_training(tmp_path, small_blocks):
    frame = pd.DataFrame({"x": np.arange(6000) % 30, "price": np.arange(6000) % 30, "label": 0})
    held = pd.Series(held_out_prices(frame, tmp_path / "a.csv")).value_counts()
    assert len(held) == 30 and held.max() < 60


def test_columns_that_cannot_help_are_ignored_aloud(tmp_path):
    frame = shapes(300).assign(id=[f"row-{n}" for n in range(300)], site="A", zip=np.arange(300) % 4)
    index = prepared(settings_for(str(write(frame, tmp_path / "a.csv")), ignore="price", categorical="zip")).index()
    assert [column.name for column in index.task.features.numbers] == ["mass", "width"]
    assert [column.name for column in index.task.features.categories] == ["colour", "zip"]
    assert [notice.split(" is ignored")[0] for notice in index.notices] == ["The column 'id'", "The column 'site'"]


def test_bins_are_piecewise_linear(tmp_path):
    data = prepared(shapes_job(tmp_path), "model.bins=4")
    features, examples = data.index().task.features, data.load("train", 0)
    inputs = TableInput(features, embedding_size=1)(examples).detach().numpy()
    mass = features.numbers[0]
    edges = (np.array(mass.edges) - mass.mean) / mass.deviation
    expected = np.stack([np.interp(inputs[:, 0], edges[i : i + 2], [0, 1]) for i in range(4)], axis=1)
    assert inputs.shape[1] == 2 + 2 * 4 + 1
    np.testing.assert_allclose(inputs[:, 2:6], expected - expected.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(np.histogram(inputs[:, 0], edges)[0] / len(inputs), 0.25, atol=0.02)


def test_bins_survive_an_extreme_value(tmp_path):
    frame = shapes(1000).drop(columns="price")
    frame.loc[0, "width"] = 1e13
    data = prepared(settings_for(str(write(frame, tmp_path / "a.csv")), dev_fraction=0))
    assert len(stacked(data, "train", "ranks")[:, 1].floor().unique()) > 30


@pytest.mark.parametrize(
    ("name", "values", "notice"),
    [
        ("PassengerId", range(1, 301), "is ignored: it is an id"),
        ("day", range(300), "numbers the rows"),
        ("zip", ["01234", "98765"] * 150, "is read as categories, since '01234'"),
        (
            "level",
            [*range(74), *range(74), "<1", "<2", *range(74), *range(70), *[">9", "?", "x", "x", "x", "x"]],
            "is mostly",
        ),
    ],
)
def test_a_doubtful_column_gets_a_note(tmp_path, name, values, notice):
    frame = shapes(300).assign(**{name: list(values)})
    (said,) = prepared(settings_for(str(write(frame, tmp_path / "a.csv")))).index().notices
    assert said.startswith(f"The column {name!r} {notice}")


def test_a_column_of_mostly_zeros_spends_its_bins_on_the_tail():
    assert len(quantile_edges(np.concatenate([np.zeros(9500), np.arange(1.0, 501)]), 16)) >= 16


def test_a_wide_table_gets_one_input_per_column(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).integers(256, size=(40, 784))).add_prefix("p")
    data = prepared(settings_for(str(write(frame.assign(label=np.arange(40) % 2), tmp_path / "a.parquet"))))
    assert TableInput(data.index().task.features, 8).width == 784


def test_wild_values_stay_finite(tmp_path):
    test = write(shapes(20).assign(width=1e90), tmp_path / "test.csv")
    assert torch.isfinite(stacked(prepared(shapes_job(tmp_path, test=str(test))), "test", "numbers")).all()


def test_the_fingerprint_follows_content_and_settings_not_paths(tmp_path):
    settings, path = shapes_job(tmp_path), tmp_path / "train.csv"
    original, times = fingerprint(settings), path.stat()
    (tmp_path / "copy.csv").write_bytes(path.read_bytes())
    assert fingerprint(settings, "tasks.main.train=" + str(tmp_path / "copy.csv"), "model.hidden=[3]") == original
    assert fingerprint(settings, "tasks.main.ignore=mass") != original
    path.write_text(path.read_text().replace("red", "tan"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert (path.stat().st_size, fingerprint(settings) != original) == (times.st_size, True)


def test_a_link_follows_its_file(tmp_path):
    real = write(shapes(), tmp_path / "real.csv")
    (tmp_path / "link-1.csv").symlink_to(real)
    before = fingerprint(settings_for(str(tmp_path / "link-*.csv")))
    write(shapes(seed=1), real)
    assert fingerprint(settings_for(str(tmp_path / "link-*.csv"))) != before


def test_an_unchanged_file_is_not_hashed_again(tmp_path, monkeypatch):
    config = load_config(shapes_job(tmp_path))
    first = find_kind(config).describe_data()
    monkeypatch.delattr(Source, "open")
    assert find_kind(config).describe_data() == first


def test_a_file_that_changes_during_preparation_is_not_published(tmp_path):
    job = prepare_job(load_config(shapes_job(tmp_path)))
    data = job.data()
    shapes_job(tmp_path, rows=300)
    with pytest.raises(InputError, match="changed while it was being read"):
        prepare(job, torch.device("cpu"))
    assert not data.exists() and not job.source.rows.exists()
