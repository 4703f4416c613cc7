"""Files as users save them give the same prepared data as clean ones, or a message that names the cause."""

import gzip
import re

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import chunk_hashes, from_text, prepared, settings_for, shapes, stacked, write

from shardfit import InputError

TABLE = shapes(120).drop(columns="price").assign(mass=lambda frame: frame.mass.mask(frame.index % 9 == 0))
CLEAN = TABLE.to_csv(index=False)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return chunk_hashes(from_text(tmp_path_factory.mktemp("clean"), CLEAN))


@pytest.mark.parametrize("name", ["a.tsv", "a.jsonl", "a.parquet", "a.csv.gz", "a.tsv.gz", "a.jsonl.gz"])
def test_the_format_leaves_no_trace(tmp_path, clean, name):
    assert chunk_hashes(prepared(settings_for(str(write(TABLE, tmp_path / name))))) == clean


def test_gzipped_parquet(tmp_path, clean):
    assert chunk_hashes(from_text(tmp_path, gzip.compress(TABLE.to_parquet()), "a.parquet.gz")) == clean


def test_a_format_that_the_extension_does_not_name(tmp_path, clean):
    assert chunk_hashes(from_text(tmp_path, TABLE.to_parquet(), "part-0", read={"format": "parquet"})) == clean


def test_a_glob_and_a_list_read_as_one_file(tmp_path, clean):
    parts = [write(TABLE[:7], tmp_path / "part-0.csv"), write(TABLE[7:], tmp_path / "part-1.parquet")]
    assert chunk_hashes(prepared(settings_for(str(tmp_path / "part-*")))) == clean
    assert chunk_hashes(prepared(settings_for(list(map(str, parts))))) == clean


def test_a_name_that_looks_like_a_glob(tmp_path, clean):
    assert chunk_hashes(from_text(tmp_path, CLEAN, "sales [2024].CSV")) == clean


def test_words_for_missing_survive_in_text_and_labels(tmp_path):
    words = ["null", "NA", "None", "nan", "007", "two\nlines"]
    frame = pd.DataFrame({"word": words * 3, "code": ["007", "7", "12"] * 6, "label": words * 3})
    frame["size"] = ["1", "NA", "3", "null", "None", "nan"] * 3
    schema = from_text(tmp_path, "\ufeff" + frame.to_csv(index=False), dev_fraction=0).index().task
    levels = {column.name: set(column.levels) for column in schema.features.categories}
    assert levels == {"word": set(words), "code": {"007", "7", "12"}}
    assert set(schema.target.labels) == set(words)
    assert [(column.name, column.mean) for column in schema.features.numbers] == [("size", 2)]


def test_read_missing_applies_to_categories(tmp_path):
    data = from_text(tmp_path, "job,label\n?,a\ncook,b\n,a\n", dev_fraction=0, read={"missing": "?"})
    assert data.index().task.features.categories[0].levels == ("", "cook")


def test_a_label_is_one_class_whatever_its_type(tmp_path):
    frame = pd.DataFrame({"x": [1, 2], "label": [0, 1]})
    write(frame, tmp_path / "a.csv")
    write(frame, tmp_path / "b.parquet")
    write(frame.astype(float), tmp_path / "c.parquet")
    write(frame.astype(float), tmp_path / "d.csv")
    data = prepared(settings_for(str(tmp_path / "?.*"), dev_fraction=0))
    assert data.index().task.target.labels == ("0", "1")
    assert stacked(data, "train", "target").bincount().tolist() == [4, 4]


def test_a_blank_label_is_refused_or_dropped_and_counted(tmp_path):
    content = "x,label\n1,a\n2,\n3,b\n"
    with pytest.raises(InputError, match=r"train\.csv, line 3: the target 'label' has no value"):
        from_text(tmp_path, content)
    data = from_text(tmp_path, content, drop_unlabelled=True, dev_fraction=0)
    assert (data.rows("train"), data.index().notices) == (2, ("In train, 1 row had no target, and got dropped.",))


def test_among_numbered_labels_na_is_a_gap(tmp_path):
    data = from_text(tmp_path, "x,label\n1,0\n2,NA\n3,1\n", drop_unlabelled=True, dev_fraction=0)
    assert (data.index().task.target.labels, data.rows("train")) == (("0", "1"), 2)


def test_a_long_value(tmp_path, clean):
    content = TABLE.assign(essay=["word " * 50_000] + [""] * 119).to_csv(index=False)
    assert chunk_hashes(from_text(tmp_path, content, ignore="essay")) == clean


