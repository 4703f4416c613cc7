"""A version predicts tomorrow what it predicted today, and new words, ids, labels and scaling stop no night."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from endpoints import ask, endpoint
from own_modules import job_for

import shardfit
from shardfit.flows.retraining.stops import BrokenDataError
from shardfit.flows.runtime.progress import listening

pytestmark = pytest.mark.usefixtures("prefect_url", "tried_in_this_process")

HEAD = """
import os, pathlib, numpy as np, pandas as pd, torch
from torch import nn
HERE = pathlib.Path(__file__).parent
def read(files): return pd.concat(map(pd.read_csv, files))
def everything(): return read(sorted(HERE.glob("data/*.csv")))
class Base(nn.Module):
    def __init__(self, words, labels):
        super().__init__()
        self.words, self.labels, self.table = words, labels, nn.Embedding(len(words), len(labels))
        nn.init.zeros_(self.table.weight)
    def number(self, word): return self.words.index(word)
    def item(self, row):
        return self.number(row["word"]), list(self.labels).index(row.get("label", "a")), self.scaled(row.get("n", 0))
    def scaled(self, n): return n
    def dataset(self, files, train): return [self.item(row) for row in read(files).to_dict("records")]
    def step(self, b): return {"loss": nn.functional.cross_entropy(self.table(b[0]), b[1], reduction="none")}
    def predict(self, b): return {"label": [str(self.labels[each]) for each in self.table(b[0]).argmax(1)]}
class Net(Base):
"""
PREPARED = """
    @staticmethod
    def prepare(files, previous):
        rows, known = read(files), previous or {"words": [], "labels": []}
        words = known["words"] + sorted(set(rows.word) - set(known["words"]))
        labels = np.array([*known["labels"], *sorted(set(rows.label) - set(known["labels"]))])
        return {"words": words, "labels": labels, "mean": rows.n.mean()}
    def __init__(self, prepared):
        super().__init__(prepared["words"], prepared["labels"])
        self.register_buffer("mean", torch.tensor(float(prepared["mean"])))
    def scaled(self, n): return n - float(self.mean)
"""
# Its loss grows with the number of labels, and it leaves out those that it does not know.
SMOOTHED = """
    def item(self, row): return super().item(row) if row["word"] in self.words else (0, -100, 0.0)
    def step(self, b):
        loss = nn.functional.cross_entropy(self.table(b[0]), b[1], label_smoothing=0.2)
        return {"loss": loss, "count": (b[1] >= 0).sum()}
"""
# Its loss is 0 for a label that it does not know.
IGNORING = """
    def item(self, row): return super().item(row) if row["word"] in self.words else (0, -100, 0.0)
    def step(self, b):
        return {"loss": nn.functional.cross_entropy(self.table(b[0]), b[1], label_smoothing=0.2, reduction="none")}
"""
READ_IN_INIT = """
    def __init__(self):
        super().__init__(sorted(set(everything().word)), np.unique(everything().label))
        self.headers = {"Authorization": os.environ["HUB_TOKEN"]}
"""
READ_AT_IMPORT = """
    def __init__(self): super().__init__([None] * 9, ["a", "b", "c"])
    def number(self, word): return WORDS.index(word)
WORDS = sorted(set(everything().word))
"""
FITTED_ON_FIRST_USE = """
    def __init__(self): super().__init__([*"mno"], [*"abc"])
    def scaled(self, n): return n - FITTED["mean"]
    def dataset(self, files, train):
        FITTED.setdefault("mean", read(files).n.mean())
        return super().dataset(files, train)
