"""Queries that meet another session's work, on a real PostgreSQL."""

import sqlite3
from contextlib import closing

import pytest
from databases import Database, running_postgres, sqlite_at
from servers import eventually, in_background

from shardfit import InputError, ShardfitError
from shardfit.configs.sql.query import Query
from shardfit.data.sql import connections, fetching

TABLES = """
CREATE SCHEMA live;
CREATE SCHEMA staging;
CREATE TABLE live.t AS SELECT n FROM generate_series(1, 10) n;
CREATE TABLE staging.t (n int);
CREATE TABLE live.spare (n int);
CREATE VIEW v AS SELECT * FROM live.t;
CREATE TABLE parted (n int) PARTITION BY RANGE (n);
CREATE TABLE low PARTITION OF parted FOR VALUES FROM (1) TO (6);
CREATE TABLE high PARTITION OF parted FOR VALUES FROM (6) TO (11);
INSERT INTO parted SELECT * FROM live.t;
"""
NEW = "SELECT n FROM generate_series(1, 10) n"
FILL_HIGH = "INSERT INTO parted SELECT generate_series(6, 10)"
RELOADS = {
    "truncate": ("live.t", f"TRUNCATE live.t; INSERT INTO live.t {NEW}"),
    "rewrite": ("live.t", "ALTER TABLE live.t ADD noise float DEFAULT random()"),
    "make anew": ("live.t", f"DROP TABLE live.t CASCADE; CREATE TABLE live.t AS {NEW}"),
    "rename": (
        "live.t",
        f"INSERT INTO live.spare {NEW}; ALTER TABLE live.t RENAME TO old; ALTER TABLE live.spare RENAME TO t",
    ),
    "swap schemas": (
        "live.t",
        f"INSERT INTO staging.t {NEW}; ALTER SCHEMA live RENAME TO old; ALTER SCHEMA staging RENAME TO live",
    ),
    "under a view": ("v", f"TRUNCATE live.t; INSERT INTO live.t {NEW}"),
    "repoint a view": ("v", f"INSERT INTO staging.t {NEW}; CREATE OR REPLACE VIEW v AS SELECT * FROM staging.t"),
    "truncate a partition": ("parted", f"TRUNCATE high; {FILL_HIGH}"),
    "make a partition anew": (
        "parted",
        f"DROP TABLE high; CREATE TABLE high PARTITION OF parted FOR VALUES FROM (6) TO (11); {FILL_HIGH}",
    ),
    "exchange a partition": (
        "parted",
        "ALTER TABLE parted DETACH PARTITION high; "
        f"ALTER TABLE parted ATTACH PARTITION live.spare FOR VALUES FROM (6) TO (11); {FILL_HIGH}",
    ),
}


@pytest.fixture(autouse=True)
def _without_pauses(monkeypatch):
    monkeypatch.setattr(fetching, "FIRST_PAUSE_SECONDS", 0)


@pytest.fixture
def shop(postgres):
    postgres.execute(TABLES)
    return postgres


def rows_of(database, *statements):
    """Count the rows of the last one."""
    queries = {sql: Query(**database.query(sql)) for sql in statements}
    with fetching.fetched(queries) as results:
        return results[statements[-1]].rows


def before_query(monkeypatch, sql, action, times=1):
    """Act just before this query starts, the first few times. The list that it returns has an entry for each start."""
    starts = []
    start = fetching._start

    def disturbed(connection, key, query):
        if query.sql == sql:
            starts.append(key)
            if len(starts) <= times:
                action()
        return start(connection, key, query)

    monkeypatch.setattr(fetching, "_start", disturbed)
    return starts


def someone_waits(database, event):
    return eventually(lambda: database.execute(f"SELECT 1 FROM pg_stat_activity WHERE wait_event = '{event}'"))


