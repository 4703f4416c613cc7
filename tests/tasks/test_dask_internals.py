"""Each undocumented name of Dask's still does what shardfit needs of it.

test_lost_workers.py covers those that replace a worker and tell why it died.
"""

import dask
import pytest
from distributed import Client, Event, LocalCluster
from servers import eventually

from shardfit.tasks.dask import dask_internals


@pytest.fixture(scope="module")
def client():
    with (
        dask.config.set({"distributed.worker.profile.enabled": True}),
        LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            processes=False,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_a_job_is_counted_and_learns_that_nobody_waits_for_it(client):
    def job():
        is_cancelled = dask_internals.cancellation_check()
        if not is_cancelled():
            Event("began").set()
        if eventually(is_cancelled):
            Event("gave up").set()

    (address,) = dask_internals.workers_of(client, 60)
    future = client.submit(job)
    assert Event("began", client=client).wait(60)
    assert dask_internals.jobs_on_workers(client) == {address: 1}
    future.release()
    assert Event("gave up", client=client).wait(60)


def test_a_worker_stops_profiling_and_pausing(client):
    (worker,) = client.cluster.workers.values()
    assert worker.periodic_callbacks["profile"].is_running() and worker.memory_manager.memory_pause_fraction
    client.submit(dask_internals.stop_profiling_and_pausing).result()
    assert eventually(lambda: not worker.periodic_callbacks["profile"].is_running())
    assert worker.memory_manager.memory_pause_fraction is False


def test_a_scheduler_takes_an_idle_timeout(client):
    assert client.cluster.scheduler.idle_timeout is None
    dask_internals.close_when_idle(client, 3600)
    assert client.cluster.scheduler.idle_timeout == 3600