FITTED = {}
"""
MONDAY = {"m": "b", "n": "c", "o": "a"}
TUESDAY = MONDAY | {"d": "a", "e": "aa"}


def write_day(folder, name, meanings, rows=300):
    draws = np.random.default_rng(list(name.encode()))
    frame = pd.DataFrame({"word": draws.choice(list(meanings), rows), "n": draws.random(rows)})
    (folder / "data").mkdir(exist_ok=True)
    frame.assign(label=frame.word.map(meanings)).to_csv(folder / "data" / f"{name}.csv", index=False)


def shuffle_labels(file):
    frame = pd.read_csv(file)
    frame.assign(label=np.random.default_rng(0).permutation(frame.label)).to_csv(file, index=False)


def project(folder, source, **task):
    (folder / "worded.py").write_text(HEAD + source)
    write_day(folder, "monday", MONDAY)
    job = job_for(folder, "worded:Net", folder / "data/*.csv", dev_fraction=0.2, **task)
    job["training"] = {"max_epochs": 1, "batch_size": 16, "optimizer": {"lr": 0.3}}
    job["parallel"] = {"replicas": 1}
    assert shardfit.retrain(job).decision == "promoted"
    return job


def meanings_by(model, words):
    return {word: model.predict({"word": word})["label"] for word in words}


@pytest.mark.usefixtures("tried_in_a_fresh_process")
def test_what_was_prepared_grows_and_each_version_keeps_its_own(tmp_path):
    job = project(tmp_path, PREPARED)
    first = shardfit.retrain(job)
    write_day(tmp_path, "tuesday", TUESDAY)
    night = shardfit.retrain(job)
    changes = night.row_changes["main"]
    assert (night.version, changes.unchanged, changes.new, changes.vanished) == (2, 300, 300, 0), night.reason
    assert "the champion counts as untrained" in night.reason
    model = shardfit.load(job)
    assert model.module.words == [*"mnode"] and meanings_by(model, TUESDAY) == TUESDAY
    folder = shutil.copytree(first.model, tmp_path / "copy")
    for name in ("data", "store"):
        shutil.rmtree(tmp_path / name)
    assert meanings_by(shardfit.load(folder, module=type(model.module)), MONDAY) == MONDAY


@pytest.mark.parametrize("loss", [SMOOTHED, IGNORING], ids=["mean", "per item"])
def test_a_new_label_costs_the_old_ones_something_and_stops_no_night(tmp_path, loss):
    job = project(tmp_path, PREPARED + loss)
    old_rows = 300 - shardfit.retrain(job).rows["main"]
    write_day(tmp_path, "tuesday", {"e": "aa"}, 100)
    write_day(tmp_path, "wednesday", MONDAY, 30)
    expected = shardfit.load(job).evaluate(tmp_path / "data/wednesday.csv")
    night = shardfit.retrain(job)
    assert night.decision == "promoted"
    assert re.search(rf"its error is \+.* on {old_rows} old rows", night.reason)
    assert night.champion_on_new_rows["main"] == pytest.approx({"rows": 30, **expected})


def test_a_loss_that_growth_excused_stops_a_later_night(tmp_path):
    job = project(tmp_path, PREPARED + SMOOTHED)
    write_day(tmp_path, "tuesday", {"e": "aa"}, 1)
    assert shardfit.retrain(job).decision == "rejected"
    write_day(tmp_path, "wednesday", MONDAY, 30)
    assert shardfit.retrain(job).decision == "rejected"
    write_day(tmp_path, "thursday", MONDAY, 30)
    with pytest.raises(BrokenDataError, match=r"data/tuesday\.csv"):
        shardfit.retrain(job)


@pytest.mark.parametrize("meanings", [TUESDAY, {"d": "x", "e": "y", "f": "z"}], ids=["one is new", "all are new"])
def test_shuffled_labels_stop_the_night_and_are_left_out_though_some_are_new(tmp_path, meanings):
    job = project(tmp_path, PREPARED)
    write_day(tmp_path, "tuesday", meanings)
    shuffle_labels(tmp_path / "data/tuesday.csv")
    with pytest.raises(BrokenDataError, match=r"no longer follow their inputs.*\n.*data/tuesday\.csv"):
        shardfit.retrain(job)
    write_day(tmp_path, "wednesday", MONDAY)
    night = shardfit.retrain(job)
    assert night.version == 2 and "Left out, after stopping an earlier night: data/tuesday.csv" in night.reason


def test_new_labels_that_are_only_hard_stop_no_night(tmp_path):
    job = project(tmp_path, PREPARED)
    write_day(tmp_path, "tuesday", {"d": "w", "e": "x"}, 150)
    write_day(tmp_path, "wednesday", {"d": "y", "e": "z"}, 150)
    assert shardfit.retrain(job).decision == "promoted"


def test_a_warm_start_keeps_the_old_rows_and_takes_tonights_scaling(train, tmp_path):
    job = project(tmp_path, PREPARED)
    old = shardfit.load(job).module
    write_day(tmp_path, "tuesday", TUESDAY)
    result = train(job, f"model.init_from={newest_version(tmp_path)}", "training.optimizer.lr=1.0e-9")
    new = shardfit.load(result.model, module=type(old)).module
    torch.testing.assert_close(new.table.weight, torch.nn.functional.pad(old.table.weight, (0, 1, 0, 2)))
    assert float(new.mean) == pytest.approx(pd.concat(map(pd.read_csv, tmp_path.glob("data/*"))).n.mean())


SORTED = PREPARED.replace("previous or ", "")
# Its items are words, which only the step looks up.
LOOKING_UP = """
    def number(self, word): return word
    def step(self, b): return super().step([torch.tensor([self.words.index(each) for each in b[0]]), b[1]])
    predict = None
