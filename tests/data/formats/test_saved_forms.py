"""Each way of saving a table gives the model, the predictions, the scores and the config that the clean file gives."""

import json

import pandas as pd
import pyarrow as pa
import pytest
from samples import REAL_DATA, chunk_hashes, from_text, needs_real_data, prepared, settings_for
from saved_forms import CLEAN, FORMS, NAMES, TABLE, saved

import shardfit
from shardfit import InputError
from shardfit.cli.init import write_starter


@pytest.fixture(scope="module")
def clean(tmp_path_factory, train):
    """The clean file's path, prepared data and model."""
    folder = tmp_path_factory.mktemp("clean")
    data = from_text(folder, CLEAN)
    return folder / "train.csv", data, shardfit.load(train(settings_for(str(folder / "train.csv"))).model)


def predictions(model, path, read=()):
    return pa.concat_tables(model.predict_files(path, read=read)).select(["prediction", "probability_yes"])


@pytest.mark.parametrize("form", FORMS)
def test_a_form_leaves_no_trace(tmp_path, clean, form):
    (clean_path, clean_data, model), (name, content, read) = clean, FORMS[form]
    data, path = from_text(tmp_path, content, name, read=read), tmp_path / name
    assert chunk_hashes(data) == chunk_hashes(clean_data)
    assert data.index().task.target == clean_data.index().task.target
    flags = [f"{key}={json.dumps(value) if isinstance(value, list | dict) else value}" for key, value in read.items()]
    assert predictions(model, path, flags) == predictions(model, clean_path)
    assert model.evaluate(path, read=flags) == model.evaluate(clean_path)
    starter = write_starter(str(path), "label", tmp_path / "new.yaml", flags)
    assert starter.refusal is None
    assert (
        shardfit.load_config(starter.path).tasks["label"]
        == shardfit.load_config(settings_for(str(path), read=read)).tasks["main"]
    )


def test_the_same_prepared_data_trains_to_the_same_weights(tmp_path, clean, train):
    (tmp_path / "a.csv").write_text(FORMS["a padded title"][1])
    assert shardfit.load(train(settings_for(str(tmp_path / "a.csv"))).model).weights_sha256 == clean[2].weights_sha256


def test_at_prediction_columns_may_differ_in_order_and_case_and_keep_their_names(tmp_path, clean):
    path, _, model = clean
    frame = TABLE[NAMES[::-1]].rename(columns=str.upper).assign(extra=1, other=2).rename(columns={"other": "extra"})
    (tmp_path / "a.csv").write_text(saved(frame))
    assert predictions(model, tmp_path / "a.csv") == predictions(model, path)
    assert next(model.predict_files(tmp_path / "a.csv")).column_names[:8] == [*frame.columns[:7], "extra.1"]
    assert model.predict(frame).probability_yes.tolist() == predictions(model, path)["probability_yes"].to_pylist()
    assert model.evaluate(frame) == model.evaluate(tmp_path / "a.csv") == model.evaluate(path)


def test_training_files_may_differ_in_the_case_of_their_names(tmp_path, clean):
    (tmp_path / "1.csv").write_text(saved(TABLE[:70]))
    (tmp_path / "2.csv").write_text(saved(TABLE[70:].rename(columns=str.title), sep=";", decimal=","))
    assert chunk_hashes(prepared(settings_for(str(tmp_path / "?.csv")))) == chunk_hashes(clean[1])


@pytest.mark.parametrize("names", [{name: name.upper() for name in NAMES}, {"width": "Width"}])
def test_the_case_of_the_header_changes_neither_the_dev_rows_nor_the_weights(tmp_path, clean, train, names):
    (tmp_path / "a.csv").write_text(saved(TABLE.rename(columns=names)))
    assert train(settings_for(str(tmp_path / "a.csv"))).weights_sha256 == clean[2].weights_sha256


@pytest.mark.parametrize("slip", ["KEPT", "kept.", "\N{FULLWIDTH LATIN SMALL LETTER K}ept"])
def test_a_mistyped_label_gets_a_note_whose_fix_works(tmp_path, slip):
    right = saved(TABLE.assign(label=TABLE.label.map({"yes": "kept", "no": "kept+"})))
    typed = right.replace(",kept\n", f",{slip}\n", 5)
    (note,) = from_text(tmp_path, typed, "typed.csv").index().notices
    fix = json.loads(note.partition("as in ")[2].rstrip("."))
    assert fix == {slip: "kept"}
    fixed = from_text(tmp_path, typed, "typed.csv", read={"labels": fix})
    assert (chunk_hashes(fixed), fixed.index().notices) == (chunk_hashes(from_text(tmp_path, right)), ())


def test_two_spellings_of_a_name_are_not_chosen_between(clean):
    with pytest.raises(InputError, match="lacks the column 'width'"):
        clean[2].predict(TABLE.rename(columns={"width": "Width"}).assign(WIDTH=0))


def test_true_and_false_score_against_yes_and_no(clean):
    assert clean[2].evaluate(TABLE.assign(label=TABLE.label == "yes")) == clean[2].evaluate(clean[0])


def test_infinite_values_are_counted(tmp_path, clean, caplog):
    notice = "18 rows had an infinite value of 'price'. It is read as missing."
    assert from_text(tmp_path, saved(na_rep="Infinity")).index().notices == (f"In train, {notice}",)
    predictions(clean[2], tmp_path / "train.csv")
    assert notice in caplog.text


ADULT = "age workclass fnlwgt education education-num marital-status occupation relationship race sex".split()  # noqa: SIM905
ADULT += ["capital-gain", "capital-loss", "hours-per-week", "native-country", "income"]


@needs_real_data
def test_adult_needs_only_read_settings(tmp_path):
    files = {"train": str(REAL_DATA / "adult/adult.data"), "test": str(REAL_DATA / "adult/adult.test")}
    settings = settings_for(target="income", dev_fraction=0, read={"columns": ADULT}, **files) | {"store": tmp_path}
    with pytest.raises(InputError, match="match no training label") as refusal:
        prepared(settings)
    offered = str(refusal.value).partition("as in ")[2].rstrip(".")
    assert json.loads(offered) == {"<=50K.": "<=50K", ">50K.": ">50K"}
    data = prepared(settings, f"tasks.main.read.labels={offered}")
    assert (data.rows("train"), data.rows("test")) == (32_561, 16_281)


@needs_real_data
@pytest.mark.parametrize(
    ("name", "target", "separator"),
    [
        ("penguins/penguins-raw.csv", "Species", ","),
        ("wine_quality/winequality-red.csv", "quality", ";"),
        ("wine_quality/winequality-white.csv", "quality", ";"),
    ],
)
def test_public_files_need_no_settings(tmp_path, name, target, separator):
    data = prepared(settings_for(str(REAL_DATA / name), target, dev_fraction=0) | {"store": tmp_path})
    frame, features = pd.read_csv(REAL_DATA / name, sep=separator), data.index().task.features
    means = {column.name: column.mean for column in features.numbers}
    expected = frame.drop(columns=target).select_dtypes("number").mean().to_dict()
    assert data.rows("train") == len(frame)
    assert {name: means[name] for name in expected} == pytest.approx(expected)
    assert [column.name for column in features.readings.dates] == (["Date Egg"] if "Date Egg" in frame else [])
