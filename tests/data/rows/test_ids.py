"""An id stays out of the inputs, and its values out of the store."""

import re

import pandas as pd
import pytest
from row_nights import RowNights, customers
from samples import chunk_hashes, prepared, write

from shardfit.data.rows.spill import unpack_table
from shardfit.kinds.builtin.typed_rows import TypedRows

IDS = {"customer_id": "C-{:05}", "email": "zq{}@example.org", "name": "Person Zq{}", "phone": "0171555{:04}"}


def with_column(name, form, count=300):
    return customers(count).assign(**{name: [form.format(each) for each in range(count)]})


def inputs(nights):
    columns = TypedRows.of(nights.rows).parsed.columns
    return {*columns.numbers, *columns.categories, *columns.texts}


def stored_text(folder):
    return " ".join(str(unpack_table(path.read_bytes()).to_pydict()) for path in folder.glob("store/*/rows/blocks/*"))


@pytest.mark.parametrize("task", [{}, {"time": "tenure"}], ids=str)
@pytest.mark.parametrize(("column", "form"), [("customer_id", "C-{:05}"), ("userId", "77{}"), ("email", "zq{}@x.org")])
def test_peoples_ids_are_not_stored_if_they_repeat_from_the_first_night(tmp_path, column, form, task):
    nights = RowNights(tmp_path, **task)
    rows = customers(600).assign(**{column: [form.format(1000 + each % 150) for each in range(600)]})
    assert nights.read(rows).group == (None if task else column)
    assert column not in inputs(nights) and column not in prepared(nights.settings).index().task.features.names
    stored = stored_text(tmp_path) + " ".join(path.read_text() for path in tmp_path.glob("store/**/*.json"))
    # A summary keeps the lowest and the highest number.
    assert not [value for value in rows[column][1:149] if re.search(rf"(?<![\w.]){value}\b", stored)]


def test_amounts_and_a_few_customers_are_inputs_and_more_customers_change_no_row(tmp_path):
    nights = RowNights(tmp_path)
    rows = customers(300).assign(account=range(0, 900, 3), customer=[f"c{each // 7}" for each in range(300)])
    nights.read(rows[:140])
    assert {"account", "customer"} <= inputs(nights)
    changes = nights.read(rows).changes
    assert "customer" not in inputs(nights) and (changes.unchanged, changes.new) == (140, 160)


@pytest.mark.parametrize(("column", "form"), [("name", "Person Zq{}"), ("token", "zq{}"), ("id", "{}")])
def test_the_champions_id_is_no_input_when_it_repeats(tmp_path, column, form):
    nights = RowNights(tmp_path)
    rows = with_column(column, form)
    nights.read(rows)
    for months in (2, 3):
        index = nights.read(pd.concat(rows.assign(tenure=rows.tenure + month) for month in range(months)))
        assert column not in inputs(nights) and index.group == column and index.past != index.split
    nights.read(None, f"tasks.main.categorical={column}")
    assert column in inputs(nights)


def test_a_column_that_turns_out_to_hold_amounts_is_an_input(tmp_path):
    nights = RowNights(tmp_path)
    nights.read(with_column("mass", "x{}"))
    nights.read(with_column("mass", "{}.5"))
    assert "mass" in inputs(nights)


def test_no_ignored_id_is_stored_in_clear(tmp_path):
    nights = RowNights(tmp_path)
    rows = pd.concat([customers(300), *(with_column(*each)[[each[0]]] for each in IDS.items())], axis=1)
    write(rows[:150], nights.data / "0.csv")
    nights.read(rows[150:], name="1.csv")
    nights.read(rows, name="2.csv")
    stored = stored_text(tmp_path)
    assert "basic" in stored and not [value for name in IDS for value in rows[name] if value in stored]


@pytest.mark.parametrize("form", ["{:05}", "zq{}"])
def test_a_column_that_was_masked_is_read_as_in_an_empty_store(tmp_path, form):
    nights = RowNights(tmp_path)
    rows = with_column("zip", form)
    write(rows, nights.data / "0.csv")
    assert "zip" not in prepared(nights.settings).index().task.features.names
    write(pd.concat([rows, rows]).assign(tenure=1), nights.data / "1.csv")
    remembered = prepared(nights.settings)
    assert "zip" in remembered.index().task.features.names
    fresh = prepared(nights.settings, f"store={tmp_path / 'empty'}")
    assert (chunk_hashes(remembered), remembered.notices) == (chunk_hashes(fresh), fresh.notices)
