"""A file is parsed once, and what the store remembers changes no result."""

import shutil

import pytest
from row_nights import RowNights, customers
from samples import chunk_hashes, prepared, write

from shardfit.data.tables.table_file import TableFile
from shardfit.kinds.builtin import parsed_files


@pytest.fixture
def parsed(monkeypatch):
    """The names of the files whose rows were read."""
    names = []
    blocks = TableFile.blocks

    def noting(file):
        names.append(file.source.path.rpartition("/")[2])
        return blocks(file)

    monkeypatch.setattr(TableFile, "blocks", noting)
    monkeypatch.setattr(parsed_files, "_SEGMENT_BYTES", 4_000)
    return names


def day(number):
    return customers(25, number).assign(zip=[f"{number * 7 + each % 3:05}" for each in range(25)])


def test_a_sliding_window_parses_only_its_new_file(tmp_path, parsed):
    nights = RowNights(tmp_path)
    for number in range(20):
        write(day(number), nights.data / f"{number:02}.csv")
    nights.read()
    assert len(parsed) == 20 and 1 < len(nights.rows.index().source.segments) < 20
    for number in range(20, 24):
        parsed.clear()
        (nights.data / f"{number - 20:02}.csv").unlink()
        index = nights.read(day(number), name=f"{number}.csv")
        assert parsed == [f"{number}.csv"] and (index.changes.new, index.changes.vanished) == (25, 25)
    remembered = chunk_hashes(prepared(nights.settings))
    assert parsed == ["23.csv"]
    assert remembered == chunk_hashes(prepared(nights.settings, f"store={tmp_path / 'empty'}"))


def test_old_files_are_read_again_when_a_new_one_changes_what_a_column_is(tmp_path, parsed):
    nights = RowNights(tmp_path)
    nights.read(day(0), name="0.csv")
    nights.read(day(1).assign(visits=list("abcde") * 5), name="1.csv")
    data = prepared(nights.settings)
    assert sorted(parsed) == ["0.csv", "0.csv", "1.csv"]
    assert "visits" in [each.name for each in data.index().task.features.categories]


@pytest.mark.parametrize("label", ["rows", "columns", "keys", "marks"])
def test_a_damaged_copy_is_made_again(tmp_path, label):
    nights = RowNights(tmp_path)
    write(customers(200), nights.data / "all.csv")
    expected = chunk_hashes(prepared(nights.settings))
    home = tmp_path / "store" / "sample"
    shutil.rmtree(home / "prepared")
    (block,) = home.glob(f"rows/blocks/{label}-*")
    block.write_bytes(b"damaged")
    if label == "columns":
        next(home.glob("rows/*.json")).unlink()
    assert chunk_hashes(prepared(nights.settings)) == expected
    assert label == "keys" or block.read_bytes() != b"damaged"
