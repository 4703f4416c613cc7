"""Two real worker processes on a device, and faults that strike one of them in the middle of training."""

import os
import signal
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import dask
from distributed import Client, LocalCluster
from samples import settings_for
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardfit import load_config
from shardfit.tasks.dask.cluster import local_cluster
from shardfit.tasks.dask.worker_template import worker_template


@contextmanager
def two_workers(device):
    """Their keys are in Dask's settings, for any tls:// address.

    On the CPU they are forked, as the command's are, so one that a test kills is back at once.
    """
    config = load_config(settings_for("unused.csv"), [f"compute={{workers: 2, device: {device}}}"])
    with ExitStack() as stack:
        with worker_template.offered(config.compute):
            cluster = stack.enter_context(local_cluster(config))
        keys = cluster.security
        own = {"cert": keys.tls_client_cert, "key": keys.tls_client_key}
        with dask.config.set({"distributed.comm.tls.ca-file": keys.tls_ca_file, "distributed.comm.tls.client": own}):
            yield cluster


@dataclass
class Workers:
    cluster: LocalCluster
    device: str

    def setting(self, **compute):
        """The override that trains on them."""
        own = {"address": self.cluster.scheduler_address, "device": self.device, "resources": {}}
        return f"compute={own | compute}"

    def run(self, function):
        """Call it on each worker."""
        with Client(self.cluster, set_as_default=False) as client:
            return client.run(function)

    @contextmanager
    def failing_once(self, folder, fault=None):
        """One worker calls `fault`, or is killed, after an optimizer's step in a job that trains.

        The list that it yields has that worker's process id at the end.
        """
        bait = folder / "bait"
        bait.touch()

        def strike(*_):
            from distributed import get_worker

            if not get_worker().get_current_task().startswith("train_"):
                return
            try:
                bait.rename(folder / f"struck-{os.getpid()}")
            except FileNotFoundError:
                return
            if fault:
                fault()
            else:
                os.kill(os.getpid(), signal.SIGKILL)

        def arm(dask_worker):
            dask_worker.fault_hook = register_optimizer_step_post_hook(strike)

        def disarm(dask_worker):
            if hook := vars(dask_worker).pop("fault_hook", None):
                hook.remove()

        victims = []
        self.run(arm)
        try:
            yield victims
        finally:
            self.cluster.wait_for_workers(2, timeout=120)
            self.run(disarm)
        victims += [int(path.name.partition("-")[2]) for path in folder.glob("struck-*")]
