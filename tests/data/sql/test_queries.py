"""What a query gives, and what it cannot do, on a real PostgreSQL and on SQLite."""

import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from databases import CuttingProxy, sqlite_at
from samples import chunk_hashes, prepared, settings_for, shapes, untrained, write, write_config

from shardfit import InputError, ShardfitError, load_config
from shardfit.configs.sql.query import Query
from shardfit.data.sql import fetching
from shardfit.data.sql.exports import exported
from shardfit.data.sql.snapshots import Snapshots


@pytest.fixture
def sqlite(tmp_path):
    database = sqlite_at(tmp_path / "my #1 100%.db")
    database.execute("CREATE TABLE other (x)")
    return database


@pytest.fixture(params=["postgres", "sqlite"])
def database(request):
    return request.getfixturevalue(request.param)


def export(database, sql, is_sorted=False, time=None):
    with exported({"train": Query(**database.query(sql))}, {"train": time} if is_sorted else {}) as exports:
        return pq.ParquetFile(exports["train"].file).read(), exports["train"].sha256


def job(folder, query, **task):
    settings = settings_for(str(folder / "unused.csv"), **task)
    settings["tasks"]["main"]["train"] = query
    return settings


def prepared_from(folder, query, **task):
    with Snapshots(load_config(job(folder, query, **task)), None).held() as config:
        return prepared(config)


UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
VALUES = {
    "12345678901234567890.1234567890::numeric": Decimal("12345678901234567890.1234567890"),
    f"{'9' * 50}.5": Decimal(f"{'9' * 50}.5"),
    "1e100::numeric": 1e100,
    "'NaN'::numeric": None,
    "'Infinity'::numeric": float("inf"),
    "0.1::float8 + 0.2": 0.1 + 0.2,
    "9223372036854775807": 2**63 - 1,
    "true": True,
    "'2024-03-31 03:30:00.000001+02'::timestamptz": datetime(2024, 3, 31, 1, 30, 0, 1, UTC),
    "'2024-03-31 02:30'::timestamp": datetime(2024, 3, 31, 2, 30),
    "'0001-02-03'::date": date(1, 2, 3),
    "'14:05'::time": time(14, 5),
    "'14:05+02'::timetz": "14:05:00+02:00",
    "'-1 day 2 hours'::interval": timedelta(hours=-22),
    f"'{UUID}'::uuid": UUID,
    "ARRAY['a,b', NULL, 'é']": '["a,b", null, "é"]',
    """'{"k": [1, 2.5]}'::jsonb""": '{"k": [1, 2.5]}',
    """'{"k": "red"}'::jsonb -> 'k'""": "red",
    f"'{2**70}'::jsonb": str(2**70),
    "'\\x00ff'::bytea": "\\x00ff",
    "'10.0.0.1'::inet": "10.0.0.1",
    "'007'": "007",
    "''": "",
    "NULL::int": None,
}


def test_types_survive_however_the_server_prints_them(postgres):
    name = postgres.url.rpartition("/")[2]
    for setting in ("DateStyle = German", "IntervalStyle = iso_8601", "extra_float_digits = 0", "TimeZone = Japan"):
        postgres.execute(f"ALTER DATABASE {name} SET {setting}")
    columns = ", ".join(f"CASE WHEN n = 2 THEN {sql} END AS c{at}" for at, sql in enumerate(VALUES))
    empty, filled = export(postgres, f"SELECT {columns} FROM generate_series(1, 2) n")[0].to_pylist()
    assert set(empty.values()) == {None}
    assert [(type(each), each) for each in filled.values()] == [(type(each), each) for each in VALUES.values()]


LAST = datetime.max.replace(tzinfo=UTC)
INSTANTS = {
    "9999-12-31 23:59:59 America/New_York": LAST,
    "9999-12-31 23:59:59Z": LAST.replace(microsecond=0),
    "9999-12-31 12:00:00.5+05:30": datetime(9999, 12, 31, 6, 30, 0, 500_000, UTC),
    "0001-01-01 00:00:00+09": datetime.min.replace(tzinfo=UTC),
    "0001-01-01 00:00:01Z": datetime(1, 1, 1, 0, 0, 1, tzinfo=UTC),
    "1000-01-01 00:00:00Z": datetime(1000, 1, 1, tzinfo=UTC),
}


