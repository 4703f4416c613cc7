"""`init` writes a config that trains, or says why its file does not."""

import os
import sys

import numpy as np
import pytest
from samples import shapes, write

import shardfit
from shardfit.cli import main

TABLE = shapes(200)
LATE = TABLE.index >= 198


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    """Runs the command on a table, and returns its exit status and all that it said."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    # The faults then lie beyond the first block.
    monkeypatch.setattr("shardfit.data.values.rows._MOST_ROWS_PER_BLOCK", 100)

    def run(table, target, name="a.csv"):
        write(table, tmp_path / name)
        monkeypatch.setattr(sys, "argv", ["shardfit", "init", name, "--target", target])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, "".join(capsys.readouterr())

    return run


def with_late(column, value):
    return TABLE.assign(**{column: TABLE[column].astype(object).mask(LATE, value)})


NEEDS = {
    "blank labels": (with_late("label", None), "label", "a.csv", "drop_unlabelled: true", 198),
    "NA as a target": (with_late("price", "NA"), "price", "a.csv", "drop_unlabelled: true", 198),
    "a dash as a target": (with_late("price", "-"), "price", "a.csv", "read.missing: ['-']", 198),
    "a word among numbers": (with_late("mass", "tbd"), "label", "a.csv", "read.missing: [tbd]", 200),
    "lists": (TABLE.assign(tags=[[1, 2]] * 200), "label", "a.parquet", "ignore: [tags]", 200),
    "a unit in the target": (TABLE.assign(price=TABLE.price.map("{} kg".format)), "price", "a.csv", "regression", 200),
    "durations": (TABLE.assign(price=[f"1 h {at} s" for at in range(200)]), "price", "a.csv", "regression", 200),
}


@pytest.mark.parametrize("case", NEEDS)
def test_it_writes_the_keys_that_a_file_needs(init, tmp_path, case):
    table, target, name, key, rows = NEEDS[case]
    status, said = init(table, target, name)
    assert status == 0 and key in said and "Train it with" in said
    assert {path.name for path in tmp_path.iterdir()} == {name, "a.yaml"}
    (task,) = shardfit.TaskManager("a.yaml").tasks
    assert sum(task.rows.values()) == rows


FAULTS = {
    "dates in doubt": (TABLE.assign(day=np.resize(["01/02/2024", "03/04/2024"], 200)), "Set read.dates"),
    "a slip in a number": (with_late("mass", "1..5"), "line 200: the column 'mass' needs numbers"),
    "one class": (TABLE.assign(label="big"), "the one class 'big'"),
    "a class as a marker": (with_late("mass", "big"), "line 200: the column 'mass' needs numbers"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_it_says_what_only_the_user_can_settle(init, case):
    table, fault = FAULTS[case]
    status, said = init(table, "label")
    assert status == 2 and fault in said
    assert "Wrote a.yaml, but it does not train yet" in said and "Train it with" not in said