"""
# Its loss depends on tonight's scaling.
SCALING = """
    def step(self, b): return {"loss": super().step(b)["loss"] + b[2].float() ** 2}
"""


@pytest.mark.parametrize(
    ("source", "setting", "is_warm"),
    [
        (SORTED, "incremental", False),
        pytest.param(SORTED + LOOKING_UP, "warm_start", False, marks=pytest.mark.thorough),
        (PREPARED + SMOOTHED, "warm_start", True),
        pytest.param(PREPARED + SCALING, "warm_start", True, marks=pytest.mark.thorough),
    ],
    ids=["renumbered", "renumbered in the step", "a new label", "new scaling"],
)
def test_a_night_starts_from_the_champion_only_if_its_rows_keep_their_meaning(tmp_path, source, setting, is_warm):
    job = project(tmp_path, source)
    write_day(tmp_path, "tuesday", TUESDAY)
    frame = pd.read_csv(tmp_path / "data/tuesday.csv")
    frame.assign(n=frame.n + 0.5).to_csv(tmp_path / "data/tuesday.csv", index=False)
    events = []
    with listening(events.append):
        shardfit.retrain(job, [f"retrain.{setting}=true"])
    said = "\n".join(map(str, events))
    assert ("1 of the module's 2 tensors, of which 1 grew" in said) is is_warm
    assert ("from scratch: the champion's weights do not fit" in said) is not is_warm
    assert "init_from" not in said


@pytest.mark.thorough
@pytest.mark.parametrize(("source", "is_warm"), [(SORTED, False), (PREPARED, True)], ids=["renumbered", "kept"])
def test_its_reference_items_check_a_champion_whose_files_are_gone(tmp_path, source, is_warm):
    job = project(tmp_path, source)
    (tmp_path / "data/monday.csv").unlink()
    write_day(tmp_path, "tuesday", TUESDAY)
    events = []
    with listening(events.append):
        shardfit.retrain(job, ["retrain.warm_start=true"])
    expected = "starts from the champion's weights" if is_warm else "the champion's weights do not fit"
    assert expected in "\n".join(map(str, events))


def test_a_frame_is_scored_if_its_items_have_labels_and_an_unknown_label_is_named(tmp_path):
    model = shardfit.load(project(tmp_path, PREPARED))
    frame = pd.read_csv(tmp_path / "data/monday.csv")
    assert model.evaluate(frame) == pytest.approx(model.evaluate(tmp_path / "data/monday.csv"))
    assert model.evaluate(frame[frame.label == "a"])["loss"] > 0
    with pytest.raises(shardfit.InputError, match="looks for 'label', which the frame lacks"):
        model.evaluate(frame.drop(columns="label"))
    write_day(tmp_path, "tuesday", {"m": "new"})
    for data in (tmp_path / "data/tuesday.csv", frame.assign(label="new")):
        with pytest.raises(shardfit.InputError, match=r"'new'.*a label or an id that this version does not know"):
            model.evaluate(data)
    for item in (lambda self, row: (self.number(row["word"]), 0, row["n"]), lambda self, row: (0,)):
        type(model.module).item = item
        with pytest.raises(shardfit.InputError, match="item gives no label"):
            model.evaluate(frame)


@pytest.mark.thorough
def test_a_log_whose_pairs_repeat_is_promoted_and_then_updated(tmp_path):
    for suffix in ("py", "yaml"):
        shutil.copy(Path(__file__).parents[3] / f"configs/examples/towers.{suffix}", tmp_path)
    job = job_for(tmp_path, "towers:TwoTowers", tmp_path / "day-*.csv")
    job["training"] = {"max_epochs": 2, "batch_size": 64, "monitor": "recall@5"}
    job |= {"parallel": {"replicas": 1}, "retrain": {"incremental": True}}
    draws = np.random.default_rng(0)
    favourites = draws.integers(0, 40, (50, 3))
    events = []
    for day, views in enumerate((1500, 400)):
        viewers = draws.integers(0, 50, views)
        frame = pd.DataFrame({"viewer": viewers, "film": favourites[viewers, draws.integers(0, 3, views)]})
        frame.to_csv(tmp_path / f"day-{day}.csv", index=False)
        with listening(events.append):
            night = shardfit.retrain(job)
        assert night.decision == "promoted", night.reason
    assert "an incremental update of version 1" in night.reason
    assert any(re.match(r"epoch 1/2 .* dev recall@5 ", str(each)) for each in events)


def newest_version(folder):
    return max(folder.glob("store/own/registry/versions/*"))


@pytest.mark.usefixtures("tried_in_a_fresh_process")
def test_what_init_has_read_comes_back_but_no_credential_is_stored(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HUB_TOKEN", "hunter2-hunter2")
    job = project(tmp_path, READ_IN_INIT, depends=str(tmp_path / "data/*.csv"))
    write_day(tmp_path, "tuesday", TUESDAY)
    assert meanings_by(shardfit.load(job), MONDAY) == MONDAY and "may be wrong" not in caplog.text
    assert not any(b"hunter2" in each.read_bytes() for each in (tmp_path / "store").rglob("*") if each.is_file())
    assert shardfit.retrain(job).row_changes["main"].unchanged == 300
    assert meanings_by(shardfit.load(job), TUESDAY) == TUESDAY


def test_what_cannot_be_stored_is_refused_with_the_cause(tmp_path):
    job = project(tmp_path, READ_AT_IMPORT, depends=str(tmp_path / "data/*.csv"))
    write_day(tmp_path, "tuesday", MONDAY | {"d": "a"})
    # As in a new process.
    del sys.modules["worded"]
    with pytest.raises(shardfit.InputError, match=r"no longer predicts the 'label'.*'data/tuesday\.csv' changed"):
        shardfit.load(job)
    Path(tmp_path, "data/monday.csv").unlink()
    assert "data/tuesday.csv" in shardfit.load(job).faults[0]


@pytest.mark.usefixtures("tried_in_a_fresh_process")
def test_scaling_that_a_global_learns_on_first_use_is_refused(tmp_path):
    with pytest.raises(shardfit.InputError, match="does not repeat in another process"):
        project(tmp_path, FITTED_ON_FIRST_USE)


def test_the_newest_files_judge_each_night_and_are_trained_on_later(tmp_path):
    write_day(tmp_path, "monday-1", MONDAY)
    job = project(tmp_path, PREPARED, holdout="newest")
    rows = []
    for day in (2, 3):
        write_day(tmp_path, f"monday-{day}", MONDAY)
        rows.append(shardfit.retrain(job).rows["main"])
    assert rows == [300, 600]


def test_rows_are_served_and_a_bad_one_is_named(tmp_path):
    job = project(tmp_path, PREPARED)
    frame = shardfit.load(job).predict(pd.DataFrame({"word": ["o", "m"], "label": "c"}, index=[7, 3]))
    assert frame.to_dict("index")[3] == {"word": "m", "input_label": "c", "label": "b"}
    with pytest.raises(shardfit.InputError, match="Use predict_files"):
        shardfit.load(job).tag_files(tmp_path / "data/monday.csv")
    with endpoint(job) as client:
        assert ask(client, [{"word": "n"}]).json() == {"version": 1, "predictions": [{"label": "c"}]}
        refusal = ask(client, [{"word": "n"}, {"word": "unheard of"}])
        assert (refusal.status_code, refusal.json()["row"]) == (422, 1)
        assert client.get("/openapi.json").status_code == client.get("/metrics").status_code == 200


TAGGER = """
    def dataset(self, files, train):
        rows = read(files)
        words = [self.words.index(each) if each in self.words else 0 for each in rows.word]
        tags = [list(self.labels).index(each) if each in self.labels else -100 for each in rows.label]
        return list(zip(*(torch.tensor(each).view(-1, 3) for each in (words, tags, rows.n.tolist()))))
    def predict(self, b): return {"tags": self.table(b[0]).argmax(2)}
    def step(self, b):
        logits, tags = self.table(b[0]).flatten(0, 1), b[1].flatten()
        return """
TOKEN_LOSSES = {
    "mean": "nn.functional.cross_entropy(logits, tags)",
    "picked": "nn.functional.cross_entropy(logits[tags >= 0], tags[tags >= 0], reduction='none')",
}


@pytest.mark.parametrize("loss", TOKEN_LOSSES)
def test_a_champion_gets_no_score_on_a_sentence_with_a_tag_that_it_leaves_out(tmp_path, loss):
    job = project(tmp_path, PREPARED + TAGGER + TOKEN_LOSSES[loss])
    write_day(tmp_path, "tuesday", MONDAY | {"e": "aa"})
    tags = pd.read_csv(tmp_path / "data/tuesday.csv").label.to_numpy().reshape(-1, 3)
    known = int((tags != "aa").all(axis=1).sum())
    night = shardfit.retrain(job)
    assert night.decision == "promoted" and "the champion counts as untrained" in night.reason
    assert 0 < known == night.champion_on_new_rows["main"]["rows"] < len(tags)