@pytest.mark.parametrize("zone", ["America/New_York", "UTC", "Japan"])
def test_the_ends_of_the_calendar_are_read_in_any_zone(postgres, tmp_path, zone):
    postgres.execute(f"ALTER DATABASE {postgres.url.rpartition('/')[2]} SET TimeZone = '{zone}'")
    values = f"unnest(ARRAY{list(INSTANTS)}::timestamptz[]) until"
    assert export(postgres, f"SELECT * FROM {values}")[0]["until"].to_pylist() == list(INSTANTS.values())
    query = postgres.query(f"SELECT until, n % 2 AS label FROM {values}, generate_series(1, 20) n")
    assert [each.name for each in prepared_from(tmp_path, query).index().task.features.readings.dates] == ["until"]


def test_a_time_with_a_zone_is_known_as_postgresql_writes_it(postgres, tmp_path):
    values = "unnest('{14:05+00, 09:00:00.5-03, 10:00+05:30}'::timetz[]) opens"
    query = postgres.query(f"SELECT opens, n % 2 AS label FROM {values}, generate_series(1, 30) n")
    model = untrained(prepared_from(tmp_path, query))
    rows = postgres.execute(f"SELECT opens::text, opens FROM {values}")
    assert rows[0][0] == "14:05:00+00"
    from_texts = model.predict([{"opens": text} for text, _ in rows])
    assert from_texts == model.predict([{"opens": value} for _, value in rows])
    assert len(set(map(str, from_texts))) == 3


def test_a_column_takes_its_type_from_all_of_its_rows(database):
    counting = "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 100002)"
    table, _ = export(database, f"{counting} SELECT CASE WHEN n > 100000 THEN 9007199254740993 END AS late FROM s")
    assert table["late"].null_count == 100_000 and table["late"][-1].as_py() == 2**53 + 1


def test_sqlites_mixed_types_lose_nothing(sqlite):
    rows = "(1, 1, 9007199254740993, 1.234), (2.5, 'n/a', 0.5, '2,5'), (NULL, x'00', NULL, NULL)"
    table, _ = export(sqlite, f"VALUES {rows}")
    assert table.column(0).to_pylist() == [1, 2.5, None] and table.column(1).to_pylist() == ["1", "n/a", "\\x00"]
    assert [each["text"] for each in table.column(2).to_pylist()] == ["9007199254740993", "0.5", None]


def test_a_query_is_prepared_as_the_same_rows_in_a_file_are(postgres, tmp_path):
    postgres.append("t", (frame := shapes(200)).assign(id=range(200)))
    columns = """id, id, width::numeric(9, 3), round(mass::numeric, 20) * (width > 0)::int AS mass,
        colour = 'red' AS red, label,
        timestamptz '2024-01-01 00:00Z' + id * interval '7 hours' AS at, id * interval '1 minute' AS took"""
    ids = pd.Series(range(200))
    same = frame.assign(id=ids, mass=frame.mass * (frame.width > 0), red=frame.colour == "red")
    same = same.assign(at=pd.Timestamp("2024-01-01", tz="UTC") + ids * pd.Timedelta(hours=7))
    same = same.assign(took=ids * pd.Timedelta(minutes=1)).drop(columns=["colour", "price"])
    ours = prepared_from(tmp_path, postgres.query(f"SELECT {columns} FROM t ORDER BY random()"))
    assert chunk_hashes(ours) == chunk_hashes(prepared(settings_for(str(write(same, tmp_path / "same.csv")))))


def test_a_stored_number_beside_texts_has_no_notation(sqlite, tmp_path):
    sqlite.execute("CREATE TABLE t (id, x, label)")
    sqlite.execute("INSERT INTO t VALUES " + ", ".join(f"({n}, {n}.125, {n % 2})" for n in range(100)))
    plain = prepared_from(tmp_path, sqlite.query("SELECT * FROM t"))
    sqlite.execute("UPDATE t SET x = replace(x, '.', ',') || '0' WHERE id % 3")
    assert chunk_hashes(prepared_from(tmp_path, sqlite.query("SELECT * FROM t"))) == chunk_hashes(plain)


def test_an_array_is_a_list_of_labels(postgres, tmp_path):
    sql = "SELECT n AS x, (ARRAY['a,b', 'c', 'd'])[1:n % 4] AS label FROM generate_series(1, 99) n"
    labels = prepared_from(tmp_path, postgres.query(sql), type="multilabel").index().task.target.labels
    assert set(labels) == {"a,b", "c", "d"}


