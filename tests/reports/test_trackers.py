import socket

import pytest
from samples import log_entries, said, shapes_job


def test_each_epoch_is_logged_once_across_a_resume(train, tmp_path, monkeypatch):
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.delenv("MLFLOW_ALLOW_FILE_STORE", raising=False)
    monkeypatch.chdir(tmp_path)
    job, uri = shapes_job(tmp_path), "./mlruns"
    job["tracking"] |= {"mlflow": uri, "tensorboard": str(tmp_path / "board")}
    train(job)
    result = train(job, "training.max_epochs=3")
    assert "not fully logged" not in said(train)
    expected = [(end["epoch"], end["dev"]["main"]["accuracy"]) for end in log_entries(job["store"], "epoch")]

    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("sample").experiment_id])
    history = client.get_metric_history(run.info.run_id, "main/dev_accuracy")
    assert [(each.step, each.value) for each in history] == expected
    assert (run.info.status, run.data.tags["shardfit.weights_sha256"]) == ("FINISHED", result.weights_sha256)

    scalars = EventAccumulator(str(tmp_path / "board" / "sample" / result.run)).Reload().Scalars("main/dev_accuracy")
    assert [(each.step, pytest.approx(each.value)) for each in scalars] == expected


def test_trackers_that_hang_or_fail_cost_only_a_note(train, tmp_path, monkeypatch):
    monkeypatch.setattr("shardfit.reports.trackers._MOST_SECONDS_TO_WAIT", 1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    job = shapes_job(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://me:hunter2@127.0.0.1:{silent.getsockname()[1]}"
        job["tracking"] |= {"mlflow": address, "tensorboard": str(tmp_path / "train.csv")}
        assert train(job).epochs == 2
    assert "tracking.mlflow: it does not answer" in said(train)
    assert "tracking.tensorboard: NotADirectoryError" in said(train) and "hunter2" not in said(train)
