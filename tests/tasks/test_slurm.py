"""`compute.cluster` on a real SLURM."""

import re
import signal
import sys
from pathlib import Path

import pytest
from manual import blocks
from samples import log_entries, said, shapes, shapes_job, write, write_config
from servers import Processes, eventually, has_ended, in_background
from slurm_site import jobs, live_jobs, running_slurm, slurm

import shardfit

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="session", autouse=True)
def site(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, running_slurm(tmp_path_factory.mktemp("slurm"), patch):
        yield


@pytest.fixture(scope="session")
def prefect_url(site, request):
    """Its server needs the loopback that the site brings up."""
    request.getfixturevalue("unrecorded")
    return request.getfixturevalue("shardfit_server")


def on_slurm(wait_minutes=5, **options):
    options = {"cores": 1, "memory": "2GB", "walltime": "00:10:00"} | options
    cluster = {"class": "dask_jobqueue:SLURMCluster", "options": options, "wait_minutes": wait_minutes}
    return {"compute": {"workers": 2, "cluster": cluster}}


def job_of(process):
    variables = Path(f"/proc/{process}/environ").read_bytes()
    return re.search(rb"SLURM_JOB_ID=(\d+)", variables)[1].decode()


def test_the_guides_nightly_retrain(cli, tmp_path):
    (config,) = blocks("docs/how-to/slurm.md", "yaml")
    (tmp_path / "income.yaml").write_text(config)
    (tmp_path / "data").mkdir()
    write(shapes().drop(columns="price").rename(columns={"label": "income"}), tmp_path / "data" / "a.csv")
    retrain = ["retrain", "income.yaml", "--set=compute.device=cpu", "--set=training.max_epochs=3"]
    before = set(jobs("all"))
    status, output, messages = cli(*retrain)
    assert status == 0, messages
    assert "version 1 is the champion" in output
    assert eventually(lambda: not live_jobs())
    after = set(jobs("all"))
    assert len(after - before) == 2

    assert "Skipped" in cli(*retrain)[1]
    assert set(jobs("all")) <= after


def test_cancelled_jobs_and_a_short_wall_time_leave_the_inline_weights(train, trap, tmp_path):
    job = shapes_job(tmp_path) | {"model": trap.model, "training": {"max_epochs": 6, "batch_size": 16}}
    inline = train(job, f"store={tmp_path / 'inline'}")
    earlier = set(jobs("all"))
    assert not live_jobs()

    running, caught = trap.catch(train, job | on_slurm(walltime="00:01:00"))
    assert eventually(lambda: len(jobs("RUNNING")) == 2)
    trap.slow_down(3)
    slurm("scancel", job_of(caught))
    assert eventually(lambda: has_ended(caught))
    assert eventually(lambda: set(jobs("TIMEOUT")) - earlier or running.done(), 180, pause=1)
    assert not running.done(), running.result()
    trap.slow_down(0)

    assert running.result(180).weights_sha256 == inline.weights_sha256
    assert said(train).count("undone") >= 2
    rounds = log_entries(job["store"], "round")
    # Two at first, and one in place of each that was cancelled or timed out.
    assert len(set(jobs("all")) - earlier) >= 4
    assert not any(each["checkpoint"].get("replays") for each in rounds)
    assert eventually(lambda: not live_jobs())


def test_allreduce_between_two_jobs_survives_a_cancelled_one(train, trap, tmp_path):
    job = shapes_job(tmp_path) | {"model": trap.model, "training": {"max_epochs": 6, "batch_size": 16}}
    job["parallel"] = {"sync": "allreduce", "replicas": 2}
    inline = train(job, f"store={tmp_path / 'inline'}")

    running, caught = trap.catch(train, job | on_slurm())
    trap.slow_down(1)
    slurm("scancel", job_of(caught))
    assert eventually(lambda: has_ended(caught))
    assert eventually(lambda: any(each["route"] for each in log_entries(job["store"], "round")), 120)
    trap.slow_down(0)

    assert running.result(180).weights_sha256 == inline.weights_sha256
    assert eventually(lambda: not live_jobs())


def test_no_job_outlives_a_flow_that_is_killed(prefect_url, trap, tmp_path):
    """Each job takes the whole node, so the second one waits in the queue."""
    config = write_config(shapes_job(tmp_path) | {"model": trap.model} | on_slurm(cores=16), tmp_path / "job.yaml")
    trap.bait()
    with Processes(tmp_path) as processes:
        flow = processes.start("flow", sys.executable, "-m", "shardfit", "train", config, PREFECT_API_URL=prefect_url)
        caught = trap.caught(unless=lambda: flow.poll() is not None)
        assert caught, processes.log_of("flow")
        assert len(jobs("RUNNING")) == len(jobs("PENDING")) == 1
    assert flow.returncode == -signal.SIGKILL
    assert eventually(lambda: not live_jobs())
    assert eventually(lambda: has_ended(caught))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"queue": "typo"}, "[Ii]nvalid partition"),
        ({"queue": "short"}, "PENDING, for the reason PartitionTimeLimit"),
        ({"queue": "closed", "wait_minutes": 0.2}, "PENDING, for the reason PartitionDown"),
        ({"python": "/no/python"}, "FAILED.*<options.python>: No such file"),
    ],
    ids=["refused", "too long", "closed", "broken"],
)
def test_a_job_that_never_starts_ends_in_slurms_own_reason(train, capfd, tmp_path, options, reason):
    with pytest.raises(shardfit.ShardfitError, match=reason):
        in_background(train, shapes_job(tmp_path) | on_slurm(**options)).result(120)
    assert "cluster_keeper.py" not in capfd.readouterr().err
    assert eventually(lambda: not live_jobs())
