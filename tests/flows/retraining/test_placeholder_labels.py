"""A label that stands for a missing one, as against a class that is really new or has grown."""

import numpy as np
import pandas as pd
import pytest
from own_modules import job_for
from samples import settings_for
from sklearn.metrics import roc_auc_score

import shardfit
from shardfit.promotion.placeholder_labels import LabelledRows, placeholder_label

SOURCE = """
import pandas as pd
import torch
from torch import nn


class Net(nn.Linear):
    @staticmethod
    def prepare(files, previous):
        known = previous["labels"] if previous else []
        return {"labels": known + sorted(set(pd.concat(map(pd.read_csv, files)).label) - set(known))}

    def __init__(self, prepared):
        super().__init__(2, len(prepared["labels"]))
        self.labels = {name: number for number, name in enumerate(prepared["labels"])}

    def dataset(self, files, train):
        rows = pd.concat(map(pd.read_csv, files))
        labels = torch.tensor([self.labels.get(name, -100) for name in rows.label])
        return torch.utils.data.TensorDataset(torch.tensor(rows[["x", "y"]].to_numpy("float32")), labels)

    def step(self, batch):
        return {"loss": nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="none")}
"""
CENTRES = {"left": (-2, 0), "right": (2, 0), "up": (0, -4)}


def points(seed, labels):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"label": random.choice(labels, 600)})
    rows[["x", "y"]] = np.array([CENTRES[each] for each in rows.label]) + random.normal(size=(len(rows), 2))
    return rows


def table_job(folder):
    return settings_for(str(folder / "*.csv"), dev_fraction=0.2)


def module_job(folder):
    (folder / "points.py").write_text(SOURCE)
    return job_for(folder, "points:Net", folder / "*.csv", dev_fraction=0.2)


@pytest.mark.parametrize("job_in", [table_job, module_job])
def test_a_placeholder_stops_the_night_and_a_real_new_class_does_not(prefect_url, tmp_path, job_in):
    job = job_in(tmp_path) | {"store": str(tmp_path / "store"), "parallel": {"replicas": 1}}
    job["training"] = {"max_epochs": 4, "batch_size": 32, "optimizer": {"lr": 0.03}}
    for seed in range(3):
        points(seed, ["left", "right"]).to_csv(tmp_path / f"{seed}.csv", index=False)
    assert shardfit.retrain(job).decision == "promoted"

    rows = points(3, ["left", "right"])
    rows.assign(label=rows.label.mask(rows.index % 3 == 0, "unknown")).to_csv(tmp_path / "3.csv", index=False)
    with pytest.raises(shardfit.InputError, match=r"(?s)the label ('unknown'|number 2) was in 0% .*3\.csv"):
        shardfit.retrain(job)

    points(3, ["left", "right", "up"]).to_csv(tmp_path / "3.csv", index=False)
    # The new class costs a little on the old rows, so it may wait for the next ones.
    assert shardfit.retrain(job).decision in ("held", "promoted")


def scored(share, lead, seed):
    """Give a share of the rows the label 1, and a score that is higher by `lead` standard deviations."""
    random = np.random.default_rng(seed)
    labels = (random.random(2000) < share).astype(np.int64)
    scores = (random.normal(size=len(labels)) + lead * labels).round(1)
    return LabelledRows(labels, lambda _: scores)


def test_separation_is_the_gini_coefficient():
    rows = scored(0.2, 1.0, 0)
    assert rows.separation(1)[0] == pytest.approx(2 * roc_auc_score(rows.labels, rows.probabilities(1)) - 1)


@pytest.mark.parametrize(
    ("old_lead", "share", "new_lead", "is_found"),
    [(2.0, 0.4, 0.1, True), (2.0, 0.4, 2.0, False), (0.1, 0.4, 0.0, False), (2.0, 0.03, 0.0, False)],
    ids=["a default", "a class that has grown", "a weak model", "still rare"],
)
def test_a_known_label_is_a_placeholder_if_it_has_spread_and_lost_its_inputs(old_lead, share, new_lead, is_found):
    assert bool(placeholder_label(scored(0.03, old_lead, 0), scored(share, new_lead, 1), str)) is is_found