def test_columns_of_one_name_that_differ_and_no_rows_are_refused(database, tmp_path):
    database.append("t", shapes(50))
    with pytest.raises(InputError, match="the columns named 'width' hold different values"):
        prepared_from(tmp_path, database.query("SELECT width, mass AS width, label FROM t"))
    with pytest.raises(InputError, match=r"tasks\.main\.train: the query returns no rows"):
        prepared_from(tmp_path, database.query("SELECT * FROM t WHERE mass < 0"))
    assert not list(tmp_path.rglob("pins/*"))


def test_the_same_rows_in_any_order_give_the_same_file(database):
    frame = shapes(300)
    database.append("t", pd.concat([frame, frame[:50], frame[:5]]).assign(mass=lambda f: f.mass.where(f.width > -1)))
    table, sha256 = export(database, "SELECT * FROM t", is_sorted=True)
    assert len(table) == 355 and len(table.to_pandas().drop_duplicates()) == 300
    for order in ("random()", "label, mass DESC"):
        assert export(database, f"SELECT * FROM t ORDER BY {order}", is_sorted=True)[1] == sha256
    # Only the numbers of copies differ.
    database.append("u", pd.concat([frame, frame[:50], frame[5:10]]).assign(mass=lambda f: f.mass.where(f.width > -1)))
    assert export(database, "SELECT * FROM u", is_sorted=True)[1] != sha256


@pytest.mark.parametrize(("column", "time"), [("id", None), ("sold", None), ("month", None), ("tick", "Tick")])
def test_rows_are_sorted_by_when_they_came_and_by_nothing_else(sqlite, column, time):
    values = pd.date_range("2024-01-01", periods=200).astype(str) if column == "sold" else range(200)
    days = pd.date_range("1980-01-01", periods=200).astype(str).to_numpy()[::-1]
    misleading = {"shop_id": np.arange(200) % 7, "birth_date": days, "left_on": np.where(days < "1980-03", days, None)}
    sqlite.append("t", pd.DataFrame(misleading | dict(shapes(200)) | {column: values}).sample(frac=1, random_state=0))
    table, _ = export(sqlite, "SELECT * FROM t ORDER BY width", is_sorted=True, time=time)
    assert table[column].to_pylist() == list(values)
    assert abs(np.corrcoef(table["width"], range(200))[0, 1]) < 0.3


def test_percent_signs_and_colons_stay_text(database):
    sql = "SELECT '100%' AS a, ':name %s %(x)s %% ? $1 {}' AS \"b%\", 7 % 4 AS c WHERE 'ab' LIKE 'a%'; -- done"
    assert export(database, sql)[0].to_pylist() == [{"a": "100%", "b%": ":name %s %(x)s %% ? $1 {}", "c": 3}]


WRITES = [
    "DELETE FROM t",
    "DELETE FROM t RETURNING *",
    "DROP TABLE t",
    "WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone",
    "WITH one AS (SELECT 1) DELETE FROM t RETURNING *",
    "SELECT 1; DELETE FROM t",
    "SELECT 1; COMMIT; DELETE FROM t; COMMIT; SELECT 1",
    "COMMIT; DELETE FROM t",
    "COMMIT",
    "SET TRANSACTION READ WRITE; DELETE FROM t RETURNING *",
    "SELECT * INTO made FROM t",
    "CREATE TEMP TABLE made AS SELECT 1",
]


def test_postgresql_is_only_read(postgres):
    postgres.append("t", shapes(5))
    postgres.execute("CREATE SEQUENCE counter")
    postgres.execute("CREATE FUNCTION wipe() RETURNS int AS 'DELETE FROM t RETURNING 1' LANGUAGE sql")
    own = [
        "SELECT wipe()",
        "SELECT nextval('counter')",
        "SELECT set_config('transaction_read_only', 'off', true), wipe()",
    ]
    for sql in (*WRITES, *own):
        with pytest.raises(InputError, match="the connection only reads"):
            export(postgres, sql)
    assert postgres.execute("SELECT count(*), nextval('counter'), to_regclass('made') FROM t") == [(5, 1, None)]