def test_types_may_drift_between_files_but_columns_may_not(tmp_path):
    pq.write_table(pa.table({"x": pa.nulls(2), "y": [1, 2], "label": ["a", "b"]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"label": ["a", "b"], "x": [1, 2], "y": [3, 4]}), tmp_path / "2.parquet")
    pq.write_table(pa.table({"y": [5, 6], "label": ["a", "b"], "x": [2.5, 4.5]}), tmp_path / "3.parquet")
    settings = settings_for(str(tmp_path / "*.parquet"), dev_fraction=0)
    numbers = prepared(settings).index().task.features.numbers
    assert [(column.name, column.mean) for column in numbers] == [("x", 2.5), ("y", 3.5)]
    pq.write_table(pa.table({"y": [7], "label": ["a"]}), tmp_path / "4.parquet")
    with pytest.raises(InputError, match=r"4\.parquet lacks the column 'x'"):
        prepared(settings)


def with_line(number, text):
    lines = CLEAN.splitlines()
    return "\n".join([*lines[: number - 1], text, *lines[number:]])


REFUSED = {
    "empty": ("a.csv", "", {}, "a.csv is empty"),
    "header only": ("a.csv", "x,label\n", {}, "a.csv has no rows of data"),
    "wrong target": ("a.csv", CLEAN, {"target": "Labl"}, "tasks.main.target is 'Labl'.* Did you mean 'label'"),
    "wrong ignore": ("a.csv", CLEAN, {"ignore": ["color"]}, "ignore lists 'color'.* Did you mean 'colour'"),
    "only a target": ("a.csv", "label\na\nb\n", {}, "no column to learn from"),
    "one class": ("a.csv", "x,label\n1,a\n2,a\n3,a\n", {}, "the one class 'a'"),
    "one value": ("a.csv", "x,label\n1,5\n2,5\n3,5\n", {"type": "regression"}, "the one value 5"),
    "text target": ("a.csv", CLEAN, {"type": "regression"}, "line 2: the column 'label' needs numbers"),
    "amounts as classes": ("a.csv", shapes().to_csv(), {"target": "price"}, "type to regression"),
    "short row": ("a.csv", with_line(50, "1,2,red"), {}, "a.csv, line 50: the target 'label' has no value"),
    "long row": ("a.csv", with_line(9, "1,2,red,big,5"), {}, "line 9 has 5 fields"),
    "open quote": ("a.csv", with_line(30, '1,2,red,"big'), {}, "line 30: cannot split the row"),
    "stray word": ("a.csv", with_line(70, "wide,2,red,big"), {}, "line 70: the column 'width' .* 'wide'"),
    "too few names": ("a.csv", "1,2,a\n", {"read": {"columns": ["x", "label"]}}, "read.columns names 2"),
    "other encoding": ("a.csv", "x,label\n1,café\n".encode("cp1252"), {}, "Set read.encoding"),
    "cut gzip": ("a.csv.gz", gzip.compress(CLEAN.encode())[:-40], {}, "Cannot read .*a.csv.gz"),
    "not xz": ("a.csv.xz", CLEAN, {}, "Cannot read .*a.csv.xz"),
    "an archive": ("a.zip", CLEAN, {}, "a.zip is an archive"),
    "not Parquet": ("a.parquet", CLEAN, {}, "Cannot read .*a.parquet as parquet"),
    "nested Parquet": ("a.parquet", TABLE.assign(v=[[1]] * 120).to_parquet(), {}, "column 'v' holds list"),
    "broken JSON": ("a.jsonl", '{"x": 1, "label": "a"}\n{"x": \n', {}, "line 2 is not valid JSON"),
    "broken JSON array": ("a.json", '[\n{"x": 1, "label": "a"},\n{"x": }]', {}, "line 3 is not valid JSON"),
    "JSON array of lists": ("a.json", '[{"x": 1, "label": "a"}, [2, "b"]]', {}, "row 2 is not an object"),
    "JSON by columns": ("a.json", '{"x": {"0": 1}, "label": {"0": "a"}}', {}, "holds whole columns"),
    "late JSON key": ("a.jsonl", '{"x": 1, "label": "a"}\n' * 10_000 + '{"z": 1}', {}, "line 10001 has the key 'z'"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_bad_input_is_named(tmp_path, fault):
    name, content, task, message = REFUSED[fault]
    with pytest.raises(InputError, match=message):
        from_text(tmp_path, content, name, **task)
    assert list(tmp_path.glob("store/*/prepared/*/index.json")) == []


@pytest.mark.parametrize(
    ("name", "message"), [("a.csv", "does not exist"), ("*.csv", "matches no file"), ("", "is a folder")]
)
def test_a_location_without_files(tmp_path, name, message):
    with pytest.raises(InputError, match=re.escape(f"tasks.main.train: {tmp_path / name} {message}")):
        prepared(settings_for(str(tmp_path / name)))


def test_test_labels_that_match_no_training_label(tmp_path):
    test = write(TABLE.assign(label=TABLE.label + "."), tmp_path / "test.csv")
    with pytest.raises(InputError, match=r"tasks\.main\.test: .*'big\.'.* match no training label"):
        from_text(tmp_path, CLEAN, test=str(test))
