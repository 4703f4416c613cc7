"""Dask imports this in each local worker as it starts, and calls `dask_setup`."""

import faulthandler
import signal

from shardfit.core.imports import importing_for_good

with importing_for_good():
    import shardfit.tasks.jobs.allreduce  # noqa: F401  Imported now, while the other workers start too.


def dask_setup(worker: object) -> None:
    """Make this worker ignore Ctrl-C, and log where any crash happens."""
    # A terminal sends Ctrl-C to every process, but it is for the flow to stop its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A crash in native code then says where it happened.
    faulthandler.enable(all_threads=False)
