"""A folder reads as the table that was saved in it, and any kind of workbook as its CSV file."""

import fsspec
import pandas as pd
import pytest
import xlwt
from samples import chunk_hashes, predicted, prepared, settings_for, shapes, untrained, write
from saved_forms import CELLS, TABLE

from shardfit import InputError
from shardfit.serving.batch_folder import BatchFolder
from shardfit.storage.fs.sources import find_sources

SORTED = shapes(90).drop(columns="price").replace({"grey": "a/b c"}).sort_values(["colour", "label"])


def prepared_from(folder, train, **task):
    return prepared(settings_for(str(folder / train), **task) | {"store": str(folder / "store")})


def files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x\n1\n")


@pytest.mark.parametrize("train", ["sales", "sales/", "sales/**/*.parquet", "sales/*/*/*"])
def test_partitions_are_columns(tmp_path, train):
    SORTED.to_parquet(tmp_path / "sales", partition_cols=["colour", "label"], index=False)
    files(tmp_path / "sales", "_SUCCESS", "README.md", "_temporary/0/part.parquet")
    data, flat = prepared_from(tmp_path, train), prepared_from(tmp_path, write(SORTED, tmp_path / "flat.csv"))
    assert chunk_hashes(data) == chunk_hashes(flat)
    model = untrained(data)
    expected = predicted(model, SORTED[SORTED.colour == "red"], "probability_big")
    assert predicted(model, tmp_path / "sales/colour=red", "probability_big") == pytest.approx(expected)


def test_the_fingerprint_follows_a_partitions_name_but_not_a_folder_that_all_files_share(tmp_path):
    for colour, rows in SORTED[SORTED.colour != "a/b c"].groupby("colour"):
        (folder := tmp_path / "try=1" / f"colour={colour}").mkdir(parents=True)
        write(rows.drop(columns="colour"), folder / "part.csv")
    first = prepared_from(tmp_path, "try=1")
    (tmp_path / "try=1").rename(tmp_path / "try=2")
    assert prepared_from(tmp_path, "try=2").fingerprint == first.fingerprint
    (tmp_path / "try=2/colour=red").rename(tmp_path / "try=2/colour=__HIVE_DEFAULT_PARTITION__")
    second = prepared_from(tmp_path, "try=2")
    assert second.fingerprint != first.fingerprint
    assert [(each.name, each.levels) for each in second.index().task.features.categories] == [("colour", ("", "blue"))]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("", ["_k=1/c.csv", "a.csv"]),
        ("**/*.csv", ["_k=1/c.csv", "a.csv"]),
        ("_*.csv", ["_b.csv"]),
        ("_b.csv", ["_b.csv"]),
        ("**/.ipynb_checkpoints/*", [".ipynb_checkpoints/a.csv"]),
        ("~$*", ["~$a.csv"]),
    ],
)
def test_hidden_files_are_passed_over_unless_they_are_named(tmp_path, pattern, found):
    root = tmp_path / ".cache" / "_data [1]"
    files(root, "a.csv", "_b.csv", "~$a.csv", ".ipynb_checkpoints/a.csv", "_temporary/a.csv", "_k=1/c.csv")
    assert [each.path for each in find_sources([f"{root}/{pattern}"], "train")] == [f"{root}/{each}" for each in found]


def test_a_plain_folder_between_partitions_hides_neither(tmp_path):
    for year, month in ("11", "12", "21"):
        (folder := tmp_path / f"sales/year={year}/export/month={month}").mkdir(parents=True)
        write(SORTED, folder / "a.csv")
    assert {"year", "month"} < set(prepared_from(tmp_path, "sales").index().task.features.names)


def test_a_folders_backups_and_unfinished_copies_are_passed_over(tmp_path):
    files(tmp_path, "a.csv", "a.csv~", "#a.csv#", "a.csv.bak", "b.csv.part", "b.csv.tmp")
    assert [each.path for each in find_sources([str(tmp_path)], "train")] == [f"{tmp_path}/a.csv"]


def test_a_folder_on_s3(bucket):
    fsspec.filesystem("s3").pipe({f"{bucket}/data/{name}": b"x\n1\n" for name in ("k=1/a.csv", "_SUCCESS", "b.csv")})
    found = find_sources([f"{bucket}/data"], "train")
    assert list(map(str, found)) == [f"{bucket}/data/b.csv", f"{bucket}/data/k=1/a.csv"]


def test_a_delta_table_is_refused(tmp_path):
    files(tmp_path, "part.parquet", "_delta_log/0.json")
    with pytest.raises(InputError, match="is a Delta table"):
        find_sources([str(tmp_path)], "train")


def test_a_link_to_a_folder_loses_no_rows_unnoticed(tmp_path):
    files(tmp_path, "data/a.csv", "more/b.csv")
    (tmp_path / "data/link").symlink_to(tmp_path / "more")
    with pytest.raises(InputError, match="link, a link to another folder"):
        find_sources([str(tmp_path / "data")], "train")


def write_xls(path):
    book = xlwt.Workbook()
    sheet, day = book.add_sheet("Orders"), xlwt.easyxf(num_format_str="dd/mm/yyyy")
    for row, cells in enumerate(CELLS, start=2):
        for column, cell in enumerate(cells, start=1):
            sheet.write(row, column, cell, *[day] * isinstance(cell, pd.Timestamp))
    book.add_sheet("Empty")
    book.save(path)
    return path


@pytest.mark.parametrize("name", ["a.xls", "a.ods"])
def test_other_workbooks_read_as_csv_does(tmp_path, name):
    path = write_xls(tmp_path / name) if name == "a.xls" else write(TABLE, tmp_path / name)
    clean = prepared_from(tmp_path, write(TABLE, tmp_path / "a.csv"))
    assert chunk_hashes(prepared_from(tmp_path, name)) == chunk_hashes(clean)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        prepared_from(tmp_path, name)


def test_ids_and_times_in_a_workbook_hold_out_the_rows_that_they_do_in_csv(tmp_path):
    table = TABLE.assign(customer_id=TABLE.index // 4)
    for task in ({}, {"time": "sold"}, {"time": "width"}):
        sheet, text = (prepared_from(tmp_path, write(table, tmp_path / name), **task) for name in ("a.xlsx", "a.csv"))
        assert chunk_hashes(sheet) == chunk_hashes(text)


def test_batch_scoring_writes_csv_for_a_workbook(tmp_path):
    files(tmp_path / "in", "a.xlsx", "b.ods", "c.parquet")
    outputs = BatchFolder(str(tmp_path / "out")).name_outputs(find_sources([f"{tmp_path}/in"], "input"), None, ".csv")
    assert list(outputs) == ["a.csv", "b.csv", "c.parquet"]
