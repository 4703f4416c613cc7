"""Every form of a module's data gives the same rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardfit import FeedForward, InputError
from shardfit.data.datasets.arrays import Arrays

INPUTS, LABELS = np.arange(10_000).reshape(5000, 2) / 4, np.arange(5000) % 3
FRAME = pd.DataFrame({"b": INPUTS[:, 0], "label": LABELS, "a": INPUTS[:, 1]})
DATASET = TensorDataset(torch.tensor(INPUTS), torch.tensor(LABELS))


def saved(folder):
    np.save(folder / "x.npy", INPUTS)
    np.save(folder / "y.npy", LABELS)
    np.savez(folder / "both.npz", y=LABELS, x=INPUTS)
    FRAME[:99].to_csv(folder / "part-1.csv", index=False, sep=";")
    FRAME[99:][["label", "a", "b"]].to_parquet(folder / "part-2.parquet")
    return folder


FORMS = {
    "arrays": lambda folder: (INPUTS, LABELS),
    "a pair": lambda folder: ((INPUTS.tolist(), LABELS.tolist()),),
    "tensors": lambda folder: (torch.tensor(INPUTS, requires_grad=True), torch.tensor(LABELS)),
    "a frame and a name": lambda folder: (FRAME, "label"),
    "a frame and a series": lambda folder: (FRAME[["b", "a"]], FRAME.label),
    "a nameless frame": lambda folder: (pd.DataFrame(INPUTS), LABELS),
    "a dataset": lambda folder: (DATASET,),
    "a list of pairs": lambda folder: (list(zip(INPUTS, LABELS, strict=True)),),
    "npy": lambda folder: (saved(folder) / "x.npy", str(folder / "y.npy")),
    "npz": lambda folder: (f"file://{saved(folder)}/both.npz", "y"),
    "tables": lambda folder: (f"{saved(folder)}/part-*", "label"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form, tmp_path):
    blocks = list(Arrays("data", *FORMS[form](tmp_path)).examples())
    assert torch.cat([each["inputs"] for each in blocks]).tolist() == INPUTS.tolist()
    assert torch.cat([each["target"] for each in blocks]).tolist() == LABELS.tolist()


def test_rows_in_several_files_of_a_remote_store_are_mixed_and_none_is_lost(prefect_url, tmp_path, monkeypatch):
    class Counting(nn.Linear):
        seen = ()

        def forward(self, rows):
            self.seen = [*self.seen, *rows[:, 0].tolist() * self.training]
            return super().forward(rows)

    monkeypatch.setattr("shardfit.data.datasets.arrays._MOST_BLOCK_ROWS", 50)
    monkeypatch.setattr("shardfit.data.datasets.array_data.FILE_BYTES", 1)
    job = FeedForward.builder(Counting(2, 3)).set_train_data(INPUTS[:200], LABELS[:200]).set_num_epoch(1)
    job.set_workers("inline").set_context(["cpu"]).set_batch_size(40).set_config({"compute.cache_dir": str(tmp_path)})
    model, local = job.set_store(f"memory://{tmp_path.name}").build(), job.set_store(tmp_path / "a [b]").build()
    assert len(list(tmp_path.glob("files/trees/**/train-*"))) == 4
    assert sorted(model.module.seen) == INPUTS[:200, 0].tolist() and 35 < np.mean(model.module.seen[:40]) < 65
    assert local.result.weights_sha256 == model.result.weights_sha256


@pytest.mark.parametrize("ids", [pd.DataFrame({"a": [7], "b": [2]}), np.array([[7, 2]], np.uint16)])
def test_integers_stay_integers(ids):
    (block,) = Arrays("data", ids).inputs()
    assert (block.dtype, block.tolist()) == (torch.int64, [[7, 2]])


def test_a_model_takes_its_columns_by_name(prefect_url, tmp_path):
    job = (
        FeedForward.builder(nn.Linear(2, 3)).set_workers("inline").set_num_epoch(1).set_train_data(FRAME[:50], "label")
    )
    model = job.set_eval_data(FRAME[["label", "a", "b"]][:50], "label").build()
    loaded, expected = FeedForward.load(model.save(tmp_path / "m"), nn.Linear(2, 3)), model.predict(INPUTS)
    assert model.history[0]["accuracy"] == (expected.argmax(1) == LABELS)[:50].mean()
    np.testing.assert_allclose(loaded.predict(FRAME[["a", "b"]]), expected, rtol=1e-5)
    np.testing.assert_allclose(loaded.predict(f"{saved(tmp_path)}/part-*"), expected, rtol=1e-5)
    with pytest.raises(InputError, match="lacks the column 'b'"):
        loaded.predict(FRAME[["a", "label"]])


def pickled(folder):
    np.save(folder / "code.npy", np.array([{}]), allow_pickle=True)
    return folder / "code.npy", [0]


def indexed(folder):
    FRAME.to_csv(folder / "a.csv")
    return folder / "a.csv", "label"


MISTAKES = {
    "5,000 rows but 4,999 targets": lambda folder: (INPUTS, LABELS[1:]),
    "4,999 rows but 5,000 targets": lambda folder: (INPUTS[1:], LABELS),
    "data has no targets": lambda folder: (INPUTS,),
    "its own targets": lambda folder: (DATASET, LABELS),
    "data has no rows": lambda folder: (INPUTS[:0], LABELS[:0]),
    "missing or infinite input in row 4,500": lambda folder: (np.where(INPUTS == 2250, np.nan, INPUTS), LABELS),
    "Number any classes": lambda folder: (INPUTS, LABELS.astype(str)),
    "position 0: 'a' is 'red'": lambda folder: (FRAME.assign(a="red"), "label"),
    "lacks the column 'lable'": lambda folder: (FRAME, "lable"),
    "is a dict": lambda folder: ({"a": INPUTS}, LABELS),
    "encode any text": lambda folder: (INPUTS, ["cat"] * 5000),
    "is a DataLoader": lambda folder: (DataLoader(DATASET),),
    "holds no arrays of numbers": pickled,
    "a column with no name": indexed,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message, tmp_path):
    with pytest.raises(InputError, match=message):
        list(Arrays("data", *MISTAKES[message](tmp_path)).examples())
