"""One task's files, read by several workers, give what one worker gives."""

import os
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, strategies as st
from oracles import on
from samples import chunk_hashes, prepared, settings_for, shapes, write

from shardfit import InputError, load_config
from shardfit.data.datasets import parts as parts_module
from shardfit.data.datasets.identity import describe_model
from shardfit.data.datasets.prepared import locate_prepared
from shardfit.data.datasets.task_files import find_task_files
from shardfit.data.values import rows as rows_module
from shardfit.flows.training.leftovers import collect_leftovers
from shardfit.kinds.builtin.conversion import ConvertJob, convert_part
from shardfit.kinds.builtin.prepare import PrepareJob, prepare
from shardfit.learning.inputs.number_matrix import NUMBERS, as_column, narrowed, number_matrix, widened
from shardfit.storage.fs.sources import Source
from shardfit.storage.fs.store import Store

CPU = torch.device("cpu")


@pytest.fixture
def a_part_for_each_file(monkeypatch):
    monkeypatch.setattr(parts_module, "LEAST_PART_BYTES", 1)
    monkeypatch.setattr(parts_module, "_MOST_PARTS", 10**6)
    monkeypatch.setattr(rows_module, "_MOST_ROWS_PER_BLOCK", 64)


def job_of(folder, frames, **task):
    for number, frame in enumerate(frames):
        write(frame, folder / f"{number}.csv")
    return settings_for(str(folder / "*.csv"), **task)


def converted(settings):
    config = load_config(settings, [f"store={settings['store']}-shared"])
    files = find_task_files("main", config.tasks["main"])
    data = locate_prepared(config, files, describe_model(config))
    parts = [convert_part(ConvertJob(config, files, data, part), CPU) for part in range(len(files.splits["train"]))]
    return PrepareJob(config, files, data, tuple(parts))


def files_opened_by(job, monkeypatch):
    opened, open_source = set(), Source.open
    with monkeypatch.context() as patch:
        patch.setattr(Source, "open", lambda source: opened.add(source.path[-5:]) or open_source(source))
        prepare(job, CPU)
    return opened


def assert_same(job, alone):
    assert (job.prepared.index(), job.prepared.profile()) == (alone.index(), alone.profile())
    assert job.prepared.folder.names() == alone.folder.names()


def thirds(**columns):
    """Each column has a list of values for each third."""
    frames = [shapes(200, seed=seed) for seed in range(3)]
    return [
        frame.assign(**{name: np.resize(np.array(values[third], object), 200) for name, values in columns.items()})
        for third, frame in enumerate(frames)
    ]


# The thirds, and which of them the gathering job must read again.
TABLES = {
    "parts that agree": (thirds(), ""),
    "infinite values": (thirds(x=[[1, 2, "inf"], [3, 4], ["-inf", 5]]), ""),
    "a column that starts late": (thirds(x=[[None], [2, 3], [4, 5]]), "0"),
    "numbers that turn out to be codes": (thirds(x=[[12, 34], ["007", "56"], [12, 56]]), "02"),
    "numbers that turn out to be categories": (thirds(x=[[1, 2], [2, 3], ["a", "b"]]), "01"),
    "each truth value in a part of its own": (thirds(x=[["yes"], ["no"], ["yes", "no"]]), "01"),
    "a part that cannot tell day from month": (thirds(x=[["01/02/2024"], ["25/02/2024"], ["26/03/2024"]]), "0"),
    "a part with no rows": ([shapes(200), shapes(200)[:0], shapes(200, seed=1)], "1"),
    "a part with no labels": (thirds(label=[["a", "b"], [None], ["a", "b", None]]), ""),
}


@pytest.mark.parametrize(("frames", "again"), TABLES.values(), ids=TABLES)
def test_parts_give_what_one_job_gives(tmp_path, a_part_for_each_file, monkeypatch, frames, again):
    settings = job_of(tmp_path, frames, drop_unlabelled=True)
    job = converted(settings)
    assert files_opened_by(job, monkeypatch) == {f"{number}.csv" for number in again}
    assert_same(job, prepared(settings))
    write(pd.concat(frames), tmp_path / "whole.tsv")
    whole = prepared(settings, f"tasks.main.train={tmp_path}/whole.tsv")
    assert (chunk_hashes(job.prepared), job.prepared.index().task) == (chunk_hashes(whole), whole.index().task)


