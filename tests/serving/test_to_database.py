import pandas as pd
import pytest
import sqlalchemy as sa
from databases import sqlite_at
from samples import shapes, shapes_job, write

import shardfit
from shardfit.data.sql.connections import database_at

ODD = 'a"b`; DROP TABLE kept; --%s :x'


@pytest.fixture(scope="module")
def config(prefect_url, tmp_path_factory):
    job = shapes_job(tmp_path_factory.mktemp("to-sql")) | {"training": {"max_epochs": 3, "optimizer": {"lr": 0.02}}}
    shardfit.retrain(job)
    path = tmp_path_factory.mktemp("config") / "job.json"
    pd.Series(job).to_json(path)
    return path


def read(database, name):
    with database.connected() as connection:
        found = connection.execute(sa.select(sa.text("*")).select_from(sa.table(sa.quoted_name(name, True))))
        return pd.DataFrame(found.all(), columns=list(found.keys()))


def test_a_rerun_replaces_only_its_own_rows(config, any_database, cli, tmp_path):
    rows = shapes(30).assign(**{ODD: "x'); -- 大", "model_version": "mine"})
    rows = rows.assign(seen=pd.Timestamp("2024-03-01 12:30"), note=None, tags=[["a", "b"]] * 30)
    first = write(rows, tmp_path / "a.parquet")
    second = write(rows[:7], tmp_path / "b.parquet")
    target = ("--to-sql", any_database.url, "--table", ODD)
    for inputs in ([first], [second], [first, first]):
        status, _, message = cli("predict", config, *inputs, *target)
        assert status == 0, message
    write(rows[:5], second)
    assert cli("predict", config, second, *target, "--reasons", 1)[0] == 0

    found = read(any_database, ODD)
    assert found.shardfit_input.value_counts().to_dict() == {str(first): 30, str(second): 5}
    assert set(found.model_version) == {1} and set(found[ODD]) == {"x'); -- 大"} and found.reason_1.count() == 5
    assert set(pd.to_datetime(found.seen)) == {rows.seen[0]} and set(found.tags) == {'["a", "b"]'}
    assert found.note.isna().all()
    own = found[found.shardfit_input == str(first)].sort_values("width")
    expected = shardfit.load(config).predict(rows).sort_values("width")
    assert list(map(float, own.probability_big)) == pytest.approx(list(expected.probability_big), abs=1e-9)


def test_a_failure_leaves_the_earlier_rows_and_a_table_of_the_users_is_left_alone(
    config, any_database, cli, tmp_path, monkeypatch
):
    rows = write(shapes(30), tmp_path / "a.csv")
    any_database.execute("CREATE TABLE kept AS SELECT 1 AS n")
    status, _, message = cli("predict", config, rows, "--to-sql", any_database.url, "--table", "kept")
    assert status == 2 and "was not made by shardfit" in message
    assert any_database.execute("SELECT * FROM kept") == [(1,)]

    command = ("predict", config, rows, "--to-sql", any_database.url, "--table", "scored")
    cli(*command)
    kind = type(database_at(any_database.url, "--to-sql"))
    insert = kind.insert

    def insert_and_fail(database, connection, *arguments):
        insert(database, connection, *arguments)
        connection.exec_driver_sql("SELECT no_such_column")

    monkeypatch.setattr(kind, "insert", insert_and_fail)
    write(shapes(9), rows)
    status, _, message = cli(*command)
    assert status == 2 and "no_such_column" in message
    assert any_database.execute("SELECT count(*) FROM scored") == [(30,)]


def test_the_flow_scores_a_query_into_its_own_database(config, tmp_path):
    database = sqlite_at(tmp_path / "shop.db")
    database.append("customers", shapes(20))
    for _ in range(2):
        result = shardfit.predict(
            config, database.query("SELECT * FROM customers"), to_sql=database.url, table="scored"
        )
    assert result.version == 1 and database.execute("SELECT count(*) FROM scored") == [(20,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--table", "t"], "Give both"),
        (["--to-sql", "shop.db", "--table", "t"], "--to-sql names no database"),
        (["--to-sql", "sqlite:///no/such.db", "--table", "t"], "cannot connect"),
        (["--to-sql", "sqlite:///a.db", "--table", "t", "-o", "a.csv"], "Give one kind"),
    ],
)
def test_a_slip_gets_one_error(config, cli, tmp_path, options, message):
    status, _, said = cli("predict", config, write(shapes(5), tmp_path / "b.csv"), *options)
    assert status == 2 and message in said


def test_names_that_differ_only_by_case_get_columns_of_their_own(config, any_database, cli, tmp_path):
    rows = shapes(5).assign(Prediction="mine", Probability_big="too", MODEL_VERSION="x", Note="a", note="b")
    target = ("--to-sql", any_database.url, "--table", "scored")
    status, _, message = cli("predict", config, write(rows, tmp_path / "a.parquet"), *target)
    assert status == 0, message
    found = read(any_database, "scored")
    assert set(found.input_Prediction) == {"mine"} and set(found.prediction) <= {"big", "small"}
    kept = ["input_Probability_big", "input_MODEL_VERSION", "input_Note", "note"]
    assert list(found.loc[0, kept]) == ["too", "x", "a", "b"]

    status, _, message = cli("predict", config, write(shapes(5).assign(NOTE="c"), tmp_path / "b.parquet"), *target)
    assert status == 0, message
    assert (read(any_database, "scored") == "c").sum().sum() == 5


def test_two_inputs_that_spell_a_column_differently_are_told_so(config, cli, tmp_path):
    files = [write(shapes(5).assign(**{name: "a"}), tmp_path / f"{at}.csv") for at, name in enumerate(["Note", "note"])]
    status, _, message = cli("predict", config, *files, "--to-sql", sqlite_at(tmp_path / "a.db").url, "--table", "t")
    assert status == 2 and "'Note' and 'note' differ only by case" in message


@pytest.mark.parametrize("rows", [shapes(5), shapes(5).to_dict("records"), shapes(5).to_numpy()])
def test_rows_in_memory_are_sent_to_the_models_own_predict(config, tmp_path, rows):
    with pytest.raises(shardfit.InputError, match=r"shardfit\.load\(model\)\.predict"):
        shardfit.predict(config, rows, to_sql=sqlite_at(tmp_path / "a.db").url, table="scored")
