"""Cutting a history into nights, with no training."""

import fsspec
import pandas as pd
import pytest
from samples import settings_for, write

from shardfit import InputError, load_config
from shardfit.data.datasets.task_files import find_task_files
from shardfit.flows.backtesting.arrivals import ArrivalOrder
from shardfit.flows.backtesting.cut_files import with_plain_names
from shardfit.flows.backtesting.history import history_of
from shardfit.flows.backtesting.options import BacktestOptions
from shardfit.storage.fs.store import Store

DAYS = [f"2024-03-{day:02d}" for day in (1, 2, 3, 4, 9, 10)]
ROWS = pd.DataFrame({"day": DAYS, "size": range(6), "note": ['a "b"', "c,d", "e\nf", "007", "g", "h"], "label": "x"})


@pytest.fixture(autouse=True)
def notices(monkeypatch):
    said = []
    monkeypatch.setattr("shardfit.flows.backtesting.history.announce", lambda event: said.append(str(event)))
    return said


def history(train, every=None, nights=None, label_delay=None, **task):
    config = load_config(settings_for(str(train), **task))
    arrivals = {"main": ArrivalOrder.of("main", config.tasks["main"])}
    return history_of(config, arrivals, BacktestOptions.of(every, nights, label_delay), [])


def cells(files, **task):
    """Read files as a task does."""
    config = load_config(settings_for(list(map(str, files)), **task))
    opened = find_task_files("main", config.tasks["main"]).splits["train"]
    return [row for file in opened for rows in file.blocks() for row in rows.table.to_pylist()]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_cut_files_keep_their_cells_and_empty_periods_have_no_night(tmp_path, suffix):
    path = write(ROWS, tmp_path / f"rows.{suffix}")
    found = history(path, "2d")
    assert [found.title(step) for step in found.steps] == ["2024-03-03", "2024-03-05"]
    folder = Store(str(tmp_path / "cut"))
    assert cells(found.training_files(1, folder)["main"]) == cells([path])[:4]
    assert cells(found.next_files(1, folder)["main"]) == cells([path])[4:]


def test_cut_files_suit_the_reading_settings(tmp_path):
    read = {"encoding": "cp1252", "skip_lines": 1, "columns": ["day", "size", "label"]}
    path = tmp_path / "rows.csv"
    path.write_bytes("junk\n30.01.2024;1,5;é\n31.01.2024;2,5;ü\n01.02.2024;3,5;é\n".encode("cp1252"))
    files = history(path, "2d", read=read).training_files(0, Store(str(tmp_path / "cut")))
    assert cells(files["main"], read=read) == cells([path], read=read)[:2]


def test_rows_with_no_time_are_in_every_night(tmp_path, notices):
    path = write(ROWS.assign(size=[0, 10, 20, 30, None, 50]), tmp_path / "rows.csv")
    files = history(path, 20, time="size").training_files(0, Store(str(tmp_path / "cut")))
    assert list(pd.read_csv(files["main"][0]).day) == [DAYS[0], DAYS[1], DAYS[4]]
    assert "the 1 row with no 'size'" in notices[0]


def test_labels_are_late_by_files_or_by_time(tmp_path):
    paths = [str(write(ROWS[start : start + 2], tmp_path / f"{start}.csv")) for start in (0, 2, 4)]
    folder = Store(str(tmp_path / "cut"))
    by_files = history(tmp_path / "*.csv", label_delay=1)
    assert by_files.steps == [1]
    assert by_files.training_files(1, folder) == {"main": (paths[0],)}
    by_time = history(tmp_path / "*.csv", label_delay="1d")
    assert [row["day"] for row in cells(by_time.training_files(1, folder)["main"])] == DAYS[:3]
    assert by_files.next_files(1, folder) == by_time.next_files(1, folder) == {"main": (paths[2],)}


@pytest.mark.parametrize("pattern", ["", "/", "/*/*.csv"])
def test_remote_files_get_locations_of_their_own(tmp_path, pattern):
    root = f"memory://{tmp_path.name}"
    for month in (9, 10):
        fsspec.filesystem("memory").pipe(f"{root}/{month}/rows.csv", b"a,label\n1,x\n")
    found = history(root + pattern)
    assert found.title(0) == "9/rows.csv"
    assert found.next_files(0, Store(root)) == {"main": (f"{root}/10/rows.csv",)}


def test_the_only_date_column_in_order_is_the_time(tmp_path, notices):
    history(write(ROWS.assign(born=[*DAYS[3:], *DAYS[:3]], exported=DAYS[-1]), tmp_path / "rows.csv"), "2d")
    assert notices == ["main: the nights follow the column 'day'."]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {}, "train is one file or query.*Add --every"),
        (ROWS, {"every": "soon"}, "--every is 'soon'. Give a number"),
        (ROWS, {"every": "0d"}, "Give more than 0"),
        (ROWS, {"every": "14"}, "holds dates. Add a unit, as in 14d"),
        (ROWS, {"every": "1d", "time": "size"}, "'size', holds plain numbers"),
        (ROWS, {"every": "1d", "time": "note"}, "neither dates nor numbers"),
        (ROWS, {"every": "1d", "nights": 0}, "--nights is 0"),
        (ROWS.drop(columns="day"), {"every": "1d"}, "time names no column, and no column holds dates"),
        (ROWS.assign(sent=DAYS), {"every": "1d"}, "any of 'day', 'sent' could be the time"),
        (ROWS.iloc[[2, 0, 1]], {"every": "1d"}, "not in the order of 'day'"),
    ],
)
def test_bad_options_name_their_fix(tmp_path, rows, options, message):
    with pytest.raises(InputError, match=message):
        history(write(rows, tmp_path / "rows.csv"), **options)


def test_a_message_names_the_users_file_and_not_its_cut_copy(tmp_path):
    folder = Store(str(tmp_path / "cut"))
    nights = history(write(ROWS, tmp_path / "march.csv"), every="2d", time="day")
    (copy,) = nights.training_files(nights.steps[0], folder)["main"]
    assert with_plain_names(f"Left out: {copy}. Repair it.", folder) == "Left out: march.csv. Repair it."