def test_scratch_files_that_are_lost_or_damaged_are_made_again(tmp_path, a_part_for_each_file, monkeypatch):
    settings = job_of(tmp_path, thirds(x=[[1, "inf", 2]] * 3))
    job = converted(settings)
    job.prepared.folder.delete([job.parts[0].summary.name])
    job.prepared.folder.write(job.parts[2].tables[2].name, b"damaged")
    assert files_opened_by(job, monkeypatch) == {"0.csv", "2.csv"}
    assert_same(job, prepared(settings))


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (thirds(x=[range(200), [*range(199), "oops"], range(200)]), "1.csv, line 201: the column 'x' needs numbers"),
        (thirds(label=[["a", "b"], ["a", "b"], ["a", None]]), "2.csv, line 3"),
        (
            [frame.assign(x="2024-01-31") for frame in [shapes(3000)] * 2]
            + [shapes(200).assign(x=["TBD"] * 64 + ["2024-02-01"] * 136)],
            "2.csv, line 2: the column 'x' needs dates",
        ),
        ([shapes(5)[:0]] * 3, "0.csv has no rows"),
    ],
)
def test_bad_input_gets_the_message_that_one_job_gives(tmp_path, a_part_for_each_file, frames, message):
    settings = job_of(tmp_path, frames)
    with pytest.raises(InputError, match=re.escape(message)) as alone:
        prepared(settings)
    with pytest.raises(InputError) as shared:
        prepare(converted(settings), CPU)
    assert str(shared.value) == str(alone.value)


def test_a_file_that_cannot_be_parsed_is_reported_by_the_gathering_job(tmp_path, a_part_for_each_file):
    settings = job_of(tmp_path, thirds())
    (tmp_path / "1.csv").write_text((tmp_path / "1.csv").read_text() + "1,2,3,4,5,6,7,8,9\n")
    job = converted(settings)
    assert [part is None for part in job.parts] == [False, True, False]
    with pytest.raises(InputError, match=r"1\.csv, line 202"):
        prepare(job, CPU)


def test_sentences_in_parts_give_what_one_job_gives(tmp_path, a_part_for_each_file, monkeypatch):
    for number in range(3):
        (tmp_path / f"{number}.conll").write_text("".join(f"to O\nw{number}{n} B-X\n\n" for n in range(90)))
    settings = settings_for(str(tmp_path / "*.conll"), None, type="tagging") | {"model": {}}
    job = converted(settings)
    assert not files_opened_by(job, monkeypatch)
    assert_same(job, prepared(settings))


def test_parts_that_a_killed_rival_left_beside_whole_data_go_after_a_day(tmp_path, a_part_for_each_file):
    settings = job_of(tmp_path, thirds())
    prepare(job := converted(settings), CPU)
    whole, (stale, fresh, _) = job.prepared.folder.names(), converted(settings).parts
    for name in set(job.prepared.folder.names()) - {fresh.summary.name}:
        os.utime((job.prepared.folder / name).url, (0, 0))
    assert job.prepared.folder.exists(stale.summary.name)
    assert not collect_leftovers(Store(job.config.store) / job.config.name, 10)
    assert set(job.prepared.folder.names()) == {*whole, fresh.summary.name}


def test_two_workers_share_large_files_and_give_the_weights_of_one(train, cluster, tmp_path, monkeypatch):
    """Each file's bulk is a column that is ignored."""
    bulk = "x" * (parts_module.LEAST_PART_BYTES // 200)
    settings = job_of(tmp_path, [frame.assign(bulk=bulk) for frame in thirds()[:2]], ignore="bulk")
    gathered = []
    monkeypatch.setattr(
        "shardfit.flows.training.stages.replace", lambda *job, **new: gathered.append(new) or replace(*job, **new)
    )
    two = train(settings, "training.max_epochs=1", on(cluster))
    assert [len(part.tables) > 0 for part in gathered[0]["parts"]] == [True, True]
    one = train(settings, "training.max_epochs=1", f"store={tmp_path / 'other'}")
    assert two.weights_sha256 == one.weights_sha256
    assert not list(tmp_path.rglob("*.part"))


@given(st.lists(st.sampled_from([0.0, -0.0, 1, 255, 256, -1, 0.5, 0.1, 2**24 + 1, 1e99, np.nan]), min_size=1))
def test_narrow_scratch_numbers_keep_every_bit(values):
    matrix = np.array(values, np.float64).reshape(-1, 1)
    narrow = narrowed(pa.table(as_column(matrix)))
    assert number_matrix(widened(narrow)).tobytes() == matrix.tobytes()
    if {*map(str, values)} <= {"0.0", "1", "255"}:
        assert narrow[NUMBERS].type.value_type == pa.uint8()
