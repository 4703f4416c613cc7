"""The promise: the same best model after any kill and for any worker count."""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from corpus import text_job
from oracles import on
from own_modules import job_for, write_points
from samples import TINY_ENCODER, Interrupted, log_entries, said, settings_for, shapes, shapes_job, write, write_config
from servers import eventually, has_ended

import shardfit
from shardfit.flows.runtime.progress import InTrial, RoundDone, listening
from shardfit.storage.fs.store import Store

RATE = "training.optimizer.lr"


def job_in(folder, test_seed=1):
    folder.mkdir(exist_ok=True)
    test = write(shapes(60, seed=test_seed).drop(columns="price"), folder / "test.csv")
    return shapes_job(folder, rows=160, test=str(test), dev_fraction=0.3) | {
        "training": {"max_epochs": 3, "batch_size": 64},
        "model": {"hidden": [8]},
        "parallel": {"replicas": 1},
        "tune": {
            "trials": 10,
            "concurrency": 3,
            "space": {RATE: {"low": 1e-4, "high": 0.3, "log": True}, "model.hidden": [[8], [16, 16]]},
        },
    }


@pytest.fixture(scope="module")
def tune(prefect_url):
    def run(settings, *overrides):
        run.events = []
        with listening(run.events.append):
            return shardfit.tune(settings, overrides)

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("clean")


@pytest.fixture(scope="module")
def clean(tune, folder):
    return tune(write_config(job_in(folder), folder / "job.yaml"), "tracking.report=true")


def outcome(result, *without):
    return result.weights_sha256, result.best, [trial.model_dump(exclude=set(without)) for trial in result.trials]


def rounds_of(events):
    return [each.number for each in events if isinstance(each, InTrial) and isinstance(each.event, RoundDone)]


@contextmanager
def interrupted_at_round(number):
    rounds = count(1)

    def interrupt(event):
        if rounds_of([event]) and next(rounds) == number:
            raise Interrupted

    with pytest.raises(Interrupted), listening(interrupt):
        yield


def test_a_search_that_is_cut_short_and_moves_between_workers_ends_the_same(tune, clean, cluster, tmp_path):
    job = job_in(tmp_path)
    with interrupted_at_round(5):
        tune(job)
    with interrupted_at_round(8):
        tune(job, on(cluster))
    before = len(log_entries(job["store"], "round"))
    resumed = tune(job, on(cluster))
    assert outcome(resumed) == outcome(clean)
    assert before + len(rounds_of(tune.events)) == sum(trial.epochs for trial in clean.trials)
    assert {trial.state for trial in clean.trials} == {"complete", "pruned"}


def test_raising_trials_goes_on_and_test_rows_play_no_part(tune, clean, tmp_path):
    job = job_in(tmp_path, test_seed=2)
    fewer = tune(job, "tune.trials=5")
    more = tune(job)
    assert set(rounds_of(tune.events)) == set(range(5, 10))
    # A run's name covers its test file.
    assert outcome(more, "run") == outcome(clean, "run") and more.trials[:5] == fewer.trials
    assert more.metrics["main"]["test"] != clean.metrics["main"]["test"]
    assert shardfit.load(fewer.model).weights_sha256 == fewer.weights_sha256
    lowered = tune(job, "tune.trials=1")
    assert lowered.best_trial == 0 and lowered.metrics["main"]["dev"] == clean.trials[0].dev["main"]


def test_the_best_is_the_ordinary_run_of_the_tuned_config(train, clean, folder, tmp_path):
    assert clean.config == str(folder / "job.tuned.yaml")
    assert train(clean.config).run == clean.run and "has already finished" in said(train)
    assert train(clean.config, f"store={tmp_path}").weights_sha256 == clean.weights_sha256
    assert clean.trials[clean.best_trial].score == max(trial.score for trial in clean.trials) > clean.trials[0].score
    assert clean.best == clean.trials[clean.best_trial].settings and 1e-4 <= clean.best[RATE] <= 0.3


