"""Train under seeded faults until enough have provably fired, and compare each run with a clean one.

The seed fixes the faults and their order. Where exactly each one lands depends on timing.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from itertools import count
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd

from chaos.faults import FAULTS
from chaos.rig import BUCKET, SECRET, Rig

MODES = [
    {"sync": "diloco", "partitions": 2},
    {"sync": "allreduce"},
    {"sync": "average", "compression": "int8", "error_feedback": True},
    {"sync": "elastic"},
    {"sync": "average", "compression": "topk"},
]
_SECONDS_PER_STEP = 0.02


def job_for(rig, number, seed):
    """Dropout, shuffling, a schedule and several rounds an epoch are all on."""
    random = np.random.default_rng([seed, number])
    frame = pd.DataFrame(random.normal(size=(500, 4)).round(3), columns=list("abcd"))
    frame["label"] = np.where(frame.a + frame.b * frame.c > 0, "up", "down")
    frame.to_csv(rig.folder / f"{number}.csv", index=False)
    rig.s3.put_file(str(rig.folder / f"{number}.csv"), f"{BUCKET}/data/{number}.csv")
    job = {
        "name": f"run-{number}",
        "store": f"s3://{BUCKET}/store",
        "seed": seed + number,
        "tasks": {"main": {"type": "classification", "train": f"s3://{BUCKET}/data/{number}.csv", "target": "label"}},
        "model": rig.trap.model,
        "training": {"max_epochs": 12, "batch_size": 16, "optimizer": {"lr": 0.01}, "schedule": {"name": "cosine"}},
        "parallel": {"replicas": 3, "shards_per_epoch": 12, **MODES[number % len(MODES)]},
        "compute": {"address": rig.address, "device": "cpu", "silence_seconds": 4, "deadline_seconds": 12},
        "tracking": {"report": False},
    }
    (rig.folder / f"{number}.yaml").write_text(json.dumps(job))
    return f"{number}.yaml"


def run_once(rig, number, seed, faults, random):
    """Returns the names of the faults that fired."""
    config, command, fired = job_for(rig, number, seed), ("train", "retrain")[number % 2], []
    print(f"Run {number + 1}: {command}, {MODES[number % len(MODES)]}", flush=True)
    rig.trap.slow_down(0)
    alone = ["store=clean", f"tasks.main.train={number}.csv", "compute={engine: inline, device: cpu}"]
    rig.start_flow("clean", "train", config, *(f"--set={each}" for each in alone))
    clean = rig.result()["weights_sha256"]
    rig.trap.slow_down(_SECONDS_PER_STEP)
    rig.begin_run(MODES[number % len(MODES)])
    rig.start_flow(f"flow-{number}", command, config)
    for fault in faults:
        rig.await_round()
        if not rig.is_running:
            break
        evidence = fault(rig, random)
        rig.proxy.rules.clear()
        print(f"  {fault.__name__}: {evidence or 'not shown to have fired, so not counted'}", flush=True)
        fired += [fault.__name__] * bool(evidence)
    rig.trap.slow_down(0)
    result = rig.result()
    found = (result.get("challenger") or result)["weights_sha256"]
    assert found == clean, f"The weights are {found}, but the clean run's are {clean}."
    left = [path for path in rig.s3.find(f"{BUCKET}/store") if "gradient" in path or "receipt" in path]
    assert not left, f"Left behind: {left}"
    assert "On a worker" not in rig.said, "The settings that the manual gives for workers draw a note."
    print(f"  the clean hash, {clean[:16]}", flush=True)
    return fired


def main():
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=120, help="how many must fire")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weed", help="SeaweedFS's program, to use in place of moto")
    options, folder, started = parser.parse_args(), Path(tempfile.mkdtemp(prefix="shardfit-chaos-")), time.monotonic()
    random, fired = Random(options.seed), Counter()
    print(f"The logs are in {folder}, which stays if anything fails.", flush=True)
    with Rig(folder) as rig:
        rig.open(options.weed)
        for number in count():
            # Those that have fired least, so that a short form still has one of each.
            wanted = sorted(random.sample(FAULTS, len(FAULTS)), key=lambda fault: fired[fault.__name__])
            news = run_once(rig, number, options.seed, wanted[: options.faults - fired.total()], random)
            fired.update(news)
            assert news or not rig.keeps_states, "No fault fired in a whole run."
            if fired.total() >= options.faults:
                break
    leaks = [log.name for log in folder.glob("*.log") if SECRET in log.read_text(errors="replace")]
    assert not leaks, f"The store's secret is in {leaks}."
    shutil.rmtree(folder)
    print(*(f"{times:4} {name}" for name, times in sorted(fired.items())), sep="\n")
    print(f"Faults: {fired.total()}. Runs, all with the clean hash: {number + 1}. {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    sys.exit(main())
