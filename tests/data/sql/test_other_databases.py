"""MariaDB, DuckDB and Delta tables as sources."""

import json
import struct
import zlib
from datetime import date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from samples import interrupted_after_round, settings_for, shapes

import shardfit
from shardfit import InputError
from shardfit.configs.sql.query import Query
from shardfit.data.sql.delta import delta_query
from shardfit.data.sql.exports import exported
from shardfit.data.sql.results import Result


def rows_of(query):
    with exported({"train": query}, {}) as exports:
        return pq.read_table(exports["train"].file).to_pylist()


@pytest.fixture(params=["mariadb", "duckdb"])
def database(request):
    found = request.getfixturevalue(request.param)
    found.execute("CREATE TABLE t (n BIGINT, price DECIMAL(9, 2), day DATE, seen TIMESTAMP NULL, note TEXT)")
    found.execute(
        "INSERT INTO t VALUES (1, 2.50, '2024-01-31', '2024-01-31 10:30:00', '5% :x é'), (2, NULL, NULL, NULL, '')"
    )
    return found


def test_values_keep_their_types(database):
    assert rows_of(Query(**database.query("SELECT * FROM t WHERE note LIKE '%' ORDER BY n"))) == [
        {
            "n": 1,
            "price": Decimal("2.50"),
            "day": date(2024, 1, 31),
            "seen": datetime(2024, 1, 31, 10, 30),
            "note": "5% :x é",
        },
        {"n": 2, "price": None, "day": None, "seen": None, "note": ""},
    ]


@pytest.mark.parametrize("sql", ["DELETE FROM t RETURNING n", "DROP TABLE t", "SELECT 1; DELETE FROM t", "SELEC 1"])
def test_the_connection_only_reads(database, sql):
    with pytest.raises(InputError, match="only reads"):
        rows_of(Query(**database.query(sql)))
    assert database.execute("SELECT count(*) FROM t") == [(2,)]


def test_queries_on_mariadb_see_one_moment(mariadb, monkeypatch):
    mariadb.execute("CREATE TABLE t AS SELECT 1 AS n")
    add = Result.add

    def add_and_insert(result, rows):
        mariadb.execute("INSERT INTO t VALUES (2)")
        add(result, rows)

    monkeypatch.setattr(Result, "add", add_and_insert)
    queries = {name: Query(**mariadb.query(f"SELECT n AS {name} FROM t")) for name in "ab"}
    with exported(queries, {}) as exports:
        assert [each.rows for each in exports.values()] == [1, 1]
    assert mariadb.execute("SELECT count(*) FROM t") == [(3,)]


def test_a_wrong_password_and_a_missing_driver_are_named(mariadb, monkeypatch):
    monkeypatch.setenv("MYSQL_PWD", "hunter2")
    urls = {mariadb.url: "goes in MYSQL_PWD", "nosuchdb://me:hunter2@127.0.0.1/db": "no driver for 'nosuchdb'"}
    for url, message in urls.items():
        with pytest.raises(InputError, match=message) as caught:
            rows_of(Query(sql="SELECT 1", url=url))
        assert "hunter2" not in str(caught.value)


@pytest.fixture
def delta(tmp_path):
    path = tmp_path / "orders"
    write_deltalake(path, shapes(300).drop(columns="price"), partition_by=["colour"])
    return path


def test_a_delta_table_has_its_partitions_and_not_its_deleted_rows(delta):
    DeltaTable(delta).delete("width < 0")
    expected = shapes(300).drop(columns="price").query("width >= 0")
    found = pd.DataFrame(rows_of(delta_query(str(delta))))[expected.columns]
    assert sorted(found.itertuples(index=False)) == sorted(expected.itertuples(index=False))


def test_rows_that_a_deletion_vector_marks_are_left_out(tmp_path):
    """Spark deletes so, without rewriting the file. deltalake cannot, so the commit is made by Delta's protocol."""
    write_deltalake(tmp_path, pd.DataFrame({"n": range(5)}), configuration={"delta.enableDeletionVectors": "true"})
    roaring_bitmap = struct.pack("<IIHHI", 12346, 1, 0, 1, 16) + struct.pack("<HH", 1, 3)
    vector = struct.pack("<IQI", 1681511377, 1, 0) + roaring_bitmap
    file = tmp_path / "deletions.bin"
    file.write_bytes(struct.pack(">BI", 1, len(vector)) + vector + struct.pack(">I", zlib.crc32(vector)))
    log = tmp_path / "_delta_log"
    actions = map(json.loads, (log / f"{0:020}.json").read_text().splitlines())
    (add,) = [action["add"] for action in actions if "add" in action]
    place = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1, "sizeInBytes": len(vector)}
    commit = [
        {"remove": {"path": add["path"], "dataChange": True}},
        {"add": add | {"deletionVector": place | {"cardinality": 2}}},
    ]
    (log / f"{1:020}.json").write_text("\n".join(map(json.dumps, commit)))
    assert rows_of(delta_query(str(tmp_path))) == [{"n": 0}, {"n": 2}, {"n": 4}]


def test_a_run_keeps_its_version_of_a_delta_table(delta, train, cli):
    job = settings_for(str(delta), dev_fraction=0)
    with interrupted_after_round(1):
        shardfit.train(job)
    DeltaTable(delta).delete("width < 0")
    left = int((shapes(300).width >= 0).sum())
    assert train(job).rows == {"main": 300}
    result = train(job)
    assert result.rows == {"main": left}
    assert len(cli("predict", result.model, delta)[1].splitlines()) == 1 + left
    status, _, message = cli("predict", result.model, delta / "*" / "*.parquet")
    assert status == 2 and "lies in a Delta table" in message


def test_a_damaged_delta_table_gets_one_error(delta):
    next(delta.rglob("*.parquet")).unlink()
    with pytest.raises(InputError, match="train: cannot read the Delta table"):
        rows_of(delta_query(str(delta)))