def test_a_trial_is_pruned_when_it_lags_behind_three_quarters_of_earlier_waves(clean):
    for trial in clean.trials:
        earlier = [each.scores for each in clean.trials[: trial.number // 3 * 3] if each.state == "complete"]
        lags = bool(earlier) and max(trial.scores[:2]) < np.percentile([max(each[:2]) for each in earlier], 25)
        assert (trial.state, trial.epochs) == (("pruned", 2) if lags else ("complete", 3))


def test_losers_keep_only_their_logs_and_can_still_be_trained(train, cli, clean, folder, tmp_path):
    home = folder / "store" / "sample"
    assert {path.relative_to(home).parts[1] for path in home.glob("runs/**/*.safetensors")} == {clean.run}
    assert len(list(home.glob("prepared/*"))) == 1 and not (home / "registry").exists()
    runs = json.loads(cli("runs", folder / "job.yaml", "--json")[1])["runs"]
    assert sorted(run["state"] for run in runs) == ["losing trial"] * 9 + ["trained"]
    first = train(folder / "job.yaml")
    assert (first.run, first.metrics["main"]["dev"]) == (clean.trials[0].run, clean.trials[0].dev["main"])
    assert "missing" not in said(train)
    assert first.weights_sha256 == train(job_in(tmp_path) | {"tune": None}).weights_sha256


def test_the_command_finds_the_search_done(cli, clean, folder):
    status, output, messages = cli("tune", folder / "job.yaml", "--json")
    assert status == 0 and "10 of 10 trials are done" in messages
    assert json.loads(output) == json.loads(clean.model_dump_json()) | {"report": None}
    assert f"Trial {clean.best_trial} is the best of 10" in cli("tune", folder / "job.yaml", "-o", "other.yaml")[1]
    assert shardfit.load_config("other.yaml").training.optimizer.lr == clean.best[RATE]


def test_a_lead_within_the_standard_error_leaves_the_config(tune, tmp_path):
    job = job_in(tmp_path) | {"tune": {"trials": 2, "space": {RATE: [0.001, 0.0011]}}}
    result = tune(job)
    own, other = result.trials
    dev_rows = 160 - result.rows["main"]
    assert own.margin == pytest.approx((1 - own.score) * (2 / dev_rows) ** 0.5)
    assert own.score < other.score < own.score + own.margin
    assert result.best == {RATE: 0.001} and "standard error" in result.verdict


def test_the_report_has_the_trials(clean):
    page = Path(clean.report).read_text()
    assert page.count("<svg") == 2 and all(f"{trial.score:.4f}" in page for trial in clean.trials)
    (link,) = re.findall(r'<a href="(.*?)"', page)
    assert (Path(clean.report).parent / link).exists()


def test_divergence_and_repeats_do_not_end_the_search(tune, tmp_path):
    job = job_in(tmp_path) | {"tune": {"trials": 4, "space": {RATE: [0.1, 1e30]}}, "tracking": {"report": True}}
    sgd = "training={max_epochs: 1, batch_size: 16, optimizer: {name: sgd, lr: 1e30}}"
    result = tune(job, sgd)
    assert sorted(trial.state for trial in result.trials) == ["complete", "diverged", "repeated", "repeated"]
    assert result.best == {RATE: 0.1} and "your config diverged" in Path(result.report).read_text()
    with pytest.raises(shardfit.DivergedError, match="All 1 trials diverged"):
        tune(job, sgd, "tune.trials=1")


def test_trials_that_differ_only_in_their_limits_share_a_run(tune, train, cluster, tmp_path):
    job = job_in(tmp_path) | {"tune": {"trials": 3, "space": {"training.max_epochs": [1, 3, 4]}}}
    result = tune(job, on(cluster, when_busy="exit"))
    longest = max(result.trials, key=lambda trial: trial.epochs)
    assert [trial.scores for trial in result.trials] == [longest.scores[: trial.epochs] for trial in result.trials]
    assert sorted(trial.epochs for trial in result.trials) == [1, 3, 4]
    assert train(result.config, "compute={engine: inline}").weights_sha256 == result.weights_sha256


def test_only_the_best_is_refitted_and_other_prepared_data_is_removed(tune, tmp_path):
    table = shapes(120).drop(columns="price").assign(day=pd.date_range("2024-01-01", periods=120))
    job = settings_for(str(write(table, tmp_path / "train.csv")), time="day") | {"parallel": {"replicas": 1}}
    result = tune(job | {"tune": {"trials": 3, "space": {"model.bins": [2, 3, 4]}}}, "training.max_epochs=1")
    starts = log_entries(job["store"], "start")
    assert [each["identity"]["refit_of"] for each in starts if "refit_of" in each["identity"]] == [result.run]
    assert result.rows == {"main": 120} and len(starts) == 4
    # The config's own, the best trial's and the refit's.
    assert len(list(Path(job["store"]).glob("sample/prepared/*"))) == 3


@pytest.mark.thorough
def test_modules_that_allreduce_run_side_by_side(tune, cluster, tmp_path):
    """Two trials that each held one of two workers, and waited for the other, would never end."""
    job = job_for(tmp_path, "own_modules:Points", write_points(tmp_path / "points", map(str, range(20)), rows=2))
    job |= {"tune": {"trials": 2, "space": {"tasks.main.options.width": {"low": 16, "high": 32}}}}
    alone, both = tune(job, f"store={tmp_path / 'inline'}"), threading.Barrier(2, timeout=60)
    with listening(lambda event: rounds_of([event]) and event.event.epoch == 1 and both.wait()):
        shared = tune(job, on(cluster))
    assert outcome(shared) == outcome(alone) and not both.broken
    assert type(shared.trials[1].settings["tasks.main.options.width"]) is int


SHORTER = """from own_modules import Points


class Shorter(Points):
    def __init__(self, every=1):
        super().__init__()
        self.every = every

    def dataset(self, files, train):
        return super().dataset(files, train)[:: self.every]
"""


def test_what_only_the_data_shows_is_refused_before_any_training(tune, tmp_path):
    (tmp_path / "shorter.py").write_text(SHORTER)
    own = job_for(tmp_path, "shorter:Shorter", write_points(tmp_path / "points", map(str, range(20)), rows=4))
    for job, setting, message in [
        (own, "tune.space.tasks.main.options.every=[1, 2]", r"every=2: the module then has other dev items"),
        (job_in(tmp_path), "tasks.main.dev_fraction=0", "no dev rows to compare trials on"),
        (job_in(tmp_path), "tune.space.parallel.sub_models=[1, 100]", "sub_models=100.*only 64 rows"),
    ]:
        with pytest.raises(shardfit.InputError, match=message):
            tune(job, setting)
    assert not log_entries(tmp_path / "store")


def test_max_minutes_limits_each_trial_and_is_named(tune, tmp_path):
    result = tune(job_in(tmp_path), "tune.trials=2", "training.max_minutes=1e-9")
    assert [trial.epochs for trial in result.trials] == [1, 1] and result.depends_on_timing == ("max_minutes",)
    assert "limits each trial" in said(tune)


@pytest.mark.thorough
def test_several_text_tasks_with_the_default_space(tune, train, tmp_path):
    job = text_job(tmp_path, "intent", "entities", count=60, encoder=TINY_ENCODER)
    result = tune(job, "tune.trials=3", "training.max_epochs=1")
    assert set(result.best) == {"model.dropout", "training.batch_size", RATE} and len(result.trials[1].dev) == 2
    assert train(result.config, f"store={tmp_path / 'fresh'}").weights_sha256 == result.weights_sha256


@pytest.mark.thorough
def test_dying_after_each_write(tune, tmp_path, monkeypatch):
    job = job_in(tmp_path) | {"training": {"max_epochs": 1}}
    job["tune"] |= {"trials": 3, "concurrency": 2}
    store, remains, lock = Path(job["store"]), [], threading.Lock()

    def noting(method):
        def noted(*arguments, **options):
            with lock:
                method(*arguments, **options)
                remains.append({path: path.read_bytes() for path in store.rglob("*") if path.is_file()})

        return noted

    with monkeypatch.context() as patch:
        patch.setattr(Store, "_put", noting(Store._put))
        patch.setattr(Store, "delete", noting(Store.delete))
        expected = tune(job)
    remains = [files for files, before in zip(remains[1:], remains, strict=False) if files != before]
    assert len(remains) > 40
    for number, files in enumerate(remains):
        for path, content in files.items():
            Store(str(tmp_path / str(number))).write(str(path.relative_to(store)), content)
        assert outcome(tune(job, f"store={tmp_path / str(number)}")) == outcome(expected)
        assert {path.parts[-3] for path in tmp_path.glob(f"{number}/*/runs/*/blocks/*")} == {expected.run}


@pytest.mark.thorough
def test_sigkill_of_the_command_and_then_sigterm(prefect_url, clean, tmp_path):
    job = job_in(tmp_path) | {"compute": {"device": "cpu"}}
    config = write_config(job, tmp_path / "job.yaml")

    def start(workers):
        command = [sys.executable, "-m", "shardfit", "tune", config, "--json", "--set", f"compute.workers={workers}"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=os.environ | {"PREFECT_API_URL": prefect_url}, **options)

    for workers, rounds, stop, status in [(2, 4, "kill", -9), (3, 13, "terminate", 143)]:
        flow = start(workers)
        assert eventually(lambda: len(log_entries(job["store"], "round")) >= rounds or flow.poll(), 300)  # noqa: B023
        children = psutil.Process(flow.pid).children(recursive=True)
        getattr(flow, stop)()
        assert "Traceback" not in flow.communicate(timeout=60)[1] and flow.returncode == status
        assert eventually(lambda: all(map(has_ended, children)))  # noqa: B023
    output, messages = start(1).communicate(timeout=300)
    assert outcome(shardfit.TuneResult.model_validate_json(output)) == outcome(clean), messages
