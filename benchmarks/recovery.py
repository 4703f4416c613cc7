"""The seconds that one killed worker costs on the reference workload, beside DDP restarting from its last epoch.

The kill comes halfway through epoch 4. The cost is the time of epochs 4 to 10, less that of a run with no kill.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import median

from command import command_for, entries_in, wait_for
from fashion import CONFIG, DATA_HELP, workload
from peers.trial import Trial

from shardfit.tasks.dask.worker_template import ALLOCATOR_SETTINGS

BEFORE = 3
LAST = 10


def run_shardfit(folder: Path, kills: bool) -> tuple[float, str]:
    store = folder / "runs"
    shutil.rmtree(store / "fashion" / "runs", ignore_errors=True)

    def ends() -> list[float]:
        return [datetime.fromisoformat(each["at"]).timestamp() for each in entries_in(store, "round")]

    command = command_for(folder, CONFIG, "training.patience=10", "tracking.report=false")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as flow:
        wait_for(lambda: len(ends()) >= BEFORE, flow)
        if kills:
            time.sleep((ends()[BEFORE - 1] - ends()[BEFORE - 2]) / 2)
            os.kill(int(entries_in(store, "round")[-1]["stints"][0]["worker"].rpartition(":")[2]), signal.SIGKILL)
        output, messages = flow.communicate()
    assert messages.count("undone") == kills, messages
    return ends()[LAST - 1] - ends()[BEFORE - 1], json.loads(output)["weights_sha256"]


def run_ddp(folder: Path, kills: bool) -> float:
    with tempfile.TemporaryDirectory() as saves:

        def end(epoch: int) -> float:
            return Path(saves, f"epoch-{epoch}").stat().st_mtime

        command = Trial(str(folder), saves, resumes=True).command("by_torch")
        with subprocess.Popen(command, env=os.environ | ALLOCATOR_SETTINGS, stderr=subprocess.DEVNULL) as peer:
            wait_for(Path(saves, f"epoch-{BEFORE}").exists, peer)
            victim = int(Path(saves, "pid-1").read_text())
            if kills:
                time.sleep((end(BEFORE) - end(BEFORE - 1)) / 2)
                os.kill(victim, signal.SIGKILL)
        assert (int(Path(saves, "pid-1").read_text()) != victim) == kills
        return end(LAST) - end(BEFORE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    lost = {"shardfit": list[float](), "DDP": list[float]()}
    with workload(options.data) as folder:
        for _ in range(options.repeats):
            (clean, expected) = run_shardfit(folder, False)
            (hurt, found) = run_shardfit(folder, True)
            assert found == expected
            peer_clean = run_ddp(folder, False)
            peer_hurt = run_ddp(folder, True)
            print(f"shardfit {clean:.1f} s, {hurt:.1f} s; DDP {peer_clean:.1f} s, {peer_hurt:.1f} s", flush=True)
            lost["shardfit"].append(hurt - clean)
            lost["DDP"].append(peer_hurt - peer_clean)
    for name, seconds in lost.items():
        print(f"{name} lost {median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")
    print(f"shardfit against DDP: {median(lost['shardfit']) / median(lost['DDP']):.2f}")


if __name__ == "__main__":
    main()
