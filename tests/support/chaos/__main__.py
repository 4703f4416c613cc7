"""Train under seeded faults until enough have provably fired, and compare each run with a clean one.

The seed fixes the faults and their order. Where exactly each one lands depends on timing.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle
from pathlib import Path
from random import Random

from chaos.faults import FAULTS
from chaos.rig import BUCKET, SECRET, Rig
from chaos.runs import RUN_KINDS

_SECONDS_PER_STEP = 0.02


def clean_hash(rig, config, local_data):
    """Train in one process, with local data and a local store, and return the hash of the weights."""
    rig.trap.slow_down(0)
    alone = ["store=clean", f"tasks.main.train={local_data}", "compute={engine: inline, device: cpu}"]
    rig.start_flow("clean", "train", config, *(f"--set={each}" for each in alone))
    return rig.result()["weights_sha256"]


def fire(rig, faults, random):
    """Fire the faults in turn while the flow runs, and return the names of those that gave evidence."""
    fired = []
    for fault in faults:
        rig.await_round()
        if not rig.is_running:
            break
        evidence = fault(rig, random)
        rig.proxy.rules.clear()
        print(f"  {fault.__name__}: {evidence or 'not shown to have fired, so not counted'}", flush=True)
        if evidence:
            fired.append(fault.__name__)
    return fired


def run_once(rig, name, number, seed, faults, random):
    """Train a run of the named kind under these faults, check it, and return the names of those that fired."""
    kind = RUN_KINDS[name]
    command = "retrain" if number % 2 else "train"
    print(f"Run {number + 1}: {command}, {name}", flush=True)
    config, local_data = kind.write_config(rig, number, seed)
    clean = clean_hash(rig, config, local_data)
    rig.trap.slow_down(_SECONDS_PER_STEP)
    rig.begin_run(kind.parallel)
    rig.start_flow(f"flow-{number}", command, config)
    fired = fire(rig, [*kind.own_faults, *faults], random)
    rig.trap.slow_down(0)
    result = rig.result()
    found = (result.get("challenger") or result)["weights_sha256"]
    assert found == clean, f"The weights are {found}, but the clean run's are {clean}."
    missed = [fault.__name__ for fault in kind.own_faults if fault.__name__ not in fired]
    assert not missed, f"These did not fire: {missed}"
    left = [path for path in rig.s3.find(f"{BUCKET}/store") if "gradient" in path or "receipt" in path]
    assert not left, f"Left behind: {left}"
    assert "On a worker" not in rig.said, "The settings that the manual gives for workers draw a note."
    print(f"  the clean hash, {clean[:16]}", flush=True)
    return fired


def main():
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=120, help="how many must fire")
    parser.add_argument("--runs", nargs="+", choices=RUN_KINDS, default=list(RUN_KINDS), help="the kinds, in turn")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weed", help="SeaweedFS's program, to use in place of moto")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="shardfit-chaos-"))
    started = time.monotonic()
    random = Random(options.seed)
    fired = Counter()
    print(f"The logs are in {folder}, which stays if anything fails.", flush=True)
    with Rig(folder) as rig:
        rig.open(options.weed)
        for number, name in enumerate(cycle(options.runs)):
            # Those that have fired least, so that a short form still has one of each.
            wanted = sorted(random.sample(FAULTS, len(FAULTS)), key=lambda fault: fired[fault.__name__])
            count = max(options.faults - fired.total() - len(RUN_KINDS[name].own_faults), 0)
            news = run_once(rig, name, number, options.seed, wanted[:count], random)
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
