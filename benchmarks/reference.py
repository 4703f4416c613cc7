"""Speed and accuracy of each way to combine replicas on the reference workload, against DDP, in alternating runs."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

from fashion import DATA_HELP, run_shardfit, workload
from speed import outcomes

BASELINES = ["DDP", "tuned DDP"]
MODES = {
    "average": [],
    "diloco": ["parallel.sync=diloco"],
    "elastic": ["parallel.sync=elastic"],
    "allreduce": ["parallel.sync=allreduce"],
    "async": ["parallel.sync=async"],
    "1-replica": ["parallel.replicas=1", "compute.workers=1"],
    "8-replicas": ["parallel.replicas=8"],
}


def run_peer(folder: Path, seed: int, mode: str) -> tuple[float, float]:
    outcome = outcomes.run_peer(folder, seed=seed, mode=mode)
    return outcome.rate, outcome.accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", nargs="+", choices=[*MODES, "plain loop"], default=[*MODES, "plain loop"])
    arguments, results = parser.parse_args(), defaultdict(list)
    with workload(arguments.data) as folder:
        for seed in range(arguments.seeds):
            for name in [*BASELINES, *arguments.runs]:
                run = run_shardfit(folder, seed, *MODES[name]) if name in MODES else run_peer(folder, seed, name)
                results[name].append(run)
                print(f"{name}, seed {seed}: {run[0]:,.0f} rows/s, accuracy {run[1]:.4f}", flush=True)
    rates = {name: median(rate for rate, _ in runs) for name, runs in results.items()}
    print("\n| run | rows/s | range | against DDP | against tuned DDP | test accuracy by seed | mean |")
    print("|---" * 7 + "|")
    for name, runs in results.items():
        speeds, scores = zip(*runs, strict=True)
        cells = [name, f"{rates[name]:,.0f}", f"{min(speeds):,.0f}-{max(speeds):,.0f}"]
        cells += [f"{rates[name] / rates[baseline]:.2f}" for baseline in BASELINES]
        cells += [", ".join(map("{:.4f}".format, scores)), f"{fmean(scores):.4f}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
