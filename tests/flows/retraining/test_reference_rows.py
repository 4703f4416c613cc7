"""Each version keeps rows that neither it nor its challengers train on. They stay private, and can be erased."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from own_modules import job_for, write_points
from row_nights import RowNights, customers
from samples import Project, shapes, write

import shardfit
from shardfit.data.rows import holdout
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.data.rows.marks import RowMark
from shardfit.data.rows.reference import ReferenceRows
from shardfit.data.rows.spill import unpack_table
from shardfit.kinds.builtin.kind import BuiltinKind
from shardfit.kinds.builtin.prepare import read_training_rows
from shardfit.storage.registry.registry import Registry

ALWAYS = "retrain.margin=-9"


@pytest.fixture
def project(prefect_url, tmp_path):
    return Project(tmp_path)


def reference_of(registry, version):
    return ReferenceRows(KeyedRows(registry.home, registry.promotions[version].rows["main"])).read()


def stored_text(home):
    """All that the store holds, with its tables unpacked."""
    files = [each for each in Path(home).rglob("*") if each.is_file()]
    tables = (str(unpack_table(each.read_bytes()).to_pydict()) for each in files if each.suffix == ".arrow")
    return " ".join([*tables, *(each.read_bytes().decode(errors="ignore") for each in files)])


@pytest.mark.parametrize(
    "task", [{}, {"time": "week"}, {"group": "buyer"}, {"time": "week", "group": "buyer"}], ids=str
)
def test_they_are_a_twentieth_of_all_periods_in_whole_groups(tmp_path, task):
    nights = RowNights(tmp_path, **task)
    rows = customers(8000).assign(week=np.arange(8000) // 100, buyer=np.arange(8000) // 4)
    nights.read(rows)
    is_kept = nights.marked(RowMark.REFERENCE)
    assert all(0.025 < part.mean() < 0.075 for part in np.split(is_kept, 4))
    assert not (is_kept & nights.marked(RowMark.TRAIN)).any()
    if "group" in task:
        assert not set(rows.buyer[is_kept]) & set(rows.buyer[~is_kept])


def test_a_row_that_leaves_the_bounded_sample_rests_for_one_version_and_is_then_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MOST_REFERENCE_ROWS", 40)
    nights = RowNights(tmp_path, time="week")
    rows = customers(4001).assign(week=np.arange(4001))
    nights.read(rows[:1000])
    first = np.flatnonzero(nights.marked(RowMark.REFERENCE))
    assert nights.read(rows[:4000]).counts.reference == len(first) == 40
    left = first[~nights.marked(RowMark.REFERENCE)[first]]
    assert len(left) > 20 and not nights.marked(RowMark.TRAIN)[first].any()
    nights.read(rows)
    assert nights.marked(RowMark.TRAIN)[left].all()


def test_no_run_trains_on_them_and_they_are_as_the_file_had_them(project, monkeypatch):
    trained = []
    prepare = BuiltinKind.prepare

    def noting(kind, task, rows, data, device):
        trained.append(set(read_training_rows(kind.config, kind.files[task], rows)["serial"].to_pylist()))
        prepare(kind, task, rows, data, device)

    monkeypatch.setattr(BuiltinKind, "prepare", noting)
    rows = shapes(900).drop(columns="price").assign(serial=np.random.default_rng(0).random(900).round(9))
    for count in (600, 900):
        write(rows[:count], project.data / "all.csv")
        project.retrain("tasks.main.refit=true", ALWAYS)
    first, second = (reference_of(project.registry, version)[0].to_pandas() for version in (1, 2))
    assert len(trained) == 4 and not set(first.serial) & set.union(*trained)
    assert trained[-1] == set(rows.serial) - set(second.serial) and 25 < len(second) < 65
    original = rows.set_index("serial").loc[second.serial].reset_index()
    pd.testing.assert_frame_equal(
        second.rename(columns={" target": "label"})[original.columns], original, check_dtype=False
    )


def test_ids_and_ignored_columns_are_not_stored_and_no_row_enters_a_model_folder(project):
    rows = shapes(300).drop(columns="price").assign(customer_id=[f"SECRET-{each:04}" for each in range(300)])
    write(rows.assign(email="private@example.com"), project.data / "all.csv")
    result = project.retrain("tasks.main.ignore=email")
    text = stored_text(project.store)
    assert "SECRET-" not in text and "private@" not in text and "grey" in text
    files = {each.name for each in Path(result.model).iterdir()}
    assert files == {"model.json", "profiles.json", "version.json", "weights.safetensors"}


@pytest.mark.parametrize("accepted", [False, True], ids=["promotion", "acceptance"])
def test_erased_rows_leave_every_version(project, accepted):
    rows = shapes(700).drop(columns="price").assign(serial=np.random.default_rng(0).random(700).round(9))
    for count in (500, 600):
        write(rows[:count], project.data / "all.csv")
        project.retrain(ALWAYS)
    erased = reference_of(project.registry, 1)[0]["serial"].to_pylist()[:5]
    write(rows[~rows.serial.isin(erased)], project.data / "all.csv")

    def still_kept():
        return [
            len(set(reference_of(project.registry, each)[0]["serial"].to_pylist()) & set(erased)) for each in (1, 2)
        ]

    assert project.retrain("retrain.margin=9").decision == "rejected" and still_kept() == [5, 5]
    project.retrain("retrain.margin=9" if accepted else ALWAYS, accept_data=accepted)
    assert still_kept() == [0, 0]
    assert not any(str(erased[0]) in stored_text_of(each) for each in project.store.glob("*/rows/blocks/reference-*"))
    for count in (650, 700):
        write(rows[:count][~rows.serial[:count].isin(erased)], project.data / "all.csv")
        project.retrain(ALWAYS, "retrain.keep=1")
    assert str(erased[0]) not in stored_text(project.store / "sample" / "rows")


def stored_text_of(block):
    return str(unpack_table(block.read_bytes()).to_pydict())


def test_a_warm_start_knows_what_its_ancestors_trained_on(project):
    settings = ["retrain={warm_start: true, margin: -9, min_kept_rows: 0}"]
    rows = shapes(900).drop(columns="price")
    for part in (rows[:400], rows[200:700]):
        write(part, project.data / "all.csv")
        project.retrain(*settings)
    write(pd.concat([rows[:100], rows[700:]]), project.folder / "dev.csv")
    project.retrain(*settings, "tasks.main.dev=dev.csv")
    registry = project.registry
    first, _, third = (KeyedRows(registry.home, each.rows["main"]) for each in registry.decisions)
    was_trained = (first.marks()[:100] & RowMark.TRAIN).astype(bool)
    assert registry.champion().version.warm_start and third.index().counts.dev == 300 - was_trained.sum()


@pytest.mark.usefixtures("prefect_url")
def test_a_module_keeps_their_files_until_they_are_erased(tmp_path):
    job = job_for(tmp_path, "own_modules:Points", write_points(tmp_path / "data", range(40), 6), dev_fraction=0.3)
    job["training"] = {"max_epochs": 2, "batch_size": 8, "optimizer": {"lr": 0.02}}
    config = shardfit.load_config(job, [ALWAYS])
    shardfit.retrain(config)
    home = tmp_path / "store" / "own"
    _, files = reference_of(Registry(config), 1)
    originals = {name: Path(config.model.import_path, name) for name in files}
    assert all(
        (home / "rows/blocks" / files[name].name).read_bytes() == each.read_bytes() for name, each in originals.items()
    )
    name = next(iter(files))
    originals[name].unlink()
    assert shardfit.retrain(config).row_changes["main"].vanished == 1
    assert reference_of(Registry(config), 1)[1].keys() == files.keys() - {name}
    assert not (home / "rows/blocks" / files[name].name).exists()


@pytest.mark.usefixtures("prefect_url")
@pytest.mark.parametrize(("files", "rows"), [(40, 6), (1, 240)], ids=["files", "items"])
def test_a_module_that_collapses_on_them_is_stopped(tmp_path, monkeypatch, files, rows):
    """With the data checks off, the gate is on its own."""
    job = job_for(tmp_path, "own_modules:Points", write_points(tmp_path / "data", range(files), rows), dev_fraction=0.3)
    job["training"] = {"max_epochs": 2, "batch_size": 8, "optimizer": {"lr": 0.02}}
    shardfit.retrain(job)
    write_points(tmp_path / "data", range(files), rows, seed=1, flip=True)
    monkeypatch.setattr("shardfit.flows.retraining.ledger.Ledger.stop_at", lambda *_: None)
    with pytest.raises(shardfit.InputError, match="rows that the champion held out, as they were then"):
        shardfit.retrain(job)
