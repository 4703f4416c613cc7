"""The reference workload on two workers, one of which is held still for three quarters of the time."""

import argparse
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from command import setting_to_join
from distributed import Client
from fashion import CONFIG, DATA_HELP, run_shardfit, workload

from shardfit import load_config
from shardfit.tasks.dask.cluster import local_cluster

MODES = {"wait for it": [], "async": ["parallel.sync=async"], "drop it": ["parallel.drop_stragglers=true"]}
RUNNING_SECONDS = 0.02
SLOWDOWN = 4


@contextmanager
def slowed(process: int) -> Iterator[None]:
    def hold_and_release() -> None:
        while not done.is_set():
            os.kill(process, signal.SIGSTOP)
            time.sleep(RUNNING_SECONDS * (SLOWDOWN - 1))
            os.kill(process, signal.SIGCONT)
            time.sleep(RUNNING_SECONDS)

    done = threading.Event()
    holder = threading.Thread(target=hold_and_release)
    holder.start()
    try:
        yield
    finally:
        done.set()
        holder.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    data = parser.parse_args().data
    rates = []
    print("| run | rows/s that reach the model | against waiting | test accuracy |\n|---|---|---|---|")
    with workload(data) as folder, local_cluster(load_config(CONFIG)) as cluster, Client(cluster) as client:
        compute = setting_to_join(cluster, folder)
        # One epoch at full speed prepares the data, and lets the workers finish their imports.
        run_shardfit(folder, 0, compute, "training.max_epochs=1", "parallel.sync=diloco")
        with slowed(max(client.run(os.getpid).values())):
            for name, settings in MODES.items():
                rate, accuracy = run_shardfit(folder, 0, compute, *settings)
                rates.append(rate)
                print(f"| {name} | {rate:,.0f} | {rate / rates[0]:.2f} | {accuracy:.4f} |", flush=True)


if __name__ == "__main__":
    main()
