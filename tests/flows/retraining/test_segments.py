"""retrain.segments at the gate."""

import numpy as np
import pytest
from own_modules import job_for, write_points
from samples import Project, shapes, write

import shardfit
from shardfit import InputError
from shardfit.learning.metrics.differences import Difference
from shardfit.promotion.segments import judged_segments
from shardfit.storage.registry.registry import Registry
from shardfit.storage.runs.night_findings import Breakdown, SegmentScores, read_night_findings
from shardfit.storage.runs.run_history import RunHistory

SETTINGS = ("retrain.segments=[region, shop]", "tasks.main.ignore=[shop]", "retrain.margin=-1", "training.max_epochs=4")


def regional(rows, seed):
    """The north has a twentieth of the rows."""
    regions = np.random.default_rng(seed).choice(["north", "south", "east", "west"], rows, p=[0.05, 0.35, 0.3, 0.3])
    return shapes(rows, seed).drop(columns="price").assign(region=regions, shop=np.arange(rows) % 3)


def last_segments(config):
    registry = Registry(shardfit.load_config(config))
    findings = read_night_findings(RunHistory(registry.home / "runs" / registry.decisions[-1].run))
    return {(each.column, each.value): each for each in findings.breakdowns["main"].segments}


def test_a_loss_in_one_segment_rejects_and_a_new_seed_does_not(prefect_url, tmp_path):
    project = Project(tmp_path, has_dev=True)
    dev = regional(1500, seed=9)
    write(dev, tmp_path / "dev.csv")
    rows = regional(2000, seed=0)
    write(rows, project.data / "0.csv")
    with pytest.raises(InputError, match=r"retrain.segments lists 'regoin', .* Did you mean 'region'"):
        project.retrain("retrain.segments=[regoin]")
    assert not project.registry.attempts
    project.retrain(*SETTINGS)
    assert last_segments(project.config)["shop", "2"].rows == 500
    assert project.retrain(*SETTINGS, "seed=1").decision == "promoted"

    flipped = np.where(rows.label == "big", "small", "big")
    write(rows.assign(label=rows.label.where(rows.region != "north", flipped)), project.data / "0.csv")
    result = project.retrain(*SETTINGS, "seed=1")
    assert result.decision == "rejected" and "clearly worse where 'region' is 'north'" in result.reason
    north = last_segments(project.config)["region", "north"]
    for scores, model in [(north.challenger, result.challenger.model), (north.champion, project.config)]:
        assert scores["loss"] == pytest.approx(shardfit.load(model).evaluate(dev[dev.region == "north"])["loss"])
    assert project.retrain(*SETTINGS, "seed=1", accept_data=True).decision == "promoted"


def test_held_out_rows_keep_their_own_values(prefect_url, tmp_path):
    """The ignored column repeats the label, so a row that got another's value would show in the recall."""
    project = Project(tmp_path)
    settings = ("retrain.segments=[copy]", "tasks.main.ignore=[copy]", "tasks.main.drop_unlabelled=true")
    for seed in range(2):
        rows = shapes(600, seed).drop(columns="price").eval("copy = label")
        write(rows.assign(label=rows.label.where(rows.index % 7 > 0)), project.data / f"{seed}.csv")
        project.retrain(*settings)
        segments = last_segments(project.config)
        assert len(segments) == 2 and not any("auc" in each.challenger for each in segments.values())
    assert all(each.difference for each in segments.values())


@pytest.mark.thorough
def test_a_module_is_judged_by_a_key_of_its_items(prefect_url, tmp_path):
    files = write_points(tmp_path / "points", ["north", "south"], rows=200)
    job = job_for(tmp_path, "own_modules:Regional", files) | {"retrain": {"segments": ["region"]}}
    job["training"]["optimizer"] = {"lr": 0.02}
    assert shardfit.retrain(job).decision == "promoted"
    shardfit.retrain(job, ["training.optimizer.lr=0.002"])
    segments = last_segments(job)
    assert segments.keys() == {("region", "north"), ("region", "south")}
    for each in segments.values():
        assert each.difference.change == pytest.approx(each.challenger["loss"] / each.champion["loss"] - 1, rel=1e-4)


def test_what_a_seed_does_to_all_segments_blocks_none():
    """Each has so many rows that its own standard error would call any of these changes clear."""

    def worse(changes):
        differences = (Difference(rows=9999, challenger=1 + c, champion=1, change=c, error=0.01) for c in changes)
        segments = [
            SegmentScores(column="shop", value=str(place), rows=9999, challenger={}, difference=each)
            for place, each in enumerate(differences)
        ]
        return [
            each.scores.value for each in judged_segments({"a": Breakdown(segments=segments)}) if each.is_clearly_worse
        ]

    nights = np.random.default_rng(0).normal(0, 0.15, (100, 50))
    assert sum(bool(worse(changes)) for changes in nights) < 5
    assert sum("0" in worse([1.0, *changes[1:]]) for changes in nights) >= 90