def test_sqlite_is_only_read(sqlite, tmp_path):
    sqlite.append("t", shapes(5))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    own = [f"ATTACH '{tmp_path}/new.db' AS new", f"VACUUM INTO '{tmp_path}/new.db'", "PRAGMA user_version = 3"]
    for sql in (*WRITES, *own, "PRAGMA query_only = OFF"):
        with pytest.raises(InputError, match="the connection only reads"):
            export(sqlite, sql)
    with pytest.raises(InputError, match=r"missing\.db does not exist"):
        export(sqlite_at(tmp_path / "missing.db"), "SELECT 1")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_all_splits_see_the_database_at_one_moment(postgres, monkeypatch):
    postgres.append("t", shapes(5))
    start = fetching._start
    monkeypatch.setattr(fetching, "_start", lambda *given: (start(*given), postgres.append("t", shapes(5)))[0])
    queries = {key: Query(**postgres.query(f"SELECT {key} FROM t")) for key in ("width", "mass")}
    with exported(queries, {}) as exports:
        assert [each.rows for each in exports.values()] == [5, 5]
    assert postgres.execute("SELECT count(*) FROM t") == [(15,)]


def test_a_cut_connection_gives_all_rows_or_one_error(postgres, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(fetching, "FIRST_PAUSE_SECONDS", 0)
    postgres.execute("CREATE TABLE t AS SELECT n AS id, n % 2 AS label FROM generate_series(1, 5000) n")
    with CuttingProxy(postgres, 50_000, 2, lambda: postgres.execute("UPDATE t SET id = id + 1")) as proxy:
        table, _ = export(proxy.database, "SELECT * FROM t", is_sorted=True)
    assert proxy.cuts == 2 and table["id"].to_pylist() == list(range(3, 5003)) and "is tried again" in caplog.text
    with CuttingProxy(postgres, 50_000, 99) as proxy, pytest.raises(ShardfitError, match="lost in mid-query") as caught:
        prepared_from(tmp_path, proxy.database.query("SELECT * FROM t"))
    assert proxy.cuts == fetching.TRIES and not isinstance(caught.value, InputError)
    assert not list(tmp_path.rglob("*.*"))


def test_a_query_that_fails_late_leaves_nothing(postgres, tmp_path):
    for value, message in {"1 / (n - 4000)": "division by zero", "'infinity'::date": "cast the values"}.items():
        with pytest.raises(InputError, match=message):
            prepared_from(tmp_path, postgres.query(f"SELECT {value} AS label FROM generate_series(1, 5000) n"))
    assert not list(tmp_path.rglob("*.*"))


def test_a_relative_sqlite_path_starts_at_the_config(tmp_path):
    config = load_config(write_config(job(tmp_path, {"sql": "SELECT 1", "url": "sqlite:///a.db"}), tmp_path / "c.yaml"))
    assert config.tasks["main"].train.file == tmp_path / "a.db" and load_config(config) == config


SECRET_URL = "postgresql://me:hunter2@127.0.0.1/db"


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (
            {"train": {"query": "SELECT 1", "url": SECRET_URL}},
            "train: a query has the keys sql and url, but this has 'q",
        ),
        ({"dev": {"sql": "SELECT 1"}}, "dev: a query has the keys sql and url"),
        ({"train": {"sql": " ", "url": SECRET_URL}}, "sql is ' '. Give the text of one SELECT"),
        ({"train": {"sql": "SELECT 1", "url": "password=hunter2"}}, "url names no database"),
        ({"train": ["a.csv", {"sql": "SELECT 1", "url": SECRET_URL}]}, "A query cannot be in a list"),
        ({"train": SECRET_URL}, "That is a database"),
        ({"train": []}, r"tasks.main.train is \[\]. Value should have at least 1 item"),
        ({"type": "tagging", "train": {"sql": "SELECT 1", "url": SECRET_URL}}, "type tagging reads files"),
        ({"dev": {"sql": "SELECT 1", "url": SECRET_URL}, "dev_fraction": 0.2}, "does nothing while dev is"),
    ],
)
def test_a_wrong_query_gets_one_error_without_its_password(task, message):
    settings = settings_for("a.csv")
    settings["tasks"]["main"] |= task
    with pytest.raises(InputError, match=message) as caught:
        load_config(settings)
    assert "hunter2" not in str(caught.value)


def test_a_missing_driver_names_the_extra(postgres, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(InputError, match="with its sql extra"):
        export(postgres, "SELECT 1")
