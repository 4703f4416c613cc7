"""Configs as people type them."""

import json

import pytest
from samples import prepared, shapes, write

from shardfit import InputError, load_config

SETTINGS = {
    "name": "sample",
    "tasks": {"main": {"type": "classification", "train": "a.csv", "target": "no", "read": {"missing": ["null"]}}},
    "training": {"optimizer": {"lr": 0.001}},
}
YAML = """name: sample
tasks:
  main:
    type: classification
    train: a.csv
    target: no
    read: {missing: [null]}
training:
  optimizer:
    lr: 1e-3
"""
TOML = """name = "sample"
training.optimizer.lr = 1e-3

[tasks.main]
type = "classification"
train = "a.csv"
target = "no"
read.missing = ["null"]
"""
TYPED = {
    "plain.yaml": YAML,
    "upper.YML": YAML,
    "windows.yaml": "\ufeff" + YAML.replace("\n", "\r\n"),
    "indented with tabs.yaml": YAML.replace("  ", "\t"),
    "tabs round values.yaml": YAML.replace(": ", ":\t").replace("sample\n", "sample\t# ours\n").replace("3\n", "3\t\n"),
    "plain.json": json.dumps(SETTINGS),
    "tabs.json": "\ufeff" + json.dumps(SETTINGS, indent="\t").replace("0.001", "1e-3"),
    "plain.toml": TOML,
    "windows.TOML": "\ufeff" + TOML.replace("\n", "\r\n"),
}


@pytest.mark.parametrize("name", TYPED)
def test_each_gives_the_same_config(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(TYPED[name].encode())
    assert load_config(name) == load_config(SETTINGS)


@pytest.mark.parametrize("written", ['"\t"', "'\t'", '"\\t"', "\\t", "tab"])
def test_a_tab_as_the_delimiter(tmp_path, written):
    (tmp_path / "a.yaml").write_text(YAML.replace("missing: [null]", f"delimiter: {written}"))
    assert load_config(tmp_path / "a.yaml").tasks["main"].read.delimiter == "\t"


def test_labels_that_look_like_other_things_stay_text(tmp_path):
    (tmp_path / "a.yaml").write_text(YAML.replace("missing: [null]", "labels: {no: off, true: 1, 2024-01-31: y}"))
    assert load_config(tmp_path / "a.yaml").tasks["main"].read.labels == {"no": "off", "true": "1", "2024-01-31": "y"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", YAML + "name: other\n", 'a.yaml, line 11 .*duplicate key "name"'),
        ("a.json", '{"name": "a", "name": "b"}', "a.json has the duplicate key 'name'"),
        ("a.toml", 'name = "a"\n' + TOML, r"a.toml is not valid TOML: .*line 2.* each key once"),
        ("a.yaml", YAML.replace("    train", "\ttrain"), "a.yaml, line 5 .*Indent with spaces"),
        ("a.json", '{\n"name": "a",\n}', r"a.json, line \d is not valid JSON"),
        ("a.yaml", "name: 2024-13-45", "a.yaml has a value that is not what it looks like"),
    ],
)
def test_a_slip_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / name)


def test_paths_with_a_tilde_spaces_and_brackets(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "My data [2024] (new)"
    folder.mkdir()
    for name in ("part 1.csv", "part 2.csv", "dev [a].csv"):
        write(shapes(50).rename(columns={"label": "no"}), folder / name)
    text = YAML.replace("a.csv", f"part *.csv\n    dev: ~/{folder.name}/dev [a].csv")
    (folder / "job.yaml").write_text(text)
    data = prepared(f"~/{folder.name}/job.yaml")
    assert (data.rows("train"), data.rows("dev")) == (100, 50)