@pytest.mark.parametrize("reload", RELOADS)
def test_a_query_that_waits_for_a_reload_gets_all_rows(shop, reload, caplog):
    table, statements = RELOADS[reload]
    # The function takes the snapshot, and then waits until the reload is committed.
    shop.execute(
        "CREATE FUNCTION late() RETURNS TABLE (n bigint) STABLE LANGUAGE plpgsql AS "
        f"'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN QUERY SELECT x.n::bigint FROM {table} x; END'"
    )
    with shop.session() as execute:
        execute(f"BEGIN; SELECT pg_advisory_xact_lock(1); {statements}")
        rows = in_background(rows_of, shop, "SELECT * FROM late()")
        assert someone_waits(shop, "advisory")
        execute("COMMIT")
    assert rows.result() == 10
    assert "met a reload" in caplog.text


def test_work_that_changes_no_result_costs_no_second_try(shop, monkeypatch):
    def maintain():
        shop.execute("CREATE INDEX ON live.t (n); ANALYZE; GRANT SELECT ON v, live.t TO PUBLIC")
        shop.execute("TRUNCATE high, live.spare; UPDATE live.t SET n = 0")
        shop.execute("BEGIN; DROP VIEW v; DROP TABLE low; ROLLBACK")

    sql = "SELECT * FROM v JOIN parted USING (n) WHERE parted.n < 6"
    starts = before_query(monkeypatch, sql, maintain)
    assert rows_of(shop, "SELECT 1", sql) == 5
    assert len(starts) == 1


def test_endless_reloads_get_one_error_that_names_the_table(shop, monkeypatch):
    sql = "SELECT * FROM v"
    starts = before_query(monkeypatch, sql, lambda: shop.execute("TRUNCATE live.t"), times=99)
    with pytest.raises(ShardfitError, match=r"met a reload of 'live\.t'") as caught:
        rows_of(shop, "SELECT 1", sql)
    assert len(starts) == fetching.TRIES
    assert not isinstance(caught.value, InputError)


def test_a_deadlock_is_tried_again(shop, monkeypatch, caplog):
    def load():
        with shop.session() as execute:
            execute("SET deadlock_timeout = '1h'; BEGIN; LOCK live.t; LOCK parted; COMMIT")

    def block():
        in_background(load)
        assert someone_waits(shop, "relation")

    sql = "SELECT * FROM live.t"
    before_query(monkeypatch, sql, block)
    assert rows_of(Database(f"{shop.url}?options=-cdeadlock_timeout%3D10"), "SELECT * FROM parted", sql) == 10
    assert "deadlock detected" in caplog.text


def test_a_conflict_with_a_standbys_recovery_is_tried_again(shop, postgres_server, caplog):
    with running_postgres(primary=postgres_server) as server:
        standby = Database(shop.url.replace(f":{postgres_server.port}/", f":{server.port}/"), shop.password)
        sql = "SELECT n FROM live.t, pg_sleep((SELECT 60 * count(*) FROM live.t WHERE n = 10))"
        rows = in_background(rows_of, standby, sql)
        assert someone_waits(standby, "PgSleep")
        shop.execute("DELETE FROM live.t WHERE n = 10")
        shop.execute("BEGIN; LOCK live.t; COMMIT")
        assert rows.result() == 9
    assert "canceling statement due to conflict with recovery" in caplog.text


def test_a_locked_sqlite_file_is_tried_again(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(connections, "_LOCK_SECONDS", 0)
    with closing(sqlite3.connect(tmp_path / "a.db", isolation_level=None)) as writer:
        writer.executescript("CREATE TABLE t (n); BEGIN EXCLUSIVE; INSERT INTO t VALUES (1)")
        warn = fetching._warn_of_retry
        monkeypatch.setattr(fetching, "_warn_of_retry", lambda state: (warn(state), writer.commit()))
        assert rows_of(sqlite_at(tmp_path / "a.db"), "SELECT * FROM t") == 1
    assert "database is locked" in caplog.text
